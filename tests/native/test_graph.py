"""The solver against a naive model, and the judge on a clock that the test controls."""

import random

from hangsafe import _native


def naive_deadlocked(nodes):
    stuck = {node["id"] for node in nodes}

    def can_finish(node):
        if not node["provable"]:
            return True
        if node["mode"] == "gone":
            return False
        finished = [target not in stuck for target in node["targets"]]
        return all(finished) or (node["mode"] == "any" and any(finished))

    while freed := {node["id"] for node in nodes if node["id"] in stuck and can_finish(node)}:
        stuck -= freed
    return stuck


def test_the_solver_agrees_with_a_naive_model():
    rng, with_deadlock = random.Random(1), 0
    for _ in range(2000):
        size = rng.randint(1, 12)
        nodes = [
            {
                "id": index,
                "targets": [rng.randrange(size + 1) for _ in range(rng.randint(0, 3))],
                "mode": rng.choices(["all", "any", "gone"], [12, 6, 1])[0],
                "provable": rng.random() < 0.9,
            }
            for index in range(size)
        ]
        solution = _native.solve(nodes)
        assert set(solution["deadlocked"]) == naive_deadlocked(nodes)
        # With its cores gone, nothing but further cycles is left; and each core is stuck by itself.
        assert bool(solution["cores"]) == bool(solution["deadlocked"])
        for core in solution["cores"]:
            assert naive_deadlocked([nodes[index] for index in core]) == set(core)
        with_deadlock += bool(solution["cores"])
    assert 400 < with_deadlock < 1800


def waiter(id, *targets, serial=1, **fields):
    return {"id": id, "targets": list(targets), "wait": {"serial": serial, "since_ns": 5, "raisable": True}, **fields}


def test_a_long_chain_needs_no_recursion():
    chain = [waiter(0, 1), *({"id": index, "targets": [index + 1]} for index in range(1, 100_000))]
    assert _native.solve(chain) == {"deadlocked": [], "cores": [], "roots": [[99_999]]}


def verdicts(graph_at, seconds, stall_after=10):
    """(time, verdict) of each new finding, for a graph that is observed four times a second."""
    judge, found = _native.Judge(stall_after), []
    for tick in range(seconds * 4):
        findings = judge.observe(graph_at(tick / 4), tick / 4)
        found += [(tick / 4, finding["verdict"]) for finding in findings if finding["new"]]
    return found


def test_a_deadlock_needs_two_equal_observations_and_is_one_incident():
    cycle = [waiter(1, 2), waiter(2, 1, serial=2), waiter(3, 1, serial=3)]
    assert verdicts(lambda now: cycle, 30) == [(0.25, "deadlock")]
    assert verdicts(lambda now: [waiter(1, 2), waiter(2, 1, version=int(now * 4))], 30) == []


def test_a_proven_deadlock_stays_one_incident_when_a_record_is_written_again():
    assert verdicts(lambda now: [waiter(1, 2), waiter(2, 1, version=int(now))], 30) == [(0.25, "deadlock")]


def test_the_victim_is_in_the_cycle_and_not_a_worker():
    graph = [waiter(1, 2, serial=11, state="worker"), waiter(2, 1, serial=12), waiter(3, 1, serial=13)]
    judge = _native.Judge(10)
    assert judge.observe(graph) == [] and judge.suspicious
    [finding] = judge.observe(graph)
    assert (finding["victim"], sorted(finding["roots"]), sorted(finding["waiters"])) == (12, [1, 2], [1, 2, 3])


def test_a_cycle_with_a_way_out_or_no_waiter_is_no_deadlock():
    assert verdicts(lambda now: [waiter(1, 2), waiter(2, 1, provable=False)], 12) == [(10, "stalled")]
    assert verdicts(lambda now: [{"id": 1, "targets": [2]}, {"id": 2, "targets": [1]}], 12) == []


def test_progress_is_judged_at_the_root_blocker():
    assert verdicts(lambda now: [waiter(1, 2), {"id": 2}, {"id": 3, "progress": int(now)}], 30) == [(10, "stalled")]
    assert verdicts(lambda now: [waiter(1, 2), {"id": 2, "progress": int(now)}], 30) == [(10, "slow")]
    assert verdicts(lambda now: [waiter(1, 2), {"id": 2, "activity": min(int(now), 2)}], 30) == [(12, "stalled")]
    assert verdicts(lambda now: [waiter(1, 2 + int(now)), {"id": 2 + int(now)}], 30) == [(10, "slow")]


def test_a_guess_that_appears_late_counts_from_when_it_last_moved():
    def appearing(moved_ago):
        return lambda now: [waiter(1, 2), *[{"id": 2, "guessed": True, "moved_ago": moved_ago}] * (now >= 7)]

    assert verdicts(appearing(1), 30) == [(16, "stalled")]
    assert verdicts(appearing(50), 30) == [(10, "stalled")]


def test_excuses_expectations_and_idle_waits():
    assert verdicts(lambda now: [waiter(1, 2), {"id": 2, "excuse": "sleep"}], 30) == [(10, "slow")]
    assert verdicts(lambda now: [waiter(1, 2, expected_for=20 - now), {"id": 2}], 30) == [(20, "stalled")]
    assert verdicts(lambda now: [waiter(1, idle=True)], 30) == []


def test_a_retried_timeout_is_one_stall():
    def graph_at(now):
        between_tries = now % 2 == 1
        thread = {"id": 1, "kind": "thread"} if between_tries else waiter(1, 100 + int(now), serial=int(now))
        return [thread, {"id": 100 + int(now), "targets": [2]}, {"id": 2}]

    assert verdicts(graph_at, 30) == [(10, "stalled")]


def test_a_stall_ends_with_its_thread():
    judge = _native.Judge(1)
    for tick in range(8):
        findings = judge.observe([waiter(1)], tick / 4)
    assert [each["verdict"] for each in findings] == ["stalled"]
    assert judge.observe([{"id": 1, "kind": "thread", "mode": "gone"}], 2) == []


def test_time_for_which_the_watcher_was_paused_does_not_count():
    judge, graph = _native.Judge(10), [waiter(1)]
    assert judge.observe(graph, 0) == judge.observe(graph, 1000) == []
