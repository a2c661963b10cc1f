"""Sets hangsafe beside py-spy and PyTorch's own timeout, on programs that hang. Needs PyTorch.

    python benchmarks/compare_tools.py [CASE...]

Each case runs twice: under `hangsafe run`, and then unwatched, where py-spy dumps every process once the job has hung
and PyTorch's timeout is left to fire. A line that ends in `# fault` is one that a reader needs to find.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from hangsafe_watchdog.evidence import stacks
from hangsafe_watchdog.evidence.procfs import Process, descendants

STALL_AFTER_S, TORCH_TIMEOUT_S, PATIENCE_S = 3, 20, 120
BEGIN = 'open("began", "w").close()'
RANKS = f"""
import datetime, queue, torch, torch.distributed as dist
timeout = datetime.timedelta(seconds={TORCH_TIMEOUT_S})
dist.init_process_group("gloo", timeout=timeout)
"""

CASES = {
    "lock-order": """
        import threading
        first, second, both = threading.Lock(), threading.Lock(), threading.Barrier(2)
        def update():
            with first:
                both.wait()
                with second:  # fault
                    pass
        threading.Thread(target=update).start()
        BEGIN
        with second:
            both.wait()
            with first:  # fault
                pass
    """,
    "lock-owner-died": """
        import threading
        cache = threading.Lock()
        def fill():
            cache.acquire()
            raise ValueError("bad record")  # fault
        worker = threading.Thread(target=fill)
        worker.start()
        worker.join()
        BEGIN
        cache.acquire()
    """,
    "silent-socket": """
        import socket
        server = socket.create_server(("127.0.0.1", 0))
        BEGIN
        socket.create_connection(server.getsockname()).recv(1)  # fault
    """,
    "loader-worker-stuck": """
        import os, torch
        class Shards(torch.utils.data.Dataset):
            def __getitem__(self, index):
                if index == 5:
                    BEGIN
                    open("shard.fifo")  # fault
                return index
        os.mkfifo("shard.fifo")
        list(torch.utils.data.DataLoader(Shards(), sampler=range(16), num_workers=2))
    """,
    "rank-stuck-elsewhere": """
        RANKS
        BEGIN
        if dist.get_rank() == 1:
            queue.Queue().get()  # fault
        dist.all_reduce(torch.ones(4))
    """,
    "uneven-batches": """
        RANKS
        epoch_end = dist.new_group(timeout=timeout)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        BEGIN
        for _ in range(5 + dist.get_rank()):
            model(torch.randn(2, 4)).sum().backward()  # fault
        dist.barrier(epoch_end)  # fault
    """,
}


def until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return bool(condition())


def tree_of(job: subprocess.Popen[bytes]) -> list[Process]:
    return [*filter(None, [Process.find(job.pid)]), *descendants(job.pid)]


@contextlib.contextmanager
def hanging(source: str, wrapper: list[str]) -> Iterator[tuple[subprocess.Popen[bytes], Path]]:
    with tempfile.TemporaryDirectory() as name, open(f"{name}/log", "wb") as log:
        Path(name, "job.py").write_text(source)
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
        command = [*wrapper, sys.executable, *(launcher if "init_process_group" in source else []), "job.py"]
        variables = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
        job = subprocess.Popen(command, cwd=name, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            if not until(Path(name, "began").exists, PATIENCE_S):
                raise SystemExit(f"the case did not start:\n{Path(name, 'log').read_text()}")
            yield job, Path(name)
        finally:
            for process in tree_of(job):
                process.signal(signal.SIGKILL)
            job.wait()


def found(lines: set[int], faults: set[int]) -> str:
    return f"{len(lines & faults)} of {len(faults)} faults among {len(lines)} lines"


def with_hangsafe(source: str, faults: set[int]) -> str:
    options = [f"--stall-after={STALL_AFTER_S}", "--on-hang=report", "--report-dir=reports"]
    with hanging(source, [sys.executable, "-m", "hangsafe_watchdog", "run", *options, "--"]) as (_, folder):

        def hangs() -> list[Path]:
            return [path for path in folder.glob("reports/*.json") if json.loads(path.read_text())["verdict"] != "slow"]

        if not until(hangs, PATIENCE_S):
            return "no report"
        report, seconds = json.loads(hangs()[0].read_text()), seconds_since_hang(folder)
    lines = {site["line"] for site in report["cause"]["sites"]}
    return f"{report['verdict']} ({report['cause']['kind']}) after {seconds:.1f} s, {found(lines, faults)}"


def unwatched(source: str, faults: set[int]) -> tuple[str, str]:
    with hanging(source, []) as (job, folder):
        time.sleep(STALL_AFTER_S)
        dumps = [stack for process in tree_of(job) for stack in stacks.python_stacks(process, seconds=10)]
        ours = ([frame.line for frame in stack.frames if frame.file.endswith("job.py")] for stack in dumps)
        spied = f"{len(dumps)} stacks, {found({lines[0] for lines in ours if lines}, faults)}"
        if "torch" not in source:
            return spied, "does not apply"
        if not until(lambda: "Timed out" in (folder / "log").read_text(), TORCH_TIMEOUT_S * 1.5):
            return spied, f"silent for {seconds_since_hang(folder):.0f} s"
        seconds = seconds_since_hang(folder)
        until(lambda: job.poll() is not None, PATIENCE_S)
        log = (folder / "log").read_text()
    lines = {int(line) for line in re.findall(r'job\.py", line (\d+)', log)}
    blamed = re.search(r"Root Cause.*?rank +: (\d+)", log, re.DOTALL)
    return spied, f"after {seconds:.0f} s, {found(lines, faults)}, root cause: rank {blamed and blamed[1]}"


def seconds_since_hang(folder: Path) -> float:
    return time.time() - (folder / "began").stat().st_mtime


def main() -> None:
    if unknown := set(sys.argv[1:]) - CASES.keys():
        raise SystemExit(f"no such case: {', '.join(sorted(unknown))}; choose from {', '.join(CASES)}")
    print("| Case | hangsafe | py-spy | PyTorch's timeout |\n|---|---|---|---|")
    for name in sys.argv[1:] or CASES:
        source = textwrap.dedent(CASES[name]).replace("BEGIN", BEGIN).replace("RANKS", RANKS)
        faults = {number for number, line in enumerate(source.splitlines(), 1) if line.endswith("# fault")}
        print("|", " | ".join([name, with_hangsafe(source, faults), *unwatched(source, faults)]), "|", flush=True)


if __name__ == "__main__":
    main()
