"""Calling a module that has hooks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from hangsafe._base import trees
from hangsafe._base.hooks import Hook
from hangsafe._tensor.modes import is_grad_enabled
from hangsafe._tensor.tensor import Tensor
from hangsafe.autograd.function import Function

Gradients = tuple[Tensor | None, ...]


@dataclass
class WithOptions:
    hook: Hook
    with_kwargs: bool = False
    always_call: bool = False

    def __call__(self, *args: Any) -> Any:
        return self.hook(*args)


@dataclass
class WithoutModule:
    hook: Hook

    def __call__(self, module: Any, *args: Any) -> Any:
        return self.hook(*args)


def call(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    after = list(module._forward_hooks.values())
    try:
        for hook in list(module._forward_pre_hooks.values()):
            if isinstance(hook, WithOptions) and hook.with_kwargs:
                args, kwargs = hook(module, args, kwargs) or (args, kwargs)
            elif (replaced := hook(module, args)) is not None:
                args = replaced if isinstance(replaced, tuple) else (replaced,)
        backward = _BackwardHooks(module) if module._backward_hooks or module._backward_pre_hooks else None
        if backward is not None:
            args = backward.around_inputs(args)
        output = module.forward(*args, **kwargs)
    except Exception:
        for hook in after:
            if isinstance(hook, WithOptions) and hook.always_call:
                _after(hook, module, args, kwargs, None)
        raise
    for hook in list(module._forward_hooks.values()):
        output = _after(hook, module, args, kwargs, output)
    return output if backward is None else backward.around_output(output)


def _after(hook: Hook, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    for leaf in trees.flatten((args, output))[0]:
        if isinstance(leaf, Tensor):
            _ = leaf._array  # the hook may keep it and ask for its gradient later, so it is not to be fused away
    with_kwargs = isinstance(hook, WithOptions) and hook.with_kwargs
    replaced = hook(module, args, kwargs, output) if with_kwargs else hook(module, args, output)
    return output if replaced is None else replaced


class _Tap(Function):
    """Passes its values on, and their gradients through a function."""

    @staticmethod
    def forward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        ctx.through = args[0]
        ctx.set_materialize_grads(False)
        return args[1:]

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        return None, *ctx.through(grad_outputs)


def _is_tracked(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and is_grad_enabled()


def _tapped(values: Sequence[Any], through: Callable[[Gradients], Gradients]) -> list[Any]:
    tapped = _Tap.apply(through, *[value if _is_tracked(value) else None for value in values])
    return [value if tap is None else tap for value, tap in zip(values, tapped, strict=True)]


class _BackwardHooks:
    """One call's backward hooks."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._untracked_inputs: Gradients | None = None
        self._of_outputs: Gradients = ()

    def around_inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if any(map(_is_tracked, args)):
            return tuple(_tapped(args, self._at_inputs))
        self._untracked_inputs = (None,) * len(args)
        return args

    def around_output(self, output: Any) -> Any:
        if not isinstance(output, tuple):
            return _tapped([output], self._at_outputs)[0]
        outputs = _tapped(output, self._at_outputs)
        return output._make(outputs) if hasattr(output, "_make") else tuple(outputs)

    def _at_outputs(self, grads: Gradients) -> Gradients:
        for hook in list(self._module._backward_pre_hooks.values()):
            grads = hook(self._module, grads) or grads
        self._of_outputs = grads
        if self._untracked_inputs is not None:
            self._at_inputs(self._untracked_inputs)
        return grads

    def _at_inputs(self, grads: Gradients) -> Gradients:
        of_outputs, self._of_outputs = self._of_outputs, ()
        for hook in list(self._module._backward_hooks.values()):
            grads = hook(self._module, grads, of_outputs) or grads
        return grads
