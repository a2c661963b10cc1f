"""Unmodified PyTorch jobs with gloo, under `hangsafe run`."""

import ast
import importlib.util
from pathlib import Path

import pytest

from tests.jobs import Job, blamed_lines

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch"),
    pytest.mark.xdist_group("torch_ranks"),
]

SOURCE = Path(__file__).with_name("torch_jobs.py").read_text()

# The verdict, the cause, and words of the summary.
HANGS = {
    "uneven_batches": ("deadlock", "uneven-batches", "all_reduce"),
    "uneven_batches_with_buffers": ("deadlock", "uneven-batches", "broadcast"),
    "skipped_backward_with_a_hook": ("deadlock", "collective-order", "all_reduce"),
    "model_wrapped_on_one_rank": ("deadlock", "collective-mismatch", "all_gather"),
    "sharded_forward_on_one_rank": ("deadlock", "collective-mismatch", "all_gather"),
    "functional_collective_on_one_rank": ("deadlock", "collective-mismatch", "all_reduce"),
    "both_send_first": ("deadlock", "collective-order", "send to rank 1"),
    "group_made_by_one_rank": ("deadlock", "collective-order", "new_group"),
    "future_of_a_skipped_collective": ("deadlock", "collective-order", "all_reduce"),
    "polling_a_skipped_collective": ("stalled", "collective-order", "all_reduce"),
    "file_lock_held_in_a_barrier": ("stalled", "rank-stuck", "rank 1 waits for the lock on file"),
    "stuck_on_a_queue": ("stalled", "rank-stuck", "Rank 1 has not got there"),
    "stuck_in_a_loader": ("stalled", "rank-stuck", "DataLoader worker 0 of rank 1"),
    "exception_with_sockets_kept_open": ("deadlock", "rank-dead", "KeyError"),
}


def marked_lines(name):
    names = {name, "Shards"} if "loader" in name else {name}
    spans = [
        range(node.lineno, node.end_lineno + 1) for node in ast.parse(SOURCE).body if vars(node).get("name") in names
    ]
    lines = SOURCE.splitlines()
    return {number for span in spans for number in span if lines[number - 1].endswith("# blamed")}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    options = ["--stall-after=2", "--on-hang=report", "--listen=127.0.0.1:0"]
    with Job(tmp_path_factory.mktemp("torch"), SOURCE, watch=options, timeout=300) as job:
        yield job


def hangs_of(job):
    return [report for report in job.reports if report["verdict"] != "slow"]


def test_a_healthy_job_is_left_alone_and_its_steps_are_counted(job):
    before = len(hangs_of(job))
    job.send("healthy\n")
    job.until(lambda: job.stdout.count("is done") == 2 or "Traceback" in job.stderr)
    assert job.stdout.count("is done") == 2, job.stderr
    assert hangs_of(job)[before:] == []
    job.until(lambda: job.metric("hangsafe_steps_total") == 5)
    assert job.metric("hangsafe_collective_wait_seconds_total", rank="1") > 1


@pytest.mark.parametrize("name", HANGS)
def test_a_hang_is_named(job, name):
    before = len(hangs_of(job))
    job.send(f"{name}\n")
    report = job.until(lambda: hangs_of(job)[before:], "a report")[0]
    verdict, cause, words = HANGS[name]
    print(report["summary"])
    assert (report["verdict"], report["cause"]["kind"]) == (verdict, cause)
    assert words in report["summary"]
    assert blamed_lines(report) == marked_lines(name)
    if name in ("both_send_first", "stuck_on_a_queue"):
        stacks = [stack for stack in report["threads"] if any(frame["native"] for frame in stack["frames"])]
        paused = {thread["pid"] for stack in stacks for thread in stack["threads"]}
        assert len(paused) == (name == "stuck_on_a_queue"), "only a rank that is outside a collective is paused"


def test_an_operator_that_is_not_known_is_said_to_be_missed(tmp_path):
    source = """
        import torch, torch.distributed as dist
        from hangsafe._record.adapters import torch_ops
        del torch_ops.OPS["allreduce_"]
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.all_reduce(values := torch.ones(1)), dist.all_reduce(values)
        print(values.item())
        dist.destroy_process_group()  # or gloo's thread may want the GIL during the exit, which aborts
    """
    with Job(tmp_path, source, watch=[], env={"GLOO_SOCKET_IFNAME": "lo"}) as job:
        assert (job.wait(), job.stdout) == (0, "1.0\n"), job.stderr
    assert job.stderr.count("c10d.allreduce_.default of PyTorch") == 1
