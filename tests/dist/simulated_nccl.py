"""NCCL for the simulated GPU: each collective is queued on its stream, and passes its data through files.

Streams are drained by a thread of their own here, so that a collective can be stuck while its sync is a recorded wait.
"""

import ctypes
import itertools
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from hangsafe import _native
from hangsafe._device import backends
from hangsafe._device.cuda import nccl
from hangsafe._device.cuda.stream import Stream
from hangsafe.dist import world
from tests.cuda import simulator

OPS = {"sum": np.sum, "product": np.prod, "max": np.max, "min": np.min}


def memory(address, size, dtype="uint8"):
    size *= np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address) if size else bytearray(), dtype)


class Communicator:
    def __init__(self, unique_id, rank, size):
        self.gpu, self.rank, self.size = backends.get("cuda").gpu, rank, size
        self.numbers = itertools.count()
        self.is_aborted = False

    def is_ready(self):
        return True

    def abort(self):
        self.is_aborted = True

    def launch(self, stream, source, target, combine):
        def run():
            number = next(self.numbers)
            paths = [Path(f"nccl-{number}-{rank}") for rank in range(self.size)]
            source.tofile(paths[self.rank].with_suffix(".new"))
            paths[self.rank].with_suffix(".new").rename(paths[self.rank])
            while not all(path.exists() for path in paths):
                if self.is_aborted:
                    return
                time.sleep(0.002)
            target[:] = combine([np.fromfile(path, source.dtype) for path in paths])

        self.gpu.enqueue(stream, run)

    def all_reduce(self, address, count, type_name, op, stream):
        values = memory(address, count, type_name)
        self.launch(stream, values, values, lambda parts: OPS[op](parts, 0))

    def broadcast(self, address, size, root, stream):
        self.launch(stream, memory(address, size), memory(address, size), lambda parts: parts[root])

    def all_gather(self, source, target, size, stream):
        self.launch(stream, memory(source, size), memory(target, size * self.size), np.concatenate)


def install():
    wait = Stream.wait
    simulator.install(pytest.MonkeyPatch())

    def drain(stream):
        with _native.Wait("simulator", provable=False, idle=True):
            stream.gpu.drain(stream.lane.handle)

    def wait_while_draining(stream, sequence):
        threading.Thread(target=drain, args=(stream,), daemon=True).start()
        wait(stream, sequence)

    Stream.wait = wait_while_draining
    nccl.Communicator = Communicator
    world._new_nccl_id = lambda: "00"
