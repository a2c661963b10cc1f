"""Two hosts, as network namespaces with their own journal directories and clocks, and a daemon on each."""

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import time

import pytest

from hangsafe_watchdog.commands import peers
from hangsafe_watchdog.console import UserError
from tests.jobs import HANGSAFE, Job, blamed_lines

ADDRESSES = ["10.77.0.1", "10.77.0.2"]
PROGRAM = """
    import queue, signal, sys
    import torch
    import torch.distributed as dist

    batches = queue.Queue()
    signal.signal(signal.SIGUSR1, lambda *_: batches.put(1))
    dist.init_process_group("gloo")
    other = dist.new_group()
    print("ready")
    for line in sys.stdin:
        if line == "starve\\n":
            batches.get()
        elif line == "cross\\n":
            dist.barrier(other)
        dist.all_reduce(torch.ones(4))
        print("reduced")
"""


class Host:
    def __init__(self, stack, folder, rank):
        self.folder, self.rank = folder, rank
        folder.mkdir()
        command = ["unshare", "--net", "--time", f"--monotonic={rank * 100_000}", "sh", "-c", "echo; exec cat"]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        stack.enter_context(self._holder)
        if not self._holder.stdout.readline():
            pytest.skip("needs the right to make network and time namespaces")
        self.pid = self._holder.pid
        self.inside = ["nsenter", f"--target={self.pid}", "--net", "--time"]

    def ip(self, words):
        subprocess.run([*self.inside, "ip", *words.split()], check=True)

    def start(self, stack, hosts_file):
        for words in f"addr add {ADDRESSES[self.rank]}/24 dev wire", "link set wire up", "link set lo up":
            self.ip(words)
        shared = {"HANGSAFE_JOURNAL_DIR": str(self.folder / "journals"), "HANGSAFE_TOKEN": "a token for this test only"}
        options = [f"--listen={ADDRESSES[self.rank]}:9787", f"--peers=@{hosts_file}", "--stall-after=2"]
        self.log = self.folder / "daemon.log"
        with open(self.log, "wb") as log:
            command = [*self.inside, *HANGSAFE, "watchdog", *options, f"--report-dir={self.folder / 'reports'}"]
            daemon = stack.enter_context(subprocess.Popen(command, env=os.environ | shared, stderr=log))
        stack.callback(daemon.kill)
        place = {"RANK": str(self.rank), "WORLD_SIZE": "2", "MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500"}
        env = {**shared, **place, "GLOO_SOCKET_IFNAME": "wire", "HANGSAFE_STALL_AFTER": "2"}
        source = "\n    import hangsafe; hangsafe.watch()" + PROGRAM
        self.job = stack.enter_context(Job(self.folder, source, env=env, prefix=self.inside, timeout=120))

    def hangs(self):
        return [each for each in self.job.reports if each["verdict"] != "slow"]

    def report(self, kind):
        began = time.monotonic()
        try:
            return self.job.until(lambda: [each for each in self.hangs() if each["cause"]["kind"] == kind], kind)[0]
        finally:
            print(f"{kind} after {time.monotonic() - began:.1f} s", self.log.read_text(), sep="\n")


@pytest.fixture
def hosts(tmp_path):
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch")
    if subprocess.run("command -v unshare && command -v nsenter && command -v ip", shell=True).returncode:
        pytest.skip("needs unshare, nsenter and ip")
    with contextlib.ExitStack() as stack:
        both = [Host(stack, tmp_path / name, rank) for rank, name in enumerate("ab")]
        both[0].ip(f"link add wire type veth peer name wire netns {both[1].pid}")
        hosts_file = tmp_path / "hosts"
        hosts_file.write_text("".join(f"{address} slots=1\n" for address in ADDRESSES))
        for host in both:
            host.start(stack, hosts_file)
        for host in both:
            host.job.wait_for("ready")
        yield both


def test_a_hang_is_named_from_the_other_host_and_a_cut_link_as_that(hosts):
    a, b = hosts
    a.job.send()
    b.job.send("starve\n")
    report = a.report("rank-stuck")
    assert f"Rank 1 on {ADDRESSES[1]}:9787 has not got there" in report["summary"]
    assert blamed_lines(report) == {b.job.line("batches.get()")}
    b.job.process.send_signal(signal.SIGUSR1)
    a.job.wait_for("reduced")

    a.job.send()
    b.job.send("cross\n")
    report = a.report("collective-order")
    assert report["verdict"] == "deadlock"
    assert blamed_lines(report) == {a.job.line("dist.all_reduce"), b.job.line("dist.barrier")}
    assert not [each for each in b.job.reports if each["cause"]["kind"] == "collective-order"]

    b.ip("link set wire down")
    for host, other in (a, b), (b, a):
        report = host.report("host-unreachable")
        assert report["verdict"] == "stalled"
        assert f"{ADDRESSES[other.rank]}:9787 cannot be reached" in report["summary"], json.dumps(report["notes"])


def test_peers_come_from_a_list_or_a_hosts_file(tmp_path):
    assert peers.addresses("a, b:1,[::1],a") == ["a:9787", "b:1", "[::1]:9787"]
    (tmp_path / "hosts").write_bytes("\ufeff# rack 1\r\nnode-1 slots=8\r\n\r\nnode-2:9000  # new\r\n".encode())
    assert peers.addresses(f"@{tmp_path / 'hosts'}") == ["node-1:9787", "node-2:9000"]


@pytest.mark.parametrize(
    ("given", "words"),
    [("a:0", "not HOST"), ("a:70000", "not HOST"), ("./hosts", "put @"), ("@no-such-file", "cannot read")],
)
def test_bad_peers_are_refused(given, words):
    with pytest.raises(UserError, match=words):
        peers.addresses(given)
