"""Launches every one of the project's kernels at awkward sizes, for compute-sanitizer to watch:

    compute-sanitizer --tool memcheck --kernel-name kns=4Mark python benchmarks/sanitize.py

racecheck and synccheck work the same way. Each array gets a block of its own, since a pool would hide an overrun.
"""

from __future__ import annotations

import re
import sys
from types import SimpleNamespace
from typing import Any
from unittest import mock

import cupy

import hangsafe as hs
from hangsafe import nn, optim
from hangsafe._device import backends
from hangsafe._device.cuda import attention, compiler, cublas, cublas_lt, cudnn_plans, driver, memory
from hangsafe.nn import functional as F

launched: set[str] = set()


def unpool() -> None:
    def malloc(pool: object, size: int) -> Any:
        block = cupy.cuda.Memory(size)  # freeing it waits for the kernels that use it
        return SimpleNamespace(ptr=block.ptr, block=block)

    def load(gpu: driver.Gpu, file: str, instance: str, shared_bytes: int, original: Any = driver.Gpu.load) -> Any:
        launched.add(instance.partition("<")[0])
        return original(gpu, file, instance, shared_bytes)

    memory.Pool.malloc, driver.Gpu.load = malloc, load


def leave_out_libraries() -> None:
    """The kernels of cuDNN and cuBLAS are not ours to check, and racecheck faults in some of them."""
    cudnn_plans.convolve = lambda queue, problem, addresses: False
    attention.build = lambda queue, problem: None
    cublas_lt.multiply = cublas.gemm = lambda *arguments: True


def train(channels: int, size: tuple[int, int], dtype: Any, rule: Any) -> None:
    stem = nn.Sequential(nn.Conv2d(3, channels, 7, 2, 3), nn.BatchNorm2d(channels), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    block = nn.Sequential(nn.Conv2d(channels, channels, 3, padding=1, bias=False), nn.BatchNorm2d(channels))
    model = nn.ModuleList([stem, block]).to("cuda", hs.float64 if dtype is hs.float64 else hs.float32)
    optimizer, images = rule(model.parameters(), lr=0.01), hs.randn(3, 3, *size, device="cuda").to(dtype)
    with hs.autocast("cuda", dtype=dtype if dtype.itemsize == 2 else None, enabled=dtype.itemsize == 2):
        x = stem(images)
        x = F.relu(block(F.relu(block(x) + x)) + block(x))
        x = F.dropout(x, 0.3) + x + F.adaptive_avg_pool2d(x, 1) + F.adaptive_max_pool2d(x, (3, 2)).sum()
        logits = F.interpolate(x, size=(13, 11), mode="bilinear")[hs.tensor([2, 0, 2], device="cuda")]
        loss = F.cross_entropy(logits, logits.argmax(1), label_smoothing=0.1)
        loss.backward()
        stem.eval()(images).sum().item()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


def convolve_pointwise(depth: int, filters: int, size: int) -> None:
    x, weight = (hs.randn(*shape, device="cuda").half() for shape in ((1, depth, size, size), (filters, depth, 1, 1)))
    F.batch_norm(F.conv2d(x, weight), None, None, training=True).sum().item()


def train_bottlenecks(width: int, size: int) -> None:
    def conv_norm(inputs: int, outputs: int) -> Any:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 1, bias=False), nn.BatchNorm2d(outputs)).cuda()

    skip, first, widen = (conv_norm(width, 4 * width) for _ in range(3))
    narrow, images = conv_norm(4 * width, width), hs.randn(1, width, size, size, device="cuda")

    def step() -> None:
        with hs.autocast("cuda", dtype=hs.float16):
            x = F.relu(first(images) + skip(images))
            F.relu(widen(F.relu(narrow(x))) + x).float().square().mean().backward()

    hs.capture(step)()


def convolve_depthwise(channels: int, size: int, stride: int) -> None:
    layer = nn.Conv2d(channels, channels, size, stride, size // 2, groups=channels).to("cuda", hs.bfloat16)
    layer(hs.randn(5, channels, 13, 18, device="cuda").bfloat16().requires_grad_()).sum().backward()


def train_fused() -> None:
    """Only a captured step has generated kernels. Its first run launches them with no graph."""
    gpt, tokens = hs.models.GPT2(1, 5, 200, 2051, 67).cuda(), hs.randint(0, 2051, (3, 67)).cuda()
    stem = nn.Sequential(nn.Conv2d(3, 20, 3), nn.BatchNorm2d(20), nn.SiLU()).cuda()

    def step() -> None:
        with hs.autocast("cuda", dtype=hs.bfloat16):
            x = stem(hs.randn(5, 3, 23, 29, device="cuda"))
            x = hs.cat([x * F.adaptive_avg_pool2d(x, 1).sigmoid(), F.interpolate(x, (21, 27), mode="bilinear")], 1)
            loss = F.cross_entropy(gpt(tokens).flatten(0, 1), tokens.flatten()) + x.softmax(1).square().mean()
        loss.backward()

    hs.capture(step)()


def main() -> int:
    unpool()
    leave_out_libraries()
    train(16, (75, 59), hs.float16, optim.SGD)
    train(32, (35, 51), hs.bfloat16, optim.AdamW)
    train(64, (43, 27), hs.float16, optim.SGD)
    train(19, (21, 23), hs.float32, optim.AdamW)
    train(5, (21, 23), hs.float64, optim.SGD)
    with mock.patch.object(backends.get("cuda").gpu, "multiprocessors", 2):  # so that small images count as large
        convolve_pointwise(64, 192, 47)
        train_bottlenecks(64, 47)
        train_bottlenecks(128, 29)
    convolve_depthwise(100, 3, 2)
    convolve_depthwise(44, 5, 1)
    train_fused()
    hs.arange(300, device="cuda").flip(0).sort().values.index_put_(
        (hs.tensor([2, 2]).cuda(),), hs.tensor([1, 2]).cuda()
    )
    hs.cuda.synchronize()
    sources = "".join(path.read_text() for path in compiler.SOURCES.glob("*.cu"))
    missed = set(re.findall(r"(\w+)\(Mark mark\b", sources)) - launched - {"delay"}  # which touches no memory
    print(f"launched {len(launched)} kernels; missed: {', '.join(sorted(missed)) or 'none'}")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
