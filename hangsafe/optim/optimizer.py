"""What all optimizers share: parameter groups, state, and saving both."""

from __future__ import annotations

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

from hangsafe._base import capturing
from hangsafe._base.checks import keywords, type_name
from hangsafe._device import dtypes
from hangsafe._device.layout import dense_like
from hangsafe._record import runtime
from hangsafe._tensor.tensor import Tensor
from hangsafe.nn.parameter import clear_gradient
from hangsafe.nn.state import as_saved_tensor
from hangsafe.optim.group import Check, ParamGroup

Params = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]
_MEMBERS = ("params", "param_names")  # the keys of a group that are not options
required = "required"  # the default of an option that has none, in optimizers that were written for PyTorch


class Optimizer:
    """The base class. A subclass passes its options' `defaults` and defines `step`."""

    _checks: ClassVar[Mapping[str, Check]] = {}
    _revision = 0  # counts the times that state has been put in new arrays

    def __init_subclass__(cls, fused: bool = False) -> None:
        super().__init_subclass__()
        # A step that overrides another optimizer's leaves the declaring and the counting to that one.
        inherited = next(vars(base)["step"] for base in cls.__mro__[1:] if "step" in vars(base))
        if not fused and "step" in vars(cls) and inherited is Optimizer.step:
            cls.step = _declared(cls.step)  # type: ignore[method-assign]

    def __init__(self, params: Params, defaults: dict[str, Any]) -> None:
        name = type(self).__name__
        if isinstance(params, (Tensor, Mapping)) or hasattr(params, "parameters") or not isinstance(params, Iterable):
            raise TypeError(f"{name}: got {type(params).__name__}, expected model.parameters() or a list of groups")
        self.defaults = dict(ParamGroup(name, self._checks, defaults))
        self.state: defaultdict[Tensor, dict[str, Any]] = defaultdict(dict)
        self.param_groups: list[dict[str, Any]] = []
        items: list[Any] = list(params)
        if not items:
            raise ValueError(f"{name}: got no parameters; if they came from an iterator, it may be used up")
        if not isinstance(items[0], Mapping):
            items = [{"params": params if isinstance(params, (set, frozenset)) else items}]  # a set is refused below
        for group in items:
            self.add_param_group(group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define step()")

    @keywords
    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self._parameters():
            clear_gradient(parameter, set_to_none)

    @keywords
    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        capturing.refuse("add_param_group()")
        name = type(self).__name__
        if not isinstance(param_group, Mapping) or "params" not in param_group:
            got = f"the keys {list(param_group)}" if isinstance(param_group, Mapping) else type(param_group).__name__
            raise TypeError(f"{name}: got {got} as a group, expected a dict with the key 'params'")
        options = {key: value for key, value in param_group.items() if key != "params"}
        group = ParamGroup(name, self._checks, {**self._members(param_group["params"]), **self.defaults, **options})
        self._check_group(group)
        self.param_groups.append(group)

    def _members(self, params: Any) -> dict[str, list[Any]]:
        name = type(self).__name__
        if isinstance(params, (set, frozenset)):
            raise TypeError(f"{name}: got a set of parameters, expected a list: a set's order changes between runs")
        items = [params] if isinstance(params, Tensor) else list(params)
        members = {"params": items}
        if items and all(isinstance(item, tuple) and len(item) == 2 for item in items):
            members = {"params": [item[1] for item in items], "param_names": [item[0] for item in items]}

        seen = set(self._parameters())
        for parameter in members["params"]:
            if not isinstance(parameter, Tensor):
                raise TypeError(f"{name}: got {type_name(parameter)} as a parameter, expected a hangsafe tensor")
            if not parameter.is_leaf:
                raise ValueError(f"{name}: got the result of an op, of shape {parameter.shape}, expected a leaf tensor")
            if parameter in seen:
                raise ValueError(f"{name}: a parameter of shape {parameter.shape} is listed more than once")
            seen.add(parameter)
        return members

    def _check_group(self, group: Mapping[str, Any]) -> None:
        """Raises if options that are each valid cannot be used together."""

    def _parameters(self) -> list[Tensor]:
        capturing.depends_on(self, "_membership")
        return [parameter for group in self.param_groups for parameter in group["params"]]

    @property
    def _membership(self) -> object:
        return tuple(tuple(map(id, group["params"])) for group in self.param_groups)

    @property
    def _structure(self) -> object:
        """Differs whenever a captured step would update the wrong arrays."""
        return self._revision, id(self.state), len(self.state), self._membership

    @property
    def _option_values(self) -> object:
        return repr([[group[key] for key in self.defaults] for group in self.param_groups])

    def state_dict(self) -> dict[str, Any]:
        """The options and the state, with parameters numbered in order. State tensors are shared, not copied."""
        numbers = {parameter: number for number, parameter in enumerate(self._parameters())}
        return {
            "state": {n: dict(self.state[parameter]) for parameter, n in numbers.items() if self.state.get(parameter)},
            "param_groups": [{**group, "params": [numbers[p] for p in group["params"]]} for group in self.param_groups],
        }

    @keywords
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copies in what `state_dict` gave, here or in PyTorch. If it does not fit, raises and changes nothing."""
        capturing.refuse("load_state_dict()")
        try:
            groups, state = self._read(state_dict)
        except (TypeError, ValueError) as error:
            name = type(self).__name__
            raise ValueError(f"load_state_dict: the state does not fit {name}, which is unchanged: {error}") from None
        for group, loaded in zip(self.param_groups, groups, strict=True):
            group.clear()
            dict.update(group, loaded)
        self.state.clear()
        self.state.update(state)
        self._revision += 1

    def _read(self, saved: Mapping[str, Any]) -> tuple[list[ParamGroup], dict[Tensor, dict[str, Any]]]:
        if not isinstance(saved, Mapping) or "state" not in saved or "param_groups" not in saved:
            raise ValueError("expected a dict with the keys 'state' and 'param_groups'")
        got = [len(group.get("params", ())) for group in saved["param_groups"]]
        expected = [len(group["params"]) for group in self.param_groups]
        if got != expected:
            raise ValueError(f"got groups of {got} parameters, expected {expected}")

        groups = []
        parameters: dict[str, Tensor] = {}  # by number, as text, because JSON turns keys into that
        for group, source in zip(self.param_groups, saved["param_groups"], strict=True):
            members = {key: group[key] for key in _MEMBERS if key in group}
            values = {**self.defaults, **copy.deepcopy(dict(source)), **members}
            groups.append(ParamGroup(type(self).__name__, self._checks, values))
            self._check_group(groups[-1])
            parameters.update(zip(map(str, source["params"]), group["params"], strict=True))

        state = {}
        for number, values in saved["state"].items():
            if str(number) not in parameters:
                raise ValueError(f"got state for parameter {number}, which is in no group")
            parameter = parameters[str(number)]
            try:
                state[parameter] = self._read_state(parameter, values)
            except (TypeError, ValueError) as error:
                raise ValueError(f"parameter {number}: {error}") from None
        return groups, state

    def _read_state(self, parameter: Tensor, values: Mapping[str, Any]) -> dict[str, Any]:
        return {
            key: state_for(parameter, value) if isinstance(value, (Tensor, np.ndarray)) else copy.deepcopy(value)
            for key, value in values.items()
        }

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__}("]
        for number, group in enumerate(self.param_groups):
            options = ", ".join(f"{key}={value!r}" for key, value in group.items() if key not in _MEMBERS)
            lines.append(f"({number}): {len(group['params'])} parameters, {options}")
        return "\n  ".join(lines) + "\n)"


def state_for(parameter: Tensor, value: Any, dtype: dtypes.DType | None = None) -> Tensor:
    """A copy of `value` on the parameter's device. Floats get its working type, and its layout if shapes agree."""
    source, like = as_saved_tensor(value), parameter._array
    if dtype is None:
        dtype = dtypes.working(like.dtype) if source.dtype.is_floating_point else source.dtype
    strides = dense_like(like.shape, like.strides) if source.shape == like.shape else None
    return Tensor(like.backend.empty(source.shape, dtype, strides)).copy_(source)


def _declared(step: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a user's own `step`. Its options become constants in a graph, so changing one must capture anew."""

    @functools.wraps(step)
    def declared(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        result = step(self, *args, **kwargs)
        capturing.depends_on(self, "_structure", "_option_values")
        capturing.repeat(runtime.count_step)
        return result

    return declared
