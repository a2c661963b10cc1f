"""Optimizers whose options are on the device, so that a captured step follows them and can be skipped there.

SGD and Adam are one call of the back end. Other rules are a formula of tensor ops, run for each parameter.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal

import hangsafe as hs
from hangsafe._base import capturing
from hangsafe._base.checks import keywords
from hangsafe._device import dtypes
from hangsafe._device.array import Array
from hangsafe._device.interface import Backend, Update
from hangsafe._device.layout import dense_like
from hangsafe._record import runtime
from hangsafe._tensor.tensor import Tensor
from hangsafe.optim.optimizer import Optimizer, Params, state_for

_ROW = 8  # options per group, as `Backend.optimize` reads them


class FusedOptimizer(Optimizer, fused=True):
    _rule: ClassVar[Literal["sgd", "adam"] | None] = None
    _optional_state: ClassVar[tuple[str, ...]] = ()  # what only some options need
    _state_names: ClassVar[tuple[str, ...]]  # what is kept for each element of a parameter
    _skip: Array | None = None  # a loss scaler's overflow flag, while the scaler is calling `step`

    def __init__(self, params: Params, defaults: dict[str, Any]) -> None:
        super().__init__(params, defaults)
        self._options: dict[Backend, Array] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_options": {}}

    def _row(self, group: Mapping[str, Any]) -> Sequence[float]:
        raise NotImplementedError

    def _names_in_use(self, group: Mapping[str, Any]) -> tuple[str, ...]:
        return self._state_names

    def _has_kernel(self, group: Mapping[str, Any]) -> bool:
        return self._rule is not None

    def _formula(self, p: Tensor, g: Tensor, step: Tensor, row: Sequence[Tensor], state: dict[str, Tensor]) -> Tensor:
        """The new parameter. It replaces the entries of `state`, and `step` counts from 1."""
        raise NotImplementedError

    @property
    def _state_in_use(self) -> object:
        return tuple(self._names_in_use(group) for group in self.param_groups)

    @keywords
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient. Returns what `closure`, which is called first, returns."""
        loss = None
        if closure is not None:
            with hs.enable_grad():
                loss = closure()

        by_device: dict[Backend, list[Update]] = {}
        for number, group in enumerate(self.param_groups):
            self._check_group(group)
            names = self._names_in_use(group)
            for parameter in group["params"]:
                gradient = parameter.grad
                if gradient is not None:
                    array = parameter._array
                    state, steps = self._state_arrays(parameter, names)
                    update = Update(array, gradient._array, state, steps, number)
                    by_device.setdefault(array.backend, []).append(update)

        for backend, updates in by_device.items():
            options = self._options.get(backend)
            if options is None or options.shape[0] != len(self.param_groups):
                options = self._options[backend] = backend.empty((len(self.param_groups), _ROW), dtypes.float64)
                self._revision += 1
            backend.mirror(self._read_options, options)
            has_kernel = [self._has_kernel(group) for group in self.param_groups]
            if self._rule is not None and (fused := [each for each in updates if has_kernel[each.group]]):
                backend.optimize(self._rule, fused, options, self._skip)
            if not all(has_kernel):
                self._apply_formula([each for each in updates if not has_kernel[each.group]], options)
        # Declared once the state exists, so that the next call finds it as this one left it.
        capturing.depends_on(self, "_structure", "_state_in_use")
        capturing.repeat(runtime.count_step)
        return loss

    @hs.no_grad()
    def _apply_formula(self, updates: Sequence[Update], options: Array) -> None:
        rows = [row.unbind() for row in Tensor(options)]
        skips = None if self._skip is None else Tensor(self._skip) != 0
        for update in updates:
            parameter, steps = Tensor(update.parameter), Tensor(update.step)
            old = dict(zip(self._names_in_use(self.param_groups[update.group]), map(Tensor, update.state), strict=True))
            dtype, new, step = dtypes.working(parameter.dtype), dict(old), steps + 1
            value = self._formula(parameter.to(dtype), Tensor(update.gradient).to(dtype), step, rows[update.group], new)
            for target, result in [(parameter, value), (steps, step), *((old[name], new[name]) for name in old)]:
                target.copy_(result if skips is None else hs.where(skips, target, result))

    def _read_options(self) -> list[float]:
        values: list[float] = []
        for group in self.param_groups:
            row = self._row(group)
            values += [*map(float, row), *[0.0] * (_ROW - len(row))]
        return values

    def _state_arrays(self, parameter: Tensor, names: tuple[str, ...]) -> tuple[list[Array], Array]:
        state, like = self.state[parameter], parameter._array
        if "step" not in state or (names and names[0] not in state):
            state.update(self._fresh_state(like, names))
            self._revision += 1
        elif len(names) > len(self._state_names) and not state.keys() >= set(names):
            state.update({**self._fresh_state(like, names), **state})
            self._revision += 1
        arrays, steps, dtype = [], state["step"]._array, dtypes.working(like.dtype)
        for name in names:
            array = state[name]._array
            if array.backend is like.backend and array.dtype is dtype and array.shape == like.shape:
                arrays.append(array)
        if steps.backend is like.backend and len(arrays) == len(names):
            return arrays, steps
        # The model has been moved or cast since the state was made or loaded.
        state.update(self._read_state(parameter, state))
        self._revision += 1
        return self._state_arrays(parameter, names)

    def _fresh_state(self, like: Array, names: tuple[str, ...]) -> dict[str, Tensor]:
        backend, dtype = like.backend, dtypes.working(like.dtype)
        state = {"step": Tensor(backend.empty((), dtypes.float32)).zero_()}
        for name in names:
            state[name] = Tensor(backend.empty(like.shape, dtype, dense_like(like.shape, like.strides))).zero_()
        return state

    def _read_state(self, parameter: Tensor, values: Mapping[str, Any]) -> dict[str, Any]:
        values = {key: value for key, value in values.items() if value is not None}
        expected = {"step", *self._state_names}
        if values.keys() - {"step"} and values.keys() - set(self._optional_state) != expected:
            raise ValueError(f"got the state {sorted(values)}, expected {sorted(expected)}")
        state = {}
        for key, value in values.items():
            dtype = dtypes.float32 if key == "step" else dtypes.working(parameter.dtype)
            tensor = state_for(parameter, value, dtype)
            if key == "step" and tensor.shape == (1,):
                tensor = tensor.reshape(())
            shape = () if key == "step" else parameter.shape
            if tensor.shape != shape:
                raise ValueError(f"got {key} of shape {tensor.shape}, expected {shape}")
            state[key] = tensor
        return state
