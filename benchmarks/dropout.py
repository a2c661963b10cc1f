"""Dropout, forward and backward, on 256 MB of float16: hangsafe beside PyTorch, cuDNN and a plain copy."""

from __future__ import annotations

import ctypes
import statistics
from ctypes import byref, c_float, c_size_t, c_uint64, c_void_p
from typing import Any

import torch
from contenders import Runner, seconds_for

import hangsafe as hs
from hangsafe._device.cuda import libraries

SHAPE = (128, 64, 128, 128)
BYTES = 256 << 20
P = 0.5


def through_autograd(framework: Any) -> Runner:
    x, grad = (framework.randn(*SHAPE, device="cuda").half() for _ in range(2))
    x.requires_grad_()

    def step() -> None:
        x.grad = None
        framework.nn.functional.dropout(x, P).backward(grad)

    return Runner(step, framework.cuda.synchronize, int)


def copies() -> Runner:
    """Two copies move as many bytes as dropout's two passes must."""
    x, y = (torch.randn(*SHAPE, device="cuda").half() for _ in range(2))
    return Runner(lambda: (y.copy_(x), x.copy_(y)), torch.cuda.synchronize, int)


def cudnn() -> Runner:
    """cuDNN's dropout is only in its legacy C interface."""
    library = libraries.load("cudnn")

    def call(name: str, *arguments: Any) -> None:
        arguments = tuple(c_void_p(a.data_ptr()) if isinstance(a, torch.Tensor) else a for a in arguments)
        if status := getattr(library, f"cudnn{name}")(*arguments):
            raise RuntimeError(f"cudnn{name} failed with status {status}")

    handle, tensor, dropout, state_size, mask_size = c_void_p(), c_void_p(), c_void_p(), c_size_t(), c_size_t()
    call("Create", byref(handle))
    call("CreateTensorDescriptor", byref(tensor))
    call("SetTensor4dDescriptor", tensor, 0, 2, *map(ctypes.c_int, SHAPE))  # NCHW, half
    call("CreateDropoutDescriptor", byref(dropout))
    call("DropoutGetStatesSize", handle, byref(state_size))
    call("DropoutGetReserveSpaceSize", tensor, byref(mask_size))
    states, mask = (torch.empty(size.value, dtype=torch.uint8, device="cuda") for size in (state_size, mask_size))
    call("SetDropoutDescriptor", dropout, handle, c_float(P), states, state_size, c_uint64(0))
    x, y, grad = (torch.randn(*SHAPE, device="cuda").half() for _ in range(3))

    def step() -> object:
        call("DropoutForward", handle, dropout, tensor, x, tensor, y, mask, mask_size)
        call("DropoutBackward", handle, dropout, tensor, grad, tensor, y, mask, mask_size)
        return states  # kept alive, since the descriptor points into it

    return Runner(step, torch.cuda.synchronize, int)


def main() -> None:
    runners = {"copy": copies(), "hangsafe": through_autograd(hs), "PyTorch": through_autograd(torch), "cuDNN": cudnn()}
    times = {}
    for name, runner in runners.items():
        seconds_for(runner, 5)
        times[name] = seconds = statistics.median(seconds_for(runner, 50) / 50 for _ in range(7))
        rate = 4 * BYTES / seconds / 1e12
        print(f"{name:9} {seconds * 1000:.3f} ms, {rate:.2f} TB/s, {times['copy'] / seconds:.0%} of a copy")


if __name__ == "__main__":
    main()
