"""This process as one rank: joining the others, collectives on arrays, failure and exit."""

from __future__ import annotations

import atexit
import os
import socket
import sys
import threading
from typing import TYPE_CHECKING, Any, cast

from hangsafe._device import backends, compute, dtypes, layout
from hangsafe import collectives
from hangsafe._base import capturing
from hangsafe._record import runtime
from hangsafe._device.array import Array
from hangsafe.dist import launchers, mpi, rendezvous
from hangsafe.dist.calls import Call, Finish, ReduceOp, Transport
from hangsafe.dist.errors import DistError, by_rank, flush_output
from hangsafe._device.dtypes import DType

if TYPE_CHECKING:
    from hangsafe._device.interface import Backend
    from hangsafe.dist.gpu import Nccl

_BOOL_OPS = {ReduceOp.SUM: ReduceOp.MAX, ReduceOp.PRODUCT: ReduceOp.MIN}

joined: World | None = None


def size() -> int:
    return 1 if joined is None else joined.size


def get() -> World:
    if joined is None:
        raise DistError("hs.dist has not been started: call hs.dist.init() first, on every rank")
    return joined


class World:
    def __init__(self, port: int | None, timeout: float) -> None:
        self.place = launchers.find_place(os.environ)
        self.rank, self.size = self.place.rank, self.place.size
        self.error: Exception | None = None
        self._process = os.getpid()
        self._mpi: mpi.Mpi | None = None
        self._nccl: Nccl | None = None
        self._failing = threading.Lock()
        self._record = collectives.World("hangsafe", self.rank, self.size, on_abort=self.fail)
        self._nccl_id = _new_nccl_id() if self.rank == 0 else ""  # in hexadecimal, or else "!" and why there is none
        with self._record.rendezvous():
            if self.place.has_mpi and mpi.is_installed():
                self._join_mpi()
            elif self.size > 1:
                if self.place.has_mpi and "MASTER_ADDR" not in os.environ and "SLURM_STEP_NODELIST" not in os.environ:
                    raise DistError('starting under mpirun needs mpi4py: pip install "hangsafe[mpi]"')
                address = launchers.meeting_point(os.environ, port)
                self._nccl_id = rendezvous.meet(address, self.rank, self.size, self._nccl_id, timeout)
        atexit.register(self._leave)

    def _join_mpi(self) -> None:
        joining = mpi.Mpi(self._record, self.fail)
        claims = joining.communicator.allgather((self.rank, self.size, socket.gethostname(), self._nccl_id))
        problem = rendezvous.conflict([claim[:3] for claim in claims])
        if not problem and any(claim[:2] != (rank, joining.size) for rank, claim in enumerate(claims)):
            told = by_rank([f"told it is rank {claim[0]} of {claim[1]}" for claim in claims[:8]])
            problem = (
                f"MPI has a world of {joining.size}, which the launcher's variables contradict ({told}). Check RANK "
                "and WORLD_SIZE, and that mpi4py uses the MPI that the launcher belongs to"
            )
        if problem:
            raise DistError(problem)
        self._mpi, self._nccl_id = joining, claims[0][3]

    def all_reduce(self, x: Array, op: ReduceOp = ReduceOp.SUM) -> None:
        if x.dtype is dtypes.bool_:
            op = _BOOL_OPS.get(op, op)
        buffer = _packed(x, _type_for_reducing(x))
        self._start(Call("all_reduce", x.shape, x.dtype, ReduceOp.SUM if op is ReduceOp.AVG else op), buffer, buffer)()
        if op is ReduceOp.AVG:
            x.backend.map("div", (buffer, self.size), x.shape, buffer.dtype, x)
        elif buffer is not x:
            compute.write(x, buffer)

    def start_sum(self, flat: Array) -> Finish:
        """An all-reduce of a dense vector that overlaps what the caller does before the finish."""
        buffer = _packed(flat, _type_for_reducing(flat))
        finish = self._start(Call("all_reduce", flat.shape, flat.dtype), buffer, buffer, overlaps=True)

        def unpack() -> None:
            finish()
            if buffer is not flat:
                compute.write(flat, buffer)

        return unpack

    def broadcast(self, x: Array, root: int) -> None:
        buffer = _packed(x, x.dtype)
        self._start(Call("broadcast", x.shape, x.dtype, root=root), buffer, buffer)()
        if buffer is not x:
            compute.write(x, buffer)

    def all_gather(self, x: Array) -> Array:
        """Every rank's `x`, along a new first axis."""
        out = x.backend.empty((self.size, *x.shape), x.dtype)
        self._start(Call("all_gather", x.shape, x.dtype), _packed(x, x.dtype), out)()
        return out

    def barrier(self) -> None:
        capturing.refuse("hs.dist.barrier()")
        self._check()
        if self._mpi is not None:
            self._mpi.barrier()
        elif self.size > 1:
            backend = self.control_backend()
            token = compute.full(backend, (1,), 0, dtypes.float32)
            self._start(Call("barrier"), token, token)()
            backend.to_host(token, "barrier")

    def control_backend(self, likely: Backend | None = None) -> Backend:
        """Where the ranks can exchange a few bytes."""
        if self._mpi is not None or self._nccl_id.startswith("!"):
            return backends.get("cpu")
        if self._nccl is not None:
            return cast("Backend", self._nccl.backend)
        if likely is not None:
            return likely
        from hangsafe import cuda

        return backends.get(self.place.local_rank % max(cuda.device_count(), 1))

    def _start(self, call: Call, source: Array, target: Array, overlaps: bool = False) -> Finish:
        self._check()
        return self._transport(call, source.backend).start(call, source, target, overlaps)

    def _check(self) -> None:
        if self._process != os.getpid():
            raise DistError("hs.dist cannot be used in a forked child of a rank")
        if self._nccl is not None:
            self._nccl.raise_failure()
        if self.error is not None:
            raise self.error

    def _transport(self, call: Call, backend: Backend) -> Transport:
        if backend.type == "cpu":
            capturing.refuse(f"{call.kind} of a CPU tensor")
            if self._mpi is None:
                raise DistError(f"{call.kind} on the CPU needs MPI, {self._why_no_mpi()}")
            return self._mpi
        if self._nccl is None:
            if self._nccl_id.startswith("!"):
                raise DistError(f"{call.kind} on a GPU needs NCCL, which rank 0 could not start: {self._nccl_id[1:]}")
            from hangsafe.dist.gpu import Nccl

            self._nccl = Nccl(cast(Any, backend), bytes.fromhex(self._nccl_id), self._record, self.fail)
        if self._nccl.backend is not cast(Any, backend):
            raise ValueError(f"{call.kind}: got a tensor on {backend}, expected {self._nccl.backend}, this rank's GPU")
        return self._nccl

    def _why_no_mpi(self) -> str:
        if self.place.has_mpi:
            return 'but mpi4py is not installed: pip install "hangsafe[mpi]"'
        started = f"by {self.place.launcher}" if self.place.launcher else "without a launcher"
        return f"but this process was started {started}: use mpirun or srun --mpi=pmix, or put the tensors on a GPU"

    def fail(self, error: Exception) -> None:
        """From any thread: ends this rank's collectives with `error`."""
        with self._failing:
            if self.error is not None:
                return
            self.error = error
        if self._nccl is not None:
            self._nccl.fail(error)
        if self._mpi is not None:
            self._mpi.fail(error)

    def _leave(self) -> None:
        if self._process != os.getpid():
            return
        has_crashed = hasattr(sys, "last_value")
        if self._nccl is not None and not has_crashed and self.error is None:
            try:
                self._nccl.finish_all()
            except RuntimeError as error:
                runtime.warn(f"rank {self.rank} exits before its last collective has finished: {error}")
                flush_output()
                os._exit(1)  # an exit handler has no other way to change the exit code
        collectives._at_exit()  # its own turn would come only after the wait below
        if self._mpi is not None:
            had_error = self.error is not None
            self._mpi.leave(has_crashed or had_error)
            if self.error is not None and not had_error and not has_crashed:
                runtime.warn(f"rank {self.rank} reached its end while other ranks were in a collective")


def _new_nccl_id() -> str:
    from hangsafe._device.cuda import libraries, nccl

    try:
        libraries.driver()
        return nccl.new_id().hex()
    except (libraries.NoGpuError, nccl.NcclError, OSError) as error:
        return f"!{error}"


def _type_for_reducing(x: Array) -> DType:
    if x.dtype is dtypes.bool_:
        return dtypes.uint8
    if x.backend.type == "cpu":
        return dtypes.working(x.dtype)  # MPI has no 16-bit floats
    return dtypes.int32 if x.dtype is dtypes.int16 else x.dtype


def _packed(x: Array, dtype: DType) -> Array:
    """Row-major, because ranks may lay out the same shape differently."""
    strides = layout.row_major(x.shape)
    if x.dtype is dtype and layout.same_layout(x.shape, x.strides, strides):
        return x
    return compute.copy(x, strides, dtype)
