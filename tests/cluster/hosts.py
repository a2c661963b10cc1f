"""Many hosts under torchrun, as network namespaces, whose watchers have only `--peers auto` and a token."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.jobs import Job, blamed_lines

STALL_AFTER_S = 6
LOOP = """
    print("rank", rank, "of attempt", os.environ["TORCHELASTIC_RESTART_COUNT"], "is pid", os.getpid())
    batches, orders = queue.Queue(), []
    signal.signal(signal.SIGUSR1, lambda *_: orders.append("starve"))
    signal.signal(signal.SIGUSR2, lambda *_: os._exit(1))
    while True:
        time.sleep(0.3)
        if orders:
            print("starves at", time.time())
            batches.get()
        all_reduce()
"""
GLOO = """
    import os, queue, signal, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    rank, all_reduce = dist.get_rank(), lambda: dist.all_reduce(torch.ones(4))
"""
# Sixteen more PyTorch processes would take 2.4 GB, so these ranks meet over plain sockets.
SOCKETS = """
    import os, queue, signal, socket, time
    from hangsafe.collectives import World
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    world, others = World("sockets", rank, size), []
    with world.rendezvous():
        if rank == 0:
            with socket.create_server(("", 7000)) as server:
                others = [server.accept()[0] for _ in range(size - 1)]
        while not others:
            try:
                others = [socket.create_connection((os.environ["MASTER_ADDR"], 7000))]
            except OSError:
                time.sleep(0.2)
    group = world.group("world")

    def all_reduce():
        op = group.enqueue("all_reduce", [4], "float32")
        with op.wait():
            for step in ("send", "receive") if rank else ("receive", "send"):
                for other in others:
                    assert other.send(b"x") if step == "send" else other.recv(1)
        op.finish()
"""


def sh(*words):
    subprocess.run(" ".join(map(str, words)).split(), check=True)


def make_hosts(stack, folder, count):
    """Returns, for each, the words that run a command on it. This namespace is the router between them."""
    names = "".join(f"10.78.{number}.2 node-{number}\n" for number in range(count))
    (folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
    sh("mount --bind", folder / "hosts", "/etc/hosts")
    stack.callback(sh, "umount /etc/hosts")
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    prefixes = []
    for number in range(count):
        command = ["unshare", "--net", "--uts", "sh", "-c", f"hostname node-{number}; echo; exec cat"]
        holder = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        holder.stdout.readline()
        prefixes.append(inside := ["nsenter", f"--target={holder.pid}", "--net", "--uts"])
        sh(f"ip link add to-{number} up type veth peer name wire netns {holder.pid}")
        stack.callback(sh, f"ip link delete to-{number}")
        sh(f"ip addr add 10.78.{number}.1/24 dev to-{number}")
        sh(*inside, f"ip addr add 10.78.{number}.2/24 dev wire")
        for words in "link set wire up", "link set lo up", f"route add default via 10.78.{number}.1":
            sh(*inside, "ip", words)
    return prefixes


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("count", "library"), [(3, "gloo"), (16, "sockets")])
def test_a_stuck_rank_is_named_with_its_stack_before_and_after_an_elastic_restart(tmp_path, count, library):
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={count}", "--max-restarts=3"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=node-0:29400", "--rdzv-conf=read_timeout=300"]
    torchrun.append(str(tmp_path / "node-0/job.py"))  # as on a shared file system
    source = {"gloo": GLOO, "sockets": SOCKETS}[library] + LOOP
    with contextlib.ExitStack() as stack:
        jobs = []
        for number, prefix in enumerate(make_hosts(stack, tmp_path, count)):
            env = {"HANGSAFE_TOKEN": "for this test", "HANGSAFE_JOURNAL_DIR": f"/dev/shm/{library}-{number}"}
            env |= {"GLOO_SOCKET_IFNAME": "wire", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
            watch = ["--peers=auto", f"--stall-after={STALL_AFTER_S}"]
            options = {"watch": watch, "env": env, "prefix": prefix, "command": torchrun, "timeout": 800}
            jobs.append(stack.enter_context(Job(tmp_path / f"node-{number}", source, **options)))

        for attempt in 1, 2:
            for job in jobs:
                job.until(lambda job=job, attempt=attempt: job.stdout.count(" is pid ") == attempt, "its rank")
            places = {int(words[1]): (job, words[-1]) for job in jobs if (words := job.stdout.splitlines()[-1].split())}
            first, (culprit, pid) = places[0][0], places[count - 1]
            earlier = {report["id"] for job in jobs for report in job.hangs}

            def new_reports(job, earlier=earlier):
                return [report for report in job.hangs if report["id"] not in earlier]

            sh("kill -USR1", pid)
            began = float(culprit.until(lambda c=culprit: c.stdout.splitlines()[-1].partition("starves at")[2]))
            (report,) = first.until(lambda first=first: new_reports(first), "the report")
            late = time.time() - began - STALL_AFTER_S
            print(f"{count} hosts, attempt {attempt}: {late:.1f} s after the threshold. {report['summary']}")
            assert (report["cause"]["kind"], report["cause"]["ranks"]) == ("rank-stuck", [count - 1])
            assert blamed_lines(report) == {culprit.line("batches.get()")}
            stack_of_culprit = report["threads"][0]
            assert stack_of_culprit["threads"][0]["rank"] == count - 1
            assert culprit.line("batches.get()") in [frame["line"] for frame in stack_of_culprit["frames"]]
            culprit.until(lambda c=culprit, n=attempt: c.stderr.count("The report is on") >= n, "word of the report")
            assert [job for job in jobs if new_reports(job)] == [first]
            sh("kill -USR2", pid)
