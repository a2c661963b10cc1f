"""A job's library over the stand-in driver. Like CUDA's runtime, it gets its functions from cuGetProcAddress.

Its NCCL sends a profiler plugin the events that NCCL 2.28 does, and its kernels meet in a mapped file.
"""

import ctypes
import mmap
import os
import signal
import struct
from ctypes import byref, c_char_p, c_int, c_uint64, c_void_p

signal.alarm(50)
library = ctypes.CDLL("libcuda.so.1")
LEGACY, PER_THREAD = 1, 2


def function(name, version=13000, flags=LEGACY, kind=ctypes.CFUNCTYPE):
    look_up, address = c_void_p(), c_void_p()
    library.cuGetProcAddress_v2(b"cuGetProcAddress", byref(look_up), 13000, c_uint64(0), None)
    look_up = ctypes.CFUNCTYPE(c_int, c_char_p, c_void_p, c_int, c_uint64, c_void_p)(look_up.value)
    assert look_up(name.encode(), byref(address), version, flags, None) == 0, name
    return lambda *arguments: kind(c_int, *[c_void_p] * len(arguments))(address.value)(*arguments)


_functions = {}


def call(name, *arguments):
    if name not in _functions:
        _functions[name] = function(name)
    return _functions[name](*arguments)


def _made(name, *arguments):
    handle = c_void_p()
    assert call(name, byref(handle), *arguments) == 0
    return handle


def stream(blocking=False):
    return _made("cuStreamCreate", int(not blocking))


def event(on):
    made = _made("cuEventCreate", 0)
    call("cuEventRecord", made, on)
    return made


def sync(on=None):
    assert call("cuStreamSynchronize", on) == 0


class Kernel:
    def __init__(self, name, loaded=True):
        self.handle = _made("cuModuleGetFunction", None, name.encode())
        if loaded:
            self()
            sync()

    def __call__(self, on=None, *, until=None, add=0, wanted=1, seconds=0, launch=None):
        """With `until`, a c_int, it adds `add` to that and ends once it has reached `wanted`."""
        address = 0 if until is None else ctypes.addressof(until)
        parameter = ctypes.create_string_buffer(struct.pack("Piii", address, add, wanted, int(seconds * 1e6)))
        arguments = self.handle, 1, 1, 1, 1, 1, 1, 0, on, byref(c_void_p(ctypes.addressof(parameter))), None
        assert (launch(*arguments) if launch else call("cuLaunchKernel", *arguments)) == 0


class Graph:
    def __init__(self, on):
        self.stream = on

    def __enter__(self):
        call("cuStreamBeginCapture", self.stream, 0)
        return self

    def __exit__(self, *error):
        graph = c_void_p()
        call("cuStreamEndCapture", self.stream, byref(graph))
        self.handle = _made("cuGraphInstantiateWithFlags", graph, 0)
        call("cuGraphDestroy", graph)

    def replay(self):
        call("cuGraphLaunch", self.handle, self.stream)


def host_function(on, run):
    _functions[run] = ctypes.CFUNCTYPE(None, c_void_p)(lambda _: run())
    call("cuLaunchHostFunc", on, _functions[run], None)


class Communicator:
    """Every collective needs all ranks, and calls of different kinds never meet. `turn` counts its calls."""

    GROUP, COLLECTIVE, PAIR, LAUNCH, PAIR_TASK = 1 << 8, 1 << 9, 1 << 10, 1 << 11, 1 << 2
    KINDS = ("AllReduce", "Broadcast", "Send", "Recv")

    def __init__(self, number, rank, size):
        self._size, self._kernel, self._turn = size, Kernel("ncclDevKernel_Generic"), 0
        with open(f"communicator-{number}", "a+b") as file:
            os.truncate(file.fileno(), 1 << 16)
            self._counters = (c_int * (1 << 14)).from_buffer(mmap.mmap(file.fileno(), 0))
        plugin = (c_void_p * 6).in_dll(ctypes.CDLL("libnccl-profiler.so"), "ncclProfiler_v5")
        self._init, self._start, self._stop, self._state, self._finalize = (
            ctypes.CFUNCTYPE(c_int, *[c_void_p] * count)(address)
            for count, address in zip((8, 3, 1, 3, 1), plugin[1:], strict=True)
        )
        self._context = c_void_p()
        self._init(byref(self._context), number, byref(c_int()), None, 1, size, rank, None)

    def _event(self, kind, parent=0, layout="", *fields):
        handle = c_void_p()
        self._start(self._context, byref(handle), struct.pack(f"QPi0P{layout}64x", kind, parent, 0, *fields))
        return handle

    def __call__(self, kind, on, count=4, peer=0, meets=True, connect=lambda: None):
        captured, texts = c_int(), [ctypes.create_string_buffer(each) for each in (kind.encode(), b"ncclFloat32")]
        name, dtype = map(ctypes.addressof, texts)
        library.cuStreamIsCapturing(on, byref(captured))
        group, is_pair = self._event(self.GROUP), kind in ("Send", "Recv")
        if is_pair:
            made = self._event(self.PAIR, 0, "PNPP?", name, count, dtype, on.value, captured.value)
        else:
            made = self._event(self.COLLECTIVE, 0, "PNPiP?", name, count, dtype, peer, on.value, captured.value)
        self._state(group, 24, None)
        connect()
        launch = self._event(self.LAUNCH)
        self._turn += 1
        counter = c_int.from_buffer(self._counters, 4 * (self._turn * 4 + min(self.KINDS.index(kind), 2)))
        self._kernel(on, until=counter, add=1, wanted=self._size + (not meets))
        self._stop(launch)
        if is_pair:
            self._event(self.PAIR_TASK, made.value or 0, "PPPNi", name, 0, dtype, count, peer)
        self._stop(group)

    def forget_meetings(self):
        """Before a replay, whose kernels have the counters of their capture."""
        ctypes.memset(self._counters, 0, ctypes.sizeof(self._counters))

    def destroy(self):
        self._finalize(self._context)
