"""NCCL for the simulated GPU: each collective is queued on its stream, and runs through MPI when that is drained."""

import ctypes

import numpy as np
import pytest
from mpi4py import MPI

from hangsafe import backends
from hangsafe.backends.cuda import nccl
from hangsafe.dist import world
from tests.cuda import simulator

OPS = {"sum": MPI.SUM, "product": MPI.PROD, "max": MPI.MAX, "min": MPI.MIN}


def memory(address, size):
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8) if size else np.empty(0, np.uint8)


class Communicator:
    def __init__(self, unique_id, rank, size):
        self.gpu, self.size = backends.get("cuda").gpu, size

    def is_ready(self):
        return True

    def all_reduce(self, address, count, type_name, op, stream):
        values = memory(address, count * np.dtype(type_name).itemsize).view(type_name)
        self.gpu.enqueue(stream, lambda: MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, values, OPS[op]))

    def broadcast(self, address, size, root, stream):
        self.gpu.enqueue(stream, lambda: MPI.COMM_WORLD.Bcast(memory(address, size), root))

    def all_gather(self, source, target, size, stream):
        self.gpu.enqueue(
            stream, lambda: MPI.COMM_WORLD.Allgather(memory(source, size), memory(target, size * self.size))
        )


def install():
    simulator.install(pytest.MonkeyPatch())
    nccl.Communicator = Communicator
    world._new_nccl_id = lambda: "00"
