"""The base of the layers that only call a function with the options that they were given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from inspect import Parameter, Signature, signature
from typing import TYPE_CHECKING, Any, ClassVar

from hangsafe._base.checks import keywords
from hangsafe._tensor.tensor import Tensor
from hangsafe.nn.module import Module


class Stateless(Module):
    """`class GLU(Stateless, calls=F.glu)` takes the arguments of `F.glu` after its `inputs`, and keeps each by name.

    `order` lists the first of them, where PyTorch's layer has another order than its function.
    """

    _defaults: ClassVar[dict[str, Any]]

    if TYPE_CHECKING:

        def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def __init_subclass__(
        cls, calls: Callable[..., Any] | None = None, inputs: int = 1, order: Sequence[str] = (), **kwargs: Any
    ) -> None:
        super().__init_subclass__(**kwargs)
        if calls is None:
            return
        known = signature(calls).parameters
        options = [known[name] for name in dict.fromkeys([*order, *list(known)[inputs:]])]
        cls._defaults = {each.name: each.default for each in options}

        def __init__(self: Stateless, *args: Any, **kwargs: Any) -> None:
            given = cls._defaults | signature(__init__).bind(self, *args, **kwargs).arguments
            for name in cls._defaults:
                self._keep(name, given[name])

        def forward(self: Stateless, *tensors: Tensor, **named: Any) -> Any:
            return calls(*tensors, **self._options() | named)

        for method, parameters in ((__init__, options), (forward, list(known.values())[:inputs])):
            vars(method)["__signature__"] = Signature([Parameter("self", Parameter.POSITIONAL_OR_KEYWORD), *parameters])
            method.__qualname__ = f"{cls.__name__}.{method.__name__}"
        cls.__init__, cls.forward = keywords(__init__), forward  # type: ignore[method-assign, assignment]

    def _keep(self, name: str, value: Any) -> None:
        if name.endswith("weight"):
            self.register_buffer(name, value)
        else:
            setattr(self, name, value)

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name, default) for name, default in self._defaults.items()}  # a pickle may be old

    def extra_repr(self) -> str:
        shown = {name: value for name, value in self._options().items() if not isinstance(value, Tensor | None)}
        return ", ".join(f"{name}={value!r}" for name, value in shown.items())
