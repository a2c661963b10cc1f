"""What the agent costs: an uncontended lock, an interpreter's start, and a PyTorch loop with a DataLoader.

    python -m benchmarks.agent [lock] [start] [loop]

Watched and plain runs take turns. Times are CPU time, since that is what other load disturbs least.
"""

from __future__ import annotations

import os
import resource
import statistics
import subprocess
import sys
import tempfile

from hangsafe._base.injection import job_variables

LOCK = """
import threading, time, timeit
for kind in ("Lock", "RLock"):
    for statement in ("with lock: pass", "lock.acquire(); lock.release()"):
        timer = timeit.Timer(statement, f"import threading; lock = threading.{kind}()", timer=time.thread_time)
        print(min(timer.repeat(30, 20_000)) / 20_000 * 1e9)
"""
LOCK_ROWS = ["with Lock", "Lock.acquire + release", "with RLock", "RLock.acquire + release"]

PAIRS_OF_JOBS = 40
LOOP = """
import os, time, torch
torch.set_num_threads(1)
torch.manual_seed(0)
data = torch.utils.data.TensorDataset(torch.randn(4096, 3, 32, 32), torch.randint(10, (4096,)))
loader = torch.utils.data.DataLoader(data, batch_size=64, shuffle=True, num_workers=2, persistent_workers=True)
model = torch.nn.Sequential(
    torch.nn.Conv2d(3, 16, 3), torch.nn.ReLU(), torch.nn.MaxPool2d(2), torch.nn.Conv2d(16, 32, 3), torch.nn.ReLU(),
    torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(32, 10),
)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
batches = (batch for _ in iter(int, 1) for batch in loader)
next(batches)
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # cores differ in speed; the workers keep them all
while os.read(0, 1):
    began, computing = time.process_time(), 0
    for _ in range(4):
        images, labels = next(batches)
        optimizer.zero_grad()
        computing -= time.thread_time()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        computing += time.thread_time()
        optimizer.step()
    step = (time.process_time() - began) / 4
    print(step, step - computing / 4, flush=True)
"""


def lock(plain: dict[str, str], watched: dict[str, str]) -> None:
    def times(env: dict[str, str]) -> list[float]:
        return list(map(float, subprocess.check_output([sys.executable, "-c", LOCK], env=env).split()))

    runs = [(times(plain), times(watched)) for _ in range(3)]
    for row, name in enumerate(LOCK_ROWS):
        before, after = (min(run[side][row] for run in runs) for side in (0, 1))
        print(f"{name}: {before:.0f} ns plain, {after:.0f} ns watched, {after / before:.2f}x")


def start(plain: dict[str, str], watched: dict[str, str]) -> None:
    def cost(code: str, env: dict[str, str]) -> float:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run([sys.executable, "-c", code], env=env, check=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime) * 1e3

    for code in ("pass", "import asyncio, concurrent.futures.process"):
        runs = [(cost(code, plain), cost(code, watched)) for _ in range(21)]
        before, after = (statistics.median(side) for side in zip(*runs, strict=True))
        print(f"python -c '{code}': {before:.1f} ms plain, {after:.1f} ms watched, {after - before:+.1f} ms")


def loop(plain: dict[str, str], watched: dict[str, str]) -> None:
    """Two jobs stay up and take turns of four steps, so that each pair of turns meets the same load.

    Two runs of one job differ by a percent or two, with the layout of their memory, so this takes many pairs of jobs.
    """

    def turn(job: subprocess.Popen[bytes]) -> list[float]:
        """The time of a step, and of its part outside the forward and backward passes, which is where waits are."""
        assert job.stdin and job.stdout
        job.stdin.write(b".")
        job.stdin.flush()
        return list(map(float, job.stdout.readline().split()))

    def launch(env: dict[str, str]) -> subprocess.Popen[bytes]:
        # Otherwise it is down to the heap's layout whether each step pays for fresh pages.
        env = {**env, "MALLOC_TRIM_THRESHOLD_": str(1 << 30), "MALLOC_MMAP_THRESHOLD_": str(32 << 20)}
        return subprocess.Popen([sys.executable, "-c", LOOP], env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    costs, steps = [], []
    for number in range(PAIRS_OF_JOBS):
        order = 1 if number % 2 else -1
        envs = [plain, watched][::order]
        with launch(envs[0]) as first, launch(envs[1]) as second:
            pairs = [(turn(first), turn(second))[::order] for _ in range(45)][5:]
        costs.append([statistics.median((after[i] - before[i]) / before[0] for before, after in pairs) for i in (0, 1)])
        steps += [before[0] for before, _ in pairs]
    print(f"a step of {statistics.median(steps) * 1e3:.1f} ms, and what watching adds to it:")
    for name, shares in zip(("in all", "outside forward and backward"), zip(*costs, strict=True), strict=True):
        error = statistics.stdev(shares) / len(shares) ** 0.5
        print(f"  {name}: {statistics.mean(shares):+.2%} (standard error {error:.2%})")


def main() -> None:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        plain = {name: value for name, value in os.environ.items() if not name.startswith("HANGSAFE_")}
        plain.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode, and a checkout needs it too
        watched = job_variables({**plain, "HANGSAFE_JOURNAL_DIR": folder, "HANGSAFE_WATCHER": f"{folder}/watcher.lock"})
        for name in sys.argv[1:] or ["lock", "start", "loop"]:
            {"lock": lock, "start": start, "loop": loop}[name](plain, watched)


if __name__ == "__main__":
    main()
