"""First lines for a test's program, which make it start itself again under a launcher."""

import textwrap


def under_torchrun(source, ranks=2):
    return f"""
import os, sys
if "RANK" not in os.environ:
    import socket
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={{port}}"]
    os.execv(sys.executable, [sys.executable, "-m", "torch.distributed.run", *options, __file__])
{textwrap.dedent(source)}"""


def forked(source, ranks=2):
    """PyTorch is imported once, and `source` runs in each rank after `init_process_group`."""
    body = textwrap.indent(textwrap.dedent(source), "    ")
    return f"""
import multiprocessing, os, queue, signal, threading, time
import torch
import torch.distributed as dist

def train(rank):
    dist.init_process_group("gloo", f"file://{{os.getcwd()}}/rendezvous", rank=rank, world_size={ranks})
{body}

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
processes = [multiprocessing.get_context("fork").Process(target=train, args=(rank,)) for rank in range({ranks})]
for process in processes:
    process.start()
for process in processes:
    process.join()
raise SystemExit(max(abs(process.exitcode) for process in processes))
"""
