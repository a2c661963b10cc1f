"""Mixed precision: autocast, and the loss scaling that float16 needs."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from hangsafe._base import capturing, trees
from hangsafe._base.checks import keywords, option
from hangsafe._device import dtypes
from hangsafe._device.array import Array
from hangsafe._device.interface import Backend, Scalar
from hangsafe._tensor.autocasting import autocast
from hangsafe._tensor.modes import Scope, state
from hangsafe._tensor.tensor import Tensor
from hangsafe.optim.fused import FusedOptimizer
from hangsafe.optim.optimizer import Optimizer

__all__ = ["autocast", "GradScaler", "custom_fwd", "custom_bwd"]


def custom_fwd(fwd: Any = None, *, device_type: str, cast_inputs: dtypes.DType | None = None) -> Any:
    """For a Function's `forward`. With `cast_inputs`, it gets that type and runs outside autocast."""
    if fwd is None:
        return functools.partial(custom_fwd, device_type=device_type, cast_inputs=cast_inputs)

    def cast(value: Any) -> Any:
        is_lowered = isinstance(value, Tensor) and value.device.type == device_type and value.is_floating_point()
        return value.to(cast_inputs) if is_lowered and value.dtype is not dtypes.float64 else value

    @functools.wraps(fwd)
    def forward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        ctx._autocast = getattr(state, device_type)
        if cast_inputs is not None and ctx._autocast is not None:
            leaves, structure = trees.flatten((args, kwargs))
            (args, kwargs), ctx._autocast = trees.unflatten(structure, map(cast, leaves)), None
        with Scope(device_type, ctx._autocast):
            return fwd(ctx, *args, **kwargs)

    return forward


def custom_bwd(bwd: Any = None, *, device_type: str) -> Any:
    """For a Function's `backward`, which then runs under the autocast that its `forward` had."""
    if bwd is None:
        return functools.partial(custom_bwd, device_type=device_type)

    @functools.wraps(bwd)
    def backward(ctx: Any, *grads: Any) -> Any:
        with Scope(device_type, ctx._autocast):
            return bwd(ctx, *grads)

    return backward


class _Counters:
    """The scale and the number of steps since it last changed, on one device."""

    def __init__(self, backend: Backend, scale: float, streak: int) -> None:
        self.backend = backend
        self.scale = self.compute("copy", scale)
        self.streak = self.compute("copy", streak)

    def compute(self, op: str, *operands: Array | Scalar, out: Array | None = None) -> Array:
        return self.backend.map(op, operands, (), dtypes.float32, out or self.backend.empty((), dtypes.float32))

    def advance(self, overflow: Array, growth: float, backoff: float, interval: int) -> None:
        compute = self.compute
        streak = compute("where", overflow, 0.0, compute("add", self.streak, 1.0))
        due = compute("ge", streak, float(interval))
        scale = compute("mul", self.scale, compute("where", overflow, backoff, compute("where", due, growth, 1.0)))
        compute("where", compute("isfinite", scale), scale, self.scale, out=self.scale)
        compute("where", due, 0.0, streak, out=self.streak)


class _Progress:
    """How far one optimizer has come since the last `update`."""

    def __init__(self, counters: _Counters) -> None:
        self.overflow = counters.compute("copy", 0.0)
        self._stage = "ready"

    @property
    def stage(self) -> str:
        capturing.depends_on(self, "_stage")  # a captured step may hold only a part of the cycle
        return self._stage

    @stage.setter
    def stage(self, stage: str) -> None:
        capturing.assign(self, "_stage", stage)


class GradScaler:
    """Scales the loss so that small float16 gradients survive, and skips the steps whose gradients overflow.

    The scale, the overflow flag and the count of good steps stay on the loss's device, so a step never waits for them.
    """

    @keywords
    def __init__(
        self,
        device: Any = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        option("GradScaler", "device", str(device).partition(":")[0], ("cuda", "cpu"))
        _check(init_scale, growth_factor, backoff_factor, growth_interval)
        self._enabled = enabled
        self._policy = (float(growth_factor), float(backoff_factor), int(growth_interval))
        self._start = (float(init_scale), 0)  # the scale and the streak, until the first loss shows the device
        self._counters: _Counters | None = None
        self._progress: WeakKeyDictionary[Optimizer, _Progress] = WeakKeyDictionary()

    def scale(self, outputs: Any) -> Any:
        """The loss, or a list or tuple of losses, times the scale."""
        if not self._enabled:
            return outputs
        if isinstance(outputs, (list, tuple)):
            return type(outputs)(self.scale(output) for output in outputs)
        if not isinstance(outputs, Tensor):
            raise TypeError(f"GradScaler.scale: got {type(outputs).__name__}, expected a tensor or a list of them")
        if self._counters is None:
            self._counters = _Counters(outputs._array.backend, *self._start)
        self._check_device("scale", outputs)
        return outputs * Tensor(self._counters.scale)

    def unscale_(self, optimizer: Optimizer) -> None:
        """Divides the optimizer's gradients by the scale. Call it before clipping; otherwise `step` does."""
        if not self._enabled:
            return
        counters, progress = self._started("unscale_"), self._progress_of(optimizer, "unscale_")
        if progress.stage != "ready":
            raise RuntimeError(f"GradScaler.unscale_: the gradients are already {progress.stage}; call update() first")
        gradients = [parameter.grad for parameter in optimizer._parameters() if parameter.grad is not None]
        if not gradients:
            raise RuntimeError("GradScaler: the optimizer has no gradients; call scaler.scale(loss).backward() first")
        for gradient in gradients:
            self._check_device("unscale_", gradient)
            if gradient.dtype is dtypes.float16:
                raise ValueError("GradScaler: got float16 gradients, expected float32 parameters under hs.autocast")
        counters.compute("copy", 0.0, out=progress.overflow)
        arrays = [gradient._array for gradient in gradients]
        counters.backend.scale_all(arrays, counters.compute("reciprocal", counters.scale), progress.overflow)
        progress.stage = "unscaled"

    def step(self, optimizer: Optimizer) -> Any:
        """`optimizer.step()` on the unscaled gradients, unless one of them is not finite."""
        if not self._enabled:
            return optimizer.step()
        progress = self._progress_of(optimizer, "step")
        if progress.stage == "applied":
            raise RuntimeError("GradScaler.step: this optimizer has already stepped; call update() first")
        if progress.stage == "ready":
            self.unscale_(optimizer)
        progress.stage = "applied"
        if not isinstance(optimizer, FusedOptimizer):
            # A user's own optimizer cannot be told to skip on the device.
            return None if Tensor(progress.overflow).item() else optimizer.step()
        optimizer._skip = progress.overflow
        try:
            return optimizer.step()
        finally:
            optimizer._skip = None

    @keywords
    def update(self, new_scale: float | None = None) -> None:
        """Ends an iteration: lowers the scale after an overflow, and raises it after `growth_interval` good steps."""
        if not self._enabled:
            return
        counters = self._started("update")
        used = [progress for progress in self._progress.values() if progress.stage != "ready"]
        if new_scale is not None:
            _check(new_scale, *self._policy)
            counters.compute("copy", float(new_scale), out=counters.scale)
        elif not used:
            raise RuntimeError("GradScaler.update: no gradients were checked; call scaler.step(optimizer) first")
        else:
            overflow = used[0].overflow
            for progress in used[1:]:
                overflow = counters.compute("maximum", overflow, progress.overflow)
            capturing.depends_on(self, "_policy")
            counters.advance(overflow, *self._policy)
        for progress in used:
            progress.stage = "ready"

    def is_enabled(self) -> bool:
        return self._enabled

    def get_scale(self) -> float:
        """The current scale. Reading it waits for the device."""
        if not self._enabled:
            return 1.0
        return self._start[0] if self._counters is None else float(Tensor(self._counters.scale).item())

    def state_dict(self) -> dict[str, Any]:
        if not self._enabled:
            return {}
        streak = self._start[1] if self._counters is None else int(Tensor(self._counters.streak).item())
        return dict(zip(_SAVED, (self.get_scale(), *self._policy, streak), strict=True))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if not self._enabled:
            return
        if any(key not in state_dict for key in _SAVED):
            raise ValueError(
                f"GradScaler.load_state_dict: got the keys {list(state_dict)}, expected {list(_SAVED)}; "
                "a disabled scaler saves none"
            )
        scale, growth, backoff, interval, streak = (float(state_dict[key]) for key in _SAVED)
        _check(scale, growth, backoff, interval)
        self._start = (scale, int(streak))
        self._policy = (growth, backoff, int(interval))
        if self._counters is not None:
            self._counters.compute("copy", scale, out=self._counters.scale)
            self._counters.compute("copy", streak, out=self._counters.streak)

    def _started(self, caller: str) -> _Counters:
        if self._counters is None:
            raise RuntimeError(
                f"GradScaler.{caller}: no loss has been scaled; call scaler.scale(loss).backward() first"
            )
        return self._counters

    def _progress_of(self, optimizer: Optimizer, caller: str) -> _Progress:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"GradScaler.{caller}: got {type(optimizer).__name__}, expected a hangsafe optimizer")
        if optimizer not in self._progress:
            self._progress[optimizer] = _Progress(self._started(caller))
        return self._progress[optimizer]

    def _check_device(self, caller: str, tensor: Tensor) -> None:
        counters = self._started(caller)
        if tensor._array.backend is not counters.backend:
            raise ValueError(
                f"GradScaler.{caller}: got a tensor on {tensor.device}, expected {Tensor(counters.scale).device}, "
                "where the first loss was: use one scaler for each device"
            )


_SAVED = ("scale", "growth_factor", "backoff_factor", "growth_interval", "_growth_tracker")


def _check(scale: float, growth: float, backoff: float, interval: float) -> None:
    for name, value, valid, expected in (
        ("scale", scale, 0 < scale < math.inf, "a finite number above 0"),
        ("growth_factor", growth, growth > 1, "a number above 1"),
        ("backoff_factor", backoff, 0 < backoff < 1, "a number between 0 and 1"),
        ("growth_interval", interval, interval >= 1, "1 or more"),
    ):
        if not valid:
            raise ValueError(f"GradScaler: got {name}={value!r}, expected {expected}")
