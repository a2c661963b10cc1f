"""Small PyTorch jobs, each a function of the rank. It runs those named on stdin, so PyTorch is imported only once.

A line that ends in `# blamed` is one that the report must give.
"""

import fcntl
import multiprocessing
import os
import queue
import signal
import sys
import threading
import time
import traceback

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel


def uneven_batches(rank):
    model = DistributedDataParallel(torch.nn.Linear(4, 1))
    for _ in range(3 + rank):
        model(torch.ones(2, 4)).sum().backward()  # blamed
    dist.barrier()  # blamed


def uneven_batches_with_buffers(rank):
    model = DistributedDataParallel(torch.nn.BatchNorm1d(4))
    for _ in range(3 + rank):
        loss = model(torch.ones(2, 4)).sum()  # blamed
        loss.backward()
    dist.barrier()  # blamed


def skipped_backward_with_a_hook(rank):
    metrics = dist.new_group()
    model = DistributedDataParallel(torch.nn.Linear(4, 1))
    model.register_comm_hook(None, allreduce_hook)
    loss = model(torch.ones(2, 4)).sum()
    if rank == 0:
        loss.backward()  # blamed
    dist.all_reduce(loss.detach(), group=metrics)  # blamed


def model_wrapped_on_one_rank(rank):
    if rank == 0:
        DistributedDataParallel(torch.nn.Linear(4, 1))  # blamed
    dist.barrier()  # blamed


def sharded_forward_on_one_rank(rank):
    model = fully_shard(torch.nn.Linear(4, 4))
    if rank == 0:
        model(torch.ones(2, 4))  # blamed
    dist.barrier()  # blamed


def functional_collective_on_one_rank(rank):
    if rank == 0:
        functional.all_reduce(torch.ones(4), "sum", dist.group.WORLD).sum()  # blamed
    dist.barrier()  # blamed


def both_send_first(rank):
    dist.send(torch.ones(4), 1 - rank)  # blamed
    dist.recv(torch.ones(4), 1 - rank)


def group_made_by_one_rank(rank):
    if rank == 0:
        dist.new_group([0, 1])  # blamed
    dist.barrier()  # blamed


def future_of_a_skipped_collective(rank):
    other = dist.new_group()
    if rank == 0:
        dist.all_reduce(torch.ones(4), async_op=True).get_future().then(lambda done: done.value()).wait()  # blamed
    dist.barrier(other)  # blamed


def polling_a_skipped_collective(rank):
    other = dist.new_group()
    if rank == 0:
        work = dist.all_reduce(torch.ones(4), async_op=True)  # blamed
        while not work.is_completed():
            time.sleep(0.05)  # blamed
    dist.barrier(other)  # blamed


def file_lock_held_in_a_barrier(rank):
    with open("data.lock", "a") as file:
        if rank == 0:
            fcntl.flock(file, fcntl.LOCK_EX)
        dist.barrier()
        if rank == 1:
            fcntl.flock(file, fcntl.LOCK_EX)  # blamed
        dist.barrier()  # blamed


def stuck_on_a_queue(rank):
    if rank == 1:
        queue.Queue().get()  # blamed
    dist.all_gather_object([None, None], rank)


class Shards(torch.utils.data.Dataset):
    def __init__(self, stuck):
        self.stuck = stuck

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if self.stuck and index == 2:
            threading.Event().wait()  # blamed
        return torch.ones(4)


def stuck_in_a_loader(rank):
    for batch in torch.utils.data.DataLoader(Shards(stuck=rank == 1), num_workers=1):
        dist.all_reduce(batch)


def exception_with_sockets_kept_open(rank):
    dist.barrier()
    if rank == 1:
        if os.fork() == 0:
            signal.pause()
        raise KeyError("label")  # blamed
    dist.barrier()


def failing_backward():
    torch.ones(1).backward()


def healthy(rank):
    other = dist.new_group()
    groups = [None, other] if rank else [other, None]
    values = [torch.ones(4), torch.ones(4)]

    # Crossed groups are fine while nobody blocks on the first.
    first = dist.all_reduce(values[0], group=groups[0], async_op=True)
    time.sleep(1.5 * rank)
    dist.all_reduce(values[1], group=groups[1])
    first.wait()
    assert [each.sum() for each in values] == [8, 8]

    # They are also fine if another thread makes the other call.
    late = threading.Timer(2.5, dist.barrier, [other])
    if rank == 0:
        late.start()
    else:
        dist.barrier(other)
    dist.barrier()

    # A call that PyTorch refuses takes no place in the order.
    if rank == 0:
        try:
            dist.all_gather([torch.ones(4)], torch.ones(4))
        except (RuntimeError, ValueError):
            time.sleep(1.2)
    dist.broadcast_object_list([rank])

    model = DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with model.join():
        for _ in range(2 + rank):
            model(torch.ones(2, 4)).sum().backward()
            optimizer.step()

    @torch.compile(backend="eager")
    def step(values):
        doubled = values * 2
        dist.barrier()
        return doubled + 1

    assert step(torch.ones(1)) == 3
    for work in dist.batch_isend_irecv([dist.P2POp(op, torch.ones(2), 1 - rank) for op in (dist.isend, dist.irecv)]):
        work.wait()
    for fail in lambda: dist.broadcast(torch.ones(1), 7), lambda: dist.new_group(backend="none"), failing_backward:
        try:
            fail()
        except Exception:
            assert "/hangsafe/" not in traceback.format_exc()
        else:
            raise AssertionError("it did not fail")
    dist.barrier()
    print(f"rank {rank} is done")
    signal.pause()


def start(name, rank):
    os.setpgid(0, 0)
    dist.init_process_group("gloo", f"file://{os.getcwd()}/{name}", rank=rank, world_size=2)
    globals()[name](rank)


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    ranks = []
    for line in sys.stdin:
        for process in ranks:
            os.killpg(process.pid, signal.SIGKILL)
        context = multiprocessing.get_context("fork")
        ranks = [context.Process(target=start, args=(line.strip(), rank)) for rank in range(2)]
        for process in ranks:
            process.start()
