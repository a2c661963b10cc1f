"""Streams, with the test writing the markers that a GPU would."""

import ctypes
import mmap
import struct
from types import SimpleNamespace

import pytest

from hangsafe import _native
from hangsafe.errors import DeadlockError
from tests.native.test_journal import node_named, this_thread


def words_of(stream):
    return (ctypes.c_uint64 * 4).from_address(stream.marker_address)


def test_markers_are_in_the_region_and_zeroed_on_reuse():
    start, size = _native.marker_region()
    assert start % mmap.PAGESIZE == size % mmap.PAGESIZE == 0
    for _ in range(300):
        stream = _native.Stream("reused")
        assert start <= stream.marker_address <= start + size - 32 and list(words_of(stream)) == [0] * 4
        words_of(stream)[3] = 9


def test_a_wait_is_recorded_and_names_the_running_op():
    stream, seen = _native.Stream("main"), []
    words_of(stream)[0] = _native.label("conv") << 32 | stream.next()

    def check():
        seen.append((this_thread(), node_named("main")))
        words_of(stream)[0] = 2

    stream.wait(stream.next(), check)
    [(thread, node)] = seen
    assert thread["wait"]["kind"] == "stream" and thread["targets"] == [node["id"]]
    assert node["stream"]["busy"] and node["stream"]["op"][:2] == ("conv", __file__)
    after = node_named("main")
    assert not after["stream"]["busy"] and after["progress"] != node["progress"]


def test_timeouts_errors_and_wrapping():
    stream = _native.Stream("stuck")
    with pytest.raises(TimeoutError, match="stuck"):
        stream.wait(1, None, timeout=0.01)
    with pytest.raises(ZeroDivisionError):
        stream.wait(1, lambda: 1 / 0)
    words_of(stream)[0] = 3
    assert stream.reached(2**32 - 1) and not stream.reached(4)


def test_a_marker_elsewhere_is_mirrored():
    stream, elsewhere = _native.Stream("mirrored"), (ctypes.c_uint64 * 4)(1, 2, 3, 4)
    stream.read_marker_from(ctypes.addressof(elsewhere))
    stream.wait(stream.next(), None)
    assert node_named("mirrored")["stream"]["words"] == (1, 2, 3, 4)


def test_a_driver_call_waits_on_busy_streams_until_they_catch_up():
    busy, idle = _native.Stream("busy"), _native.Stream("idle")
    busy.next()
    ids = {name: node_named(name)["id"] for name in ("busy", "idle")}
    with _native.driver_wait("cudaFree"):
        assert ids["busy"] in this_thread()["targets"] and ids["idle"] not in this_thread()["targets"]
        words_of(busy)[0] = 1
        assert ids["busy"] not in this_thread()["targets"]
    assert idle.submitted == 0


def test_a_launch_is_a_wait_and_its_kernel_gets_the_label():
    seen, failures = [], []

    @ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3, ctypes.POINTER(ctypes.c_void_p))
    def driver(config, function, parameters, extra):
        packed = ctypes.string_at(extra[1], ctypes.c_size_t.from_address(extra[3]).value)
        seen.append((struct.unpack("@7IP", ctypes.string_at(config, 40)), function, packed, this_thread()["wait"]))
        return 700

    gpu = type("Gpu", (), {"fail_to_launch": failures.append})
    kernel = SimpleNamespace(loaded={gpu: (ctypes.cast(driver, ctypes.c_void_p).value, 5, 256, 48, b"rwiidQs")})
    queue = SimpleNamespace(gpu=gpu, node=_native.Stream("s"), lane=SimpleNamespace(handle=9, marker=64), launched=0)
    queue.outside, arguments = queue, (None, 4096, -1, True, 3, 2**64 - 1, b"abc")
    for queue.marks_kernels in (True, False):
        _native.launch_kernel(kernel, queue, "relu", (2, 3), *arguments)

    marked, unmarked = seen
    rest = struct.pack("QQiidQ3s", 0, *arguments[1:])
    assert unmarked == ((2, 3, 1, 256, 1, 1, 48, 9), 5, bytes(16) + rest, None)
    marker, sequence, label = struct.unpack_from("QII", marked[2])
    assert (marker, sequence, _native.describe_label(label)[:2], marked[2][16:]) == (64, 1, ("relu", __file__), rest)
    assert (marked[3]["kind"], marked[3]["name"]) == ("driver", "kernel launch")
    assert failures == [700, 700] and queue.node.submitted == 2
    with pytest.raises(ValueError, match="more than 4096 bytes"):
        _native.launch_kernel(kernel, queue, "relu", (2, 3), *arguments[:-1], bytes(4096))
    with pytest.raises(ValueError, match="32 bits"):
        _native.launch_kernel(kernel, queue, "relu", (2, 3), None, None, 2**31, *arguments[3:])


def test_a_cycle_through_a_stream_counts_only_once_the_gpu_is_there():
    stream, callback = _native.Stream("callbacks"), _native.Node("callback")
    callback.hold()
    stream.depend(stream.next(), callback)
    checks = []

    def start_the_callback():
        checks.append(node_named("callbacks")["targets"])
        words_of(stream)[0] = _native.label("callback") << 32 | 1

    with pytest.raises(DeadlockError):
        stream.wait(stream.next(), start_the_callback)
    assert checks[0] == []
