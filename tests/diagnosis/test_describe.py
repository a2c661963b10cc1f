import random

import pytest

from hangsafe._diagnosis import deadlock_report
from hangsafe._diagnosis.describe import describe, job_name
from hangsafe._diagnosis.hang import frozen_hangs
from hangsafe._diagnosis.report import Job, Report
from hangsafe._diagnosis.text import brief, full
from tests.diagnosis.graphs import LOCK_AND_VAR, deadlock, frozen, lines, node, site, stall, waiting


def test_a_cycle_through_a_lock_and_a_var():
    report = deadlock(LOCK_AND_VAR)
    assert (report.cause.kind, lines(report)) == ("lock-cycle", [52, 18, 47])
    assert report.cause.hint == 'release lock "stats" before waiting at train.py:52.'
    assert [(link.depth, link.text, link.site.line) for link in report.chain] == [
        (0, 'MainThread holds lock "stats" and waits for var "batch"', 52),
        (1, 'var "batch" is in use by op "decode", running on cpu-0', 47),
        (2, 'cpu-0 waits for lock "stats", held by MainThread', 18),
    ]
    assert report.chain[0].parties[0] == report.chain[-1].parties[-1]


def test_a_bystander_is_in_the_chain_but_not_blamed():
    report = deadlock(
        [
            waiting(1, "MainThread", [2], 30, "join"),
            waiting(2, "update", [5], 11, "lock"),
            waiting(3, "log", [4], 17, "lock"),
            node(4, "lock", "weights", [2], target_sites=[site(9)]),
            node(5, "lock", "stats", [3], target_sites=[site(15)]),
        ]
    )
    assert lines(report) == [11, 17]
    assert "same order" in report.cause.hint
    assert [link.at_fault for link in report.chain] == [False, True, True]


def test_a_starved_pool():
    nodes = [node(1, "pool", "cpu", [10, 20], mode="any")]
    for base in 10, 20:
        nodes += [
            waiting(base, f"cpu-{base}", [base + 1], 8),
            node(base + 1, "var", "part", [base + 2]),
            node(base + 2, "op", "inner", [1], 7),
        ]
    report = deadlock(nodes)
    assert (report.cause.kind, lines(report)) == ("pool-starved", [8, 7])
    assert 'Every worker of pool "cpu"' in report.summary and "and 1 more wait for" in report.summary
    assert [link.text for link in report.chain].count('op "inner" needs a free worker of pool "cpu"') == 1


def test_a_dead_holder_is_blamed_where_it_took_the_lock():
    report = deadlock(
        [
            waiting(1, "MainThread", [2], 16, "lock"),
            node(2, "lock", "cache", [3], target_sites=[site(9)]),
            node(3, "thread", "fill", mode="gone"),
        ]
    )
    assert (report.cause.kind, lines(report)) == ("owner-gone", [9])
    assert report.chain[-1].text == "fill is gone"


def test_a_completion_that_never_came():
    op = node(3, "op", "fetch", line=12, state="awaiting-done")
    report = stall([waiting(1, "MainThread", [2], 13), node(2, "var", "batch", [3]), op])
    assert (report.cause.kind, lines(report)) == ("completion-missing", [12])
    assert 'op "fetch" (pushed at train.py:12), which has not called done()' in report.summary
    assert "looks the same" in report.summary


@pytest.mark.parametrize("library", ["/venv/lib/python3.11/site-packages/loader.py", "/usr/lib/python3.12/queue.py"])
def test_a_culprit_in_a_library_gives_the_nearest_waiters_line(library):
    op = {**node(2, "op", "load"), "site": site(700, library)}
    assert lines(stall([waiting(1, "MainThread", [2], 13), op])) == [13]


def test_kinds_that_no_table_knows_still_read_well():
    report = stall([waiting(1, "MainThread", [2], 13, "ticket"), node(2, "{turnstile}", "{north}")])
    assert report.summary.startswith('MainThread has waited 31 s for {turnstile} "{north}" at train.py:13.')


def test_a_long_chain_keeps_both_ends_and_fits_a_screen():
    ops = [node(number, "op", f"step-{number}", [number + 1], 5) for number in range(2, 20_000)]
    report = stall([waiting(1, "MainThread", [2], 9), *ops, node(20_000, "op", "first", line=3)])
    text = brief(report)
    assert lines(report) == [3]
    assert len(report.chain) <= 200 and sum(link.omitted or 1 for link in report.chain) == 20_000
    assert len(text.splitlines()) <= 24
    assert "MainThread waits" in text and 'op "first" is not moving' in text


def test_repeated_lines_are_folded():
    ops = [node(number, "op", "step", [number + 1], 5) for number in range(2, 50)]
    report = stall([waiting(1, "MainThread", [2], 9), *ops, node(50, "op", "first", line=3)])
    assert [link.omitted for link in report.chain] == [0, 0, 46, 0, 0]


def test_the_error_describes_the_victims_own_deadlock():
    other = [waiting(11, "other", [12], 90, "lock"), node(12, "lock", "own", [11])]
    for victim, line in (1, 52), (11, 90):
        assert deadlock_report(frozen(LOCK_AND_VAR + other, victim)).cause.sites[0].line == line


def test_a_deadlock_across_processes_carries_the_watchers_words():
    report = deadlock_report(frozen([waiting(1, "MainThread", [], 5)], victim=1, message="rank 1 has gone"))
    assert (report.verdict, report.summary, report.cause.kind) == ("deadlock", "rank 1 has gone", "cross-process")


def test_any_graph_can_be_described():
    rng = random.Random(0)
    for _ in range(500):
        size = rng.randint(1, 9)
        nodes = []
        for number in range(1, size + 1):
            targets = [rng.randint(1, size + 1) for _ in range(rng.choice([0, 1, 1, 1, 2, 3]))]
            line, mode = rng.choice([None, number]), rng.choice(["all", "all", "all", "any", "gone"])
            if number == 1 or rng.random() < 0.3:
                nodes.append(waiting(number, f"t{number}", targets, line, rng.choice(["var", "wait_all"]), mode=mode))
            else:
                kind = rng.choice(["thread", "var", "op", "pool", "lock", "stream"])
                nodes.append(node(number, kind, rng.choice(["", "x"]), targets, line, mode=mode))
        deadlocks = [describe(hang, Job()) for hang in frozen_hangs(frozen(nodes))]
        for report in [*deadlocks, stall(nodes), stall(nodes, "slow")]:
            assert report.chain and "None" not in full(report)
            assert Report.from_json(report.to_json()) == report


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("/venv/bin/python -u /src/train.py --config other.py", "train.py"),
        ("python -m torch.distributed.run --nproc-per-node=2 train.py", "train.py"),
        ("python3.12 -m package.train -m big", "package.train"),
        ("python -c secret.py", "python"),
        ("./launch.sh -m big", "launch.sh"),
    ],
)
def test_job_name(command, name):
    assert job_name(command.split()) == name
