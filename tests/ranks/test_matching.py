"""What is proven, and what is said, from the records of simulated ranks."""

import pytest

from benchmarks.many_ranks import NOW_NS, Rank, hung_job, judge, merge
from hangsafe import _native
from hangsafe._diagnosis.facts import Look, Recording
from hangsafe._diagnosis.ranks.telling import ranks_text
from hangsafe._diagnosis.text import brief
from hangsafe_watchdog.judge.policy import Policy


def job(size=2, **options):
    return [Rank(number, size, **options) for number in range(size)]


def outcome(ranks, **options):
    report = judge(merge(ranks, **options))
    return report and (report.verdict, report.cause.kind, {site.line for site in report.cause.sites})


def summary(ranks, **options):
    return judge(merge(ranks, **options)).summary


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("stuck", ("stalled", "rank-stuck", {17})),
        ("mismatch", ("deadlock", "collective-mismatch", {20})),
        ("uneven", ("deadlock", "uneven-batches", {20, 25})),
    ],
)
def test_ranks_that_agree_are_folded(fault, expected):
    report = judge(merge(hung_job(300, fault)))
    assert outcome(hung_job(300, fault)) == expected
    assert "ranks 0-99, 101-299" in report.summary.lower() and "rank 100" in report.summary.lower()
    assert len(brief(report).splitlines()) < 20


@pytest.mark.parametrize(
    ("other", "word"),
    [({"kind": "all_gather"}, "order"), ({"count": 4}, "shape"), ({"dtype": "float16"}, "dtype")],
)
def test_a_mismatch_says_what_differs(other, word):
    ranks = job()
    ranks[0].wait(ranks[0].call("all_reduce", 10))
    ranks[1].wait(ranks[1].call(**{"kind": "all_reduce", "line": 12, **other}))
    assert outcome(ranks) == ("deadlock", "collective-mismatch", {10, 12})
    assert f"do not match in {word}:" in summary(ranks)


def test_a_collective_that_nobody_waits_for_is_no_hang():
    ranks = job()
    ranks[0].call("all_reduce", 10, group="a")
    ranks[1].call("all_reduce", 12, group="b")
    assert outcome(ranks) is None


def test_a_cycle_is_not_proven_while_another_thread_could_end_it():
    ranks = job()
    ranks[0].wait(ranks[0].call("all_reduce", 10, group="a"))
    ranks[1].wait(ranks[1].call("all_reduce", 12, group="b"))
    assert outcome(ranks) == ("deadlock", "collective-order", {10, 12})
    helper = ranks[1].add("thread", "uploader", "", wait=None)
    assert outcome(ranks)[0] == "stalled"
    helper["excuse"] = "sleep"
    assert outcome(ranks)[0] == "slow"


def test_a_broadcast_is_proven_to_need_only_its_root():
    ranks = job(3)
    ranks[0].call("broadcast", 10, peer=0, done=True)
    ranks[1].wait(ranks[1].call("broadcast", 10, peer=0))
    ranks[2].state = "dead"
    assert outcome(ranks)[0] == "stalled"

    ranks = job(3)
    ranks[1].wait(ranks[1].call("broadcast", 10, peer=0))
    ranks[0].state = "dead"
    assert outcome(ranks) == ("deadlock", "rank-dead", {10})


def test_a_message_on_its_way_proves_nothing():
    ranks = job()
    ranks[0].wait(ranks[0].call("recv", 10, peer=1))
    ranks[1].wait(ranks[1].call("recv", 12, peer=0))
    assert outcome(ranks) == ("deadlock", "collective-order", {10, 12})
    ranks[1].call("send", 11, peer=0, done=True)
    assert outcome(ranks)[0] == "stalled"


def test_tags_that_differ_are_named():
    ranks = job()
    ranks[0].wait(ranks[0].call("send", 10, peer=1, tag=1))
    ranks[1].wait(ranks[1].call("recv", 12, peer=0, tag=2))
    assert outcome(ranks) == ("deadlock", "collective-order", {10, 12})
    assert "tag 1" in summary(ranks) and "tag 2" in summary(ranks)


def exchanged(tags, kept=4):
    """Two ranks after a message with each of these tags, of which only the last few are still on record."""
    ranks = job()
    for rank, kind, peer in (ranks[0], "send", 1), (ranks[1], "recv", 0):
        calls = [rank.call(kind, 5, peer=peer, tag=tag, done=True) for tag in tags]
        for forgotten in calls[:-kept]:
            rank.nodes.remove(forgotten)
    return ranks


@pytest.mark.parametrize("earlier", [[0], [0, 2], [0, 1, 2] * 10])
def test_a_message_that_was_received_does_not_match_again(earlier):
    sender, receiver = ranks = exchanged(earlier)
    sender.wait(sender.call("send", 10, peer=1, tag=2))
    receiver.wait(receiver.call("recv", 12, peer=0, tag=0))
    assert outcome(ranks) == ("deadlock", "collective-order", {10, 12})
    report = judge(merge(ranks))
    assert "tag 2) at train.py:10" in report.summary and "tag 0) at train.py:12" in report.summary
    assert "rank 0 sends with tag 2, and rank 1 expects tag 0" in report.cause.hint


def test_a_buffered_message_with_another_tag_is_no_match():
    sender, receiver = ranks = exchanged([0, 1])
    sender.call("send", 10, peer=1, tag=2, done=True)
    sender.wait(sender.call("barrier", 11))
    receiver.wait(receiver.call("recv", 12, peer=0, tag=0))
    assert outcome(ranks)[0] == "deadlock"


@pytest.mark.parametrize("earlier", [[0], [0, 1, 2] * 10])
def test_a_second_message_with_the_tag_may_be_on_its_way(earlier):
    sender, receiver = ranks = exchanged(earlier)
    sender.call("send", 9, peer=1, tag=0, done=True)
    sender.wait(sender.call("send", 10, peer=1, tag=2))
    receiver.wait(receiver.call("recv", 12, peer=0, tag=0))
    assert outcome(ranks)[0] == "stalled"


@pytest.mark.parametrize("blocked_for", [None, 0.1])
def test_a_forgotten_message_may_have_the_tag(blocked_for):
    sender, receiver = ranks = job()
    sender.nodes.remove(sender.call("send", 4, peer=1, tag=0, done=True))
    sender.call("send", 5, peer=1, tag=0, done=True)
    # This one has been received, though its sender has yet to notice.
    received = sender.call("send", 6, peer=1, tag=1)
    sender.wait(received if blocked_for else sender.call("barrier", 7))
    sender.thread["wait"]["seconds"] = blocked_for or 5.0
    for tag in 0, 1:
        receiver.call("recv", 11, peer=0, tag=tag, done=True)
    receiver.wait(receiver.call("recv", 12, peer=0, tag=0))
    assert outcome(ranks)[0] == "stalled"


@pytest.mark.parametrize(("kind", "advice"), [("all_reduce", set()), ("new_group", {"new_group"}), ("recv", {"send"})])
def test_advice_on_order_fits_the_calls_and_every_rank_in_them_is_told(kind, advice):
    ranks = job(3)
    for rank in ranks[0], ranks[2]:
        rank.wait(rank.call("barrier", 12))
    ranks[1].wait(ranks[1].call(kind, 10, group="a", **({"peer": 2} if kind == "recv" else {})))
    report = judge(merge(ranks))
    assert report.summary.startswith("Rank 0 and rank 2 wait in barrier #1")
    assert {word for word in ("send", "new_group") if word in report.cause.hint} == advice


def test_a_receive_from_anyone_needs_every_sender_to_be_gone():
    ranks = job(3)
    ranks[0].wait(ranks[0].call("recv", 10, peer=-1))
    ranks[1].state = "exited"
    assert outcome(ranks)[0] == "stalled"
    ranks[2].state = "exited"
    assert outcome(ranks) == ("deadlock", "rank-missing", {10})


def test_a_wait_on_a_gpu_leads_to_the_first_collective_that_cannot_finish():
    ranks = job()
    ranks[1].call("all_reduce", 10, device=True)
    ranks[0].wait([ranks[0].call("all_reduce", line, device=True) for line in (10, 11, 12)][-1])
    ranks[1].wait(ranks[1].add("queue", "batches", "", 17))
    assert summary(ranks).startswith("Rank 0 waits in all_reduce #2 (float32 [8]) at train.py:11")


def test_a_later_gpu_sync_is_tied_to_the_collective_that_holds_it_up():
    ranks = job()
    ranks[0].call("all_reduce", 10, device=True)
    ranks[0].wait(ranks[0].add("gpu", "cuStreamSynchronize", "", 14))
    ranks[1].wait(ranks[1].add("queue", "batches", "", 17))
    recordings = tuple(Recording(rank.pid, rank.pid, tuple(rank.nodes)) for rank in ranks)
    report = judge(Policy(3, 3).judge(Look(NOW_NS, 0, 0, (), (), recordings=recordings)).graph)
    assert (report.verdict, report.cause.kind, report.cause.sites[0].line) == ("stalled", "rank-stuck", 17)
    assert "all_reduce #1 (float32 [8]) at train.py:10 (blocked at train.py:14)" in report.summary


def test_everyone_inside_points_at_the_network_unless_one_is_stopped():
    ranks = job(3)
    for rank in ranks:
        rank.wait(rank.call("all_reduce", 10))
    assert outcome(ranks) == ("stalled", "network-stalled", {10})
    ranks[2].state = "stopped"
    assert outcome(ranks)[:2] == ("stalled", "rank-stopped")


def test_ranks_that_have_all_arrived_get_time_to_connect():
    ranks = job(state="joining")
    calls = [rank.call("rendezvous", 5, group="start-up") for rank in ranks]
    for rank, call in zip(ranks, calls, strict=True):
        rank.wait(call)
    assert outcome(ranks) is None
    for call in calls:
        call["since_ns"] -= 20 * 10**9
    assert outcome(ranks)[:2] == ("stalled", "network-stalled")


def test_nccl_gets_time_to_connect_in_its_first_collective():
    ranks = job()
    calls = [rank.call("all_gather", 5, device=True) for rank in ranks]
    for rank, call in zip(ranks, calls, strict=True):
        rank.wait(call)
    assert outcome(ranks) is None
    for call in calls:
        call["since_ns"] -= 20 * 10**9
    assert outcome(ranks)[:2] == ("stalled", "network-stalled")


@pytest.mark.parametrize(("kernels_a_second", "verdict"), [(0, "stalled"), (1, "slow")])
def test_a_gpu_may_be_on_its_way_to_a_collective_that_every_rank_has_called(kernels_a_second, verdict):
    ranks, judging, verdicts = job(), _native.Judge(3), set()
    for rank in ranks:
        call = rank.call("all_reduce", 5, device=True)
        call["since_ns"] -= 20 * 10**9
        rank.wait(call)
    for now in range(8):
        next(node for node in ranks[1].nodes if node["kind"] == "world")["progress"] = now * kernels_a_second
        for node in (node for rank in ranks for node in rank.nodes if node["kind"] == "collective"):
            node["targets"] = []  # as a fresh snapshot has them
        verdicts |= {finding["verdict"] for finding in judging.observe(merge(ranks).data(), now)}
    assert verdicts == {verdict}


def test_nothing_is_proven_from_ranks_that_cannot_be_seen():
    ranks = job(4)[:2]
    for rank in ranks:
        rank.wait(rank.call("all_reduce", 10))
    assert outcome(ranks)[:2] == ("slow", "rank-unwatched")
    assert outcome(ranks, unreachable={"b:9787": set()})[:2] == ("stalled", "host-unreachable")


@pytest.mark.parametrize(
    ("places", "words"),
    [([(0, 2), (1, 3)], "2 for rank 0 and 3 for rank 1"), ([(0, 2), (0, 2)], "claims to be rank 0, and none rank 1")],
)
def test_inconsistent_ranks_are_named(places, words):
    ranks = [Rank(rank, size, state="joining") for rank, size in places]
    for rank in ranks:
        rank.wait(rank.call("rendezvous", 5, group="start-up"))
    assert outcome(ranks)[:2] == ("stalled", "ranks-inconsistent")
    assert words in summary(ranks)


@pytest.mark.parametrize("kind", ["world", "group", "collective"])
@pytest.mark.parametrize("detail", ["", "1", "1 1 x y z w v", "1 2 world 0 0:99999999999:1 0", "1 2 world 0 0:1:0 0"])
def test_records_that_do_not_parse_prove_nothing(kind, detail):
    ranks = job()
    ranks[0].wait(ranks[0].call("all_reduce", 10))
    ranks[1].call("all_reduce", 10)
    for node in ranks[1].nodes:
        if node["kind"] == kind:
            node["detail"] = detail
    assert outcome(ranks)[0] != "deadlock"


def test_scattered_ranks_still_make_a_short_line():
    assert ranks_text(range(0, 4096, 2)) == "ranks 0, 2, 4, 6, 8, 10, … (2048 in all)"
