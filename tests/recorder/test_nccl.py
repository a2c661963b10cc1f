"""Ranks that call the stand-in NCCL with no library that hangsafe knows."""

from tests.jobs import blamed_lines
from tests.recorder.test_streams import stalled

START = """
        work, on = Kernel("work"), stream()
        world = Communicator(7, rank, 2)
        world("AllReduce", on), sync(on)"""


def test_different_collectives(watched):
    source = f"""{START}
        if rank == 0:
            world("AllReduce", on, count=8)
        else:
            world("Broadcast", on)
        sync(on)
    """
    with watched(source, ranks=2) as job:
        kind, lines, summary = stalled(job)
    assert (kind, lines) == ("collective-mismatch", {job.line("count=8"), job.line("Broadcast")})
    assert "rank 0 called all_reduce #2 (float32 [8])" in summary and "rank 1 called broadcast #2" in summary


def test_a_replay_that_one_rank_skips(watched):
    source = f"""{START}
        with Graph(on) as graph:
            world("AllReduce", on, count=8)
        if rank == 1:
            queue.Queue().get()
        graph.replay(), graph.replay()
        sync(on)
    """
    with watched(source, ranks=2) as job:
        kind, lines, summary = stalled(job)
    assert (kind, lines) == ("rank-stuck", {job.line("Queue")})
    assert f"all_reduce #2 (float32 [8]) at job.py:{job.line('count=8')}" in summary


def test_a_rank_that_blocks_while_nccl_connects(watched):
    source = f"""{START}
        if rank == 1:
            queue.Queue().get()
        world("Recv", on, peer=1, connect=lambda: ctypes.CDLL(None).pause())
    """
    with watched(source, ranks=2) as job:
        kind, lines, summary = stalled(job)
    assert (kind, lines) == ("rank-stuck", {job.line("Queue")}) and "recv from rank 1" in summary


def test_a_rank_without_a_communicator_is_named_by_its_launcher(watched):
    with watched('Kernel("work")\nqueue.Queue().get()', env={"RANK": "1", "WORLD_SIZE": "2"}) as job:
        assert stalled(job)[2].startswith("Rank 1 has waited")


def test_a_kernel_before_the_collective_is_at_fault(watched):
    source = f"""{START}
        if rank == 1:
            work(on, until=never)
        world("AllReduce", on, count=8)
        sync(on)
    """
    with watched(source, ranks=2) as job:
        kind, lines, summary = stalled(job)
    assert (kind, lines) == ("stream-stalled", {job.line("until=never")}) and "of rank 1 has stopped" in summary


def test_a_kernel_after_a_finished_collective_is_at_fault(watched):
    with watched(f"{START}\n        world('AllReduce', on), work(on, until=never), sync(on)", ranks=2) as job:
        assert stalled(job)[:2] == ("stream-stalled", {job.line("until=never")})


def test_two_communicators_in_different_orders_are_told_by_the_jobs_ranks(watched):
    source = """
        on, world = stream(), Communicator(7, rank, 3)
        world("AllReduce", on), sync(on)
        if rank:
            first, second = Communicator(8, rank - 1, 2), Communicator(9, rank - 1, 2)
            for pair in (first, second) if rank == 1 else (second, first):
                pair("AllReduce", on)
            sync(on)
    """
    with watched(source, ranks=3) as job:
        report = job.wait_for_report("stalled")
    assert (report["cause"]["kind"], blamed_lines(report)) == ("collective-order", {job.line('pair("AllReduce"')})
    assert "ank 1 waits" in report["summary"] and "ank 2 waits" in report["summary"]


def test_a_straggler_waits_least(watched):
    source = f"""{START}
        for _ in range(5):
            time.sleep(0.3 * rank)
            world("AllReduce", on), sync(on)
        print("done")
        sys.stdin.read()
    """
    with watched(source, "--listen=127.0.0.1:0", "--stall-after=30", ranks=2) as job:
        job.wait_for("done")
        name = "hangsafe_collective_wait_seconds_total"
        job.until(lambda: (job.metric(name, rank="0") or 0) > 0.7, "rank 0's time in collectives")
        assert (job.metric(name, rank="1") or 0) < job.metric(name, rank="0") / 2
        assert job.hangs == []
