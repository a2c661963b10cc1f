"""Threads, streams, memory and errors on a GPU."""

import gc
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hangsafe as hs
from hangsafe import nn
from hangsafe._device import backends
from hangsafe._device.cuda import dlpack
from hangsafe.nn import functional as F
from tests.cuda.test_capture import Net, batch

pytestmark = pytest.mark.gpu


def on_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def launches(function):
    stream = backends.get("cuda").queue()
    before = stream.launched
    function()
    return stream.launched - before


def test_a_result_from_another_thread_is_waited_for():
    assert (on_thread(lambda: hs.full((1000,), 3.0, device="cuda") * 2) + 1).sum().item() == 7000


def test_a_write_waits_for_another_threads_read():
    x = hs.ones(1000, device="cuda")
    doubled = on_thread(lambda: x * 2)
    x.fill_(5)
    assert (x.sum().item(), doubled.sum().item()) == (5000, 2000)


def test_memory_that_another_thread_reads_is_not_reused_early():
    inputs = [hs.ones(1000, device="cuda")]
    doubled = on_thread(lambda: inputs[0] * 2)
    inputs.clear()
    assert hs.full((1000,), 7.0, device="cuda").sum().item() == 7000
    assert doubled.sum().item() == 2000


@pytest.mark.parametrize("wrap", [lambda step: step, hs.capture], ids=["uncaptured", "captured"])
def test_eight_threads_infer_at_once(wrap):
    model, together = Net().to("cuda").eval(), threading.Barrier(8, timeout=60)

    def predict(images):
        with hs.no_grad(), hs.autocast("cuda"):
            return model(images)

    def serve(seed):
        together.wait()
        return [step(batch(seed)[0]).float().cpu().numpy() for _ in range(4)]

    expected, step = [predict(batch(seed)[0]).float().cpu().numpy() for seed in range(8)], wrap(predict)
    with ThreadPoolExecutor(8) as pool:
        for answers, answer in zip(pool.map(serve, range(8)), expected, strict=True):
            np.testing.assert_array_equal(answers, [answer] * 4)


def test_short_lived_threads_leak_nothing():
    layer, x = nn.Linear(8, 4).to("cuda"), hs.ones(2, 8, device="cuda")
    expected, answers = layer(x).tolist(), []

    def serve(count):
        for _ in range(count):
            thread = threading.Thread(target=lambda: answers.append(layer(x).tolist() == expected))
            thread.start()
            thread.join()
        return len(backends.get("cuda").streams), hs.cuda.memory_reserved()

    streams, reserved = serve(10)
    later = serve(300)
    assert later[0] == streams and later[1] <= reserved
    assert answers == [True] * 310


def test_batch_norm_add_and_relu_are_two_launches():
    norm, x = nn.BatchNorm2d(8).to("cuda"), batch(0)[0].contiguous(memory_format=hs.channels_last)
    assert launches(lambda: F.relu(norm(x) + x)._array) == 2  # the statistics, and all the rest


def test_an_optimizer_step_is_one_kernel():
    model = Net().to("cuda")
    optimizer = hs.optim.AdamW(model.parameters())
    model(batch(0)[0]).sum().backward()
    optimizer.step()
    assert launches(optimizer.step) == 2  # with the copy of its table of addresses


def test_a_dropped_graph_gives_its_memory_back():
    def reserved():
        gc.collect()
        hs.cuda.empty_cache()
        return hs.cuda.memory_reserved()

    step, before = hs.capture(lambda: hs.empty(64 << 20, dtype=hs.uint8, device="cuda")[:4].fill_(1)), reserved()
    assert [step().tolist() for _ in range(3)] == [[1] * 4] * 3
    assert reserved() >= before + (64 << 20)
    del step
    assert reserved() < before + (1 << 20)


def test_out_of_memory_can_be_survived():
    kept = hs.ones(4, device="cuda")
    with pytest.raises(hs.cuda.OutOfMemoryError, match=r"asked for 4096\.00 GiB"):
        hs.empty(1 << 40, device="cuda")
    assert (kept + 1).tolist() == [2] * 4


@pytest.mark.parametrize("wrap", [lambda step: step, hs.capture], ids=["uncaptured", "captured"])
def test_a_class_out_of_range_names_its_line(wrap):
    def loss(labels):
        return F.cross_entropy(logits, labels)

    logits, step = hs.zeros(2, 3, device="cuda"), wrap(loss)
    for _ in range(3):
        step(hs.tensor([0, 1], device="cuda"))
    line = inspect.getsourcelines(loss)[1] + 1
    with pytest.raises(IndexError, match=f"cross_entropy at .*test_streams.py:{line} got the index 7"):
        step(hs.tensor([0, 7], device="cuda")).item()
    assert step(hs.tensor([0, 1], device="cuda")).item() == pytest.approx(np.log(3))


def test_an_array_larger_than_a_staging_buffer_makes_the_round_trip():
    values = np.arange(9_000_001, dtype=np.int32)
    np.testing.assert_array_equal(hs.tensor(values, device="cuda").cpu().numpy(), values)


def test_memory_is_counted_for_the_device_that_is_asked_for():
    if hs.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    size, before = 1 << 20, hs.cuda.memory_allocated("cuda:1")
    kept = hs.empty(size, dtype=hs.uint8, device="cuda:1")
    hs.ones(1, device="cuda:0").item()
    assert hs.cuda.memory_reserved("cuda:1") >= hs.cuda.memory_allocated("cuda:1") >= before + kept.numel()
    hs.cuda.reset_peak_memory_stats("cuda:1")
    assert hs.cuda.max_memory_reserved("cuda:1") >= size


def test_memory_that_another_library_reads_is_not_reused_early():
    backend = backends.get("cuda")
    gpu, theirs, x = backend.gpu, backend.gpu.new_stream(), hs.ones(1000, device="cuda")
    address, copied = x._array.pointer, hs.zeros(1000, device="cuda")
    gpu.wait_for(theirs.ptr, backend.queue().record())
    loan = dlpack._Loan(x._array.storage, backend.queue(), theirs.ptr)
    gpu.copy(theirs.ptr, copied._array.pointer, address, 4000)
    del x, loan
    assert hs.full((1000,), 7.0, device="cuda").sum().item() == 7000
    gpu.wait_for(backend.queue().lane.handle, gpu.record(theirs.ptr))
    assert copied.sum().item() == 1000
    assert not backend.queue()._held_for_others
