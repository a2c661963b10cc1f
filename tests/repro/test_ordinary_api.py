"""The workloads that the `modelled-on` cases hang with, written against the ordinary API, where they finish."""

import gc
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hangsafe as hs
from hangsafe import _native, nn
from hangsafe_watchdog.repro import catalog
from tests.jobs import run


def test_eight_threads_infer_at_once_with_no_set_up(device):
    """Modelled on NVIDIA/caffe 0.17."""

    def net():
        layers = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 6 * 6, 4)
        return nn.Sequential(*layers).to(device).eval()

    def infer(number):
        images = np.random.default_rng(number).standard_normal((2, 8, 6, 6), np.float32)
        with hs.no_grad():
            return nets[number % 2](hs.tensor(images, device=device)).cpu().numpy()

    def serve(number):
        together.wait()
        return [infer(number) for _ in range(10)]

    nets, together = [net(), net()], threading.Barrier(8, timeout=60)
    with ThreadPoolExecutor(8) as pool:
        served = list(pool.map(serve, range(8)))
    for number, answers in enumerate(served):
        np.testing.assert_array_equal(answers, [infer(number)] * 10)


def test_ten_thousand_short_lived_threads_leak_nothing(device):
    """Modelled on NVIDIA/caffe 0.17. The system gives nearly all of these threads the same id."""
    layer, x = nn.Linear(8, 4).to(device), hs.ones(2, 8, device=device)
    expected, right = layer(x).tolist(), [0]

    def infer():
        _native.thread_id()  # as any wait would: it takes a record in the journal
        right[0] += layer(x).tolist() == expected

    def serve(count):
        for _ in range(count):
            thread = threading.Thread(target=infer)
            thread.start()
            thread.join()
        gc.collect()
        reserved = hs.cuda.memory_reserved() if device == "cuda" else 0
        return np.array(
            [len(gc.get_objects()), len(_native.snapshot()["nodes"]), len(os.listdir("/proc/self/fd")), reserved]
        )

    before = serve(100)
    growth = serve(9900) - before
    assert right == [10_000] and not _native.snapshot()["overflowed"]
    assert (growth <= [500, 5, 0, 0]).all(), f"objects, journal records, files, GPU bytes: {growth}"


@pytest.mark.parametrize("engine", ["threaded", "naive"])
def test_the_exhausted_prefetcher_is_proven_on_both_engines_and_ends_once_it_closes_its_queue(tmp_path, engine):
    """Modelled on apache/mxnet 10123."""
    source, variables = catalog.paths()["exhausted-prefetcher"].read_text(), {"HANGSAFE_ENGINE": engine}
    hung = run(tmp_path / "hung", source, env=variables, watch=[])
    assert "DeadlockError" in hung.stderr and hung.reports[0]["cause"]["kind"] == "owner-gone"

    mended = source.replace("hs.ones(1))\n", "hs.ones(1))\n    batches.close()\n")
    ended = run(tmp_path / "ended", mended, env=variables, watch=[])
    assert "QueueClosed" in ended.stderr and not ended.reports


@pytest.mark.gpu
@pytest.mark.hardware
def test_a_sync_behind_another_threads_kernel_returns_and_burns_no_core(monkeypatch):
    """Modelled on davisking/dlib 1513."""
    monkeypatch.syspath_prepend(catalog.folder() / "gpu")
    from _flag import warm_up

    x, flag = warm_up()

    def produce():
        x.add_(1)
        with hs.cuda.op("produce", writes=[x]):
            flag.launch_waiting_kernel(seconds=1)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(produce).result()
    started, used = time.monotonic(), time.thread_time()
    assert x.sum().item() == 12
    assert time.thread_time() - used < (time.monotonic() - started) / 2
