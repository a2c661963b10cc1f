"""Lets two NCCL ranks share one card, as if each had a host of its own, and ends them before long."""

import os
import signal
import time

rank = int(os.environ["RANK"])
os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", GLOO_SOCKET_IFNAME="lo")


def end_soon():
    """A stuck collective would keep its share of the card for good."""
    signal.alarm(25)


def from_rank_0(make):
    """The bytes that `make()` gives on rank 0."""
    if rank == 0:
        with open("shared.new", "wb") as file:
            file.write(make())
        os.rename("shared.new", "shared")
    while not os.path.exists("shared"):
        time.sleep(0.02)
    with open("shared", "rb") as file:
        return file.read()
