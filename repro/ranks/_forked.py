"""Starts PyTorch ranks by forking, which imports PyTorch once, and leaves the others alone when one ends."""

import multiprocessing
import os


def run(target, size=2):
    """Calls `target(rank, meet)` in each rank. `meet` holds the arguments for `init_process_group`."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    meet = {"backend": "gloo", "init_method": f"file://{os.getcwd()}/rendezvous", "world_size": size}
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=target, args=(rank, {**meet, "rank": rank})) for rank in range(size)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    raise SystemExit(max(abs(process.exitcode) for process in ranks))
