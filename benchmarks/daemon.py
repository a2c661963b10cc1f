"""What `hangsafe watchdog` costs: python benchmarks/daemon.py [working|waiting|stuck|churn|room ...]

It starts 200 processes that each wake 16 times a second, so run it on an otherwise idle machine.
"""

import contextlib
import http.client
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROCESSES = 200
SECONDS = 30
SHORT_JOBS = 2000


class Daemon:
    def __init__(self, folder):
        command = [sys.executable, "-m", "hangsafe_watchdog", "watchdog", "--listen=127.0.0.1:0"]
        self.process = subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True)
        self.port = next(int(found[1]) for line in self.process.stderr if (found := re.search(r":(\d+)/metrics", line)))

    def close(self):
        self.process.terminate()
        self.process.communicate()

    def scrape(self):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("GET", "/metrics")
            return connection.getresponse().read().decode()

    def value(self, name):
        return float(re.search(rf"^{name} (\S+)", self.scrape(), re.MULTILINE)[1])

    def wait_for_jobs(self, count):
        while self.value("hangsafe_watcher_jobs") != count:
            time.sleep(0.5)

    def cpu_seconds(self):
        return time.clock_gettime((~self.process.pid << 3) | 2)  # the kernel's id for a process's CPU clock

    def megabytes(self):
        return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]) / 1024


def fork(work):
    """Each child is a job of its own, because this process has no journal."""
    if pid := os.fork():
        return pid
    try:
        work()
    finally:
        os._exit(0)


def train(wait_seconds):
    from hangsafe import _native

    while True:
        for kind in "var", "stream":
            with _native.expect("a long step", 3600), _native.Wait(kind, timeout=wait_seconds) as wait:
                wait.block()
        _native.count_step()
        time.sleep(0.5)


def watch_many(daemon, wait_seconds, settle_seconds=3):
    pids = [fork(lambda: train(wait_seconds)) for _ in range(PROCESSES)]
    try:
        daemon.wait_for_jobs(PROCESSES)
        time.sleep(settle_seconds)
        began, used = time.monotonic(), daemon.cpu_seconds()
        for _ in range(SECONDS // 15):
            daemon.scrape()
            time.sleep(15)
        share = (daemon.cpu_seconds() - used) / (time.monotonic() - began)

        used, times = daemon.cpu_seconds(), []
        for _ in range(20):
            began = time.perf_counter()
            lines = daemon.scrape().count("\n")
            times.append(1000 * (time.perf_counter() - began))
        print(f"  {share:.2%} of a core with a scrape every 15 s, and {daemon.megabytes():.0f} MB")
        print(
            f"  a scrape of {lines:,} lines: median {statistics.median(times):.0f} ms, most {max(times):.0f} ms, "
            f"CPU {1000 * (daemon.cpu_seconds() - used) / len(times):.0f} ms"
        )
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def working(daemon):
    """200 jobs whose waits are short"""
    watch_many(daemon, 0.01)


def waiting(daemon):
    """200 jobs that are nearly always in a wait of 10 s"""
    watch_many(daemon, 10)


def stuck(daemon):
    """200 jobs that are all in a wait so old that each needs its graph judged"""
    watch_many(daemon, 3600, settle_seconds=15)


def churn(daemon):
    """2,000 short jobs, each of which the daemon sees"""
    from hangsafe import _native

    for done in range(0, SHORT_JOBS, 100):
        reading, writing = os.pipe()

        def short_job(reading=reading, writing=writing):
            os.close(writing)
            _native.count_step()
            os.read(reading, 1)
            _native.stop()

        pids = [fork(short_job) for _ in range(100)]
        daemon.wait_for_jobs(100)
        os.close(writing)
        os.close(reading)
        for pid in pids:
            os.waitpid(pid, 0)
        daemon.wait_for_jobs(0)
        if (done + 100) % 400 == 0:
            files = len(os.listdir(os.environ["HANGSAFE_JOURNAL_DIR"]))
            descriptors = daemon.value("process_open_fds")
            print(f"  after {done + 100:5}: {daemon.megabytes():.1f} MB, {descriptors:.0f} open, {files} files left")


def room(daemon):
    """the journals of 8 ranks with 8 loader workers each"""
    source = """
import multiprocessing, sys
from hangsafe import _native
_native.count_step()
started = multiprocessing.Barrier(9)
def load():
    _native.count_step()
    started.wait()
    multiprocessing.Event().wait()
for _ in range(8):
    multiprocessing.get_context("fork").Process(target=load, daemon=True).start()
started.wait()
print(flush=True)
sys.stdin.read()
"""
    command = [sys.executable, "-c", source]
    ranks = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(8)]
    for rank in ranks:
        rank.stdout.readline()
    files = list(Path(os.environ["HANGSAFE_JOURNAL_DIR"]).glob("*.journal"))
    print(f"  {len(files)} journals take {sum(file.stat().st_blocks for file in files) * 512 / 2**20:.1f} MiB")
    for rank in ranks:
        rank.communicate()


def main():
    import hangsafe._record.runtime  # noqa: F401  # once, rather than in each child

    parts = {part.__name__: part for part in (working, waiting, stuck, churn, room)}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            os.environ["HANGSAFE_JOURNAL_DIR"] = f"{folder}/journals"
            with contextlib.closing(Daemon(folder)) as daemon:
                print(f"{parts[name].__doc__} (load average {os.getloadavg()[0]:.1f})", flush=True)
                parts[name](daemon)


if __name__ == "__main__":
    main()
