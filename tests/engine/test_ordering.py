import functools
import random
import threading

import pytest

from hangsafe import _native, engine
from hangsafe._base import settings
from tests.native.jobs import run, until


def test_reads_overlap_and_a_write_follows_them():
    var, log = engine.Var("v"), []
    both_reading = threading.Barrier(2, timeout=30)
    engine.push(lambda: log.append("first"), writes=[var])
    for _ in range(2):
        engine.push(lambda: (both_reading.wait(), log.append("read")), reads=[var])
    engine.push(lambda: log.append("last"), writes=[var])
    var.wait()
    assert log == ["first", "read", "read", "last"]


def test_priority_orders_a_pools_ready_ops():
    pool, go, log = engine.Pool("single", 1), threading.Event(), []
    engine.push(go.wait, pool=pool, priority=9)
    for name, priority in [("low", -1), ("plain", 0), ("high", 5), ("plain too", 0)]:
        engine.push(functools.partial(log.append, name), pool=pool, priority=priority)
    go.set()
    engine.wait_all()
    assert log == ["high", "plain", "plain too", "low"]


def test_an_async_op_lasts_until_done_and_waits_time_out():
    var, callbacks = engine.Var("fetched"), []
    engine.push_async(callbacks.append, writes=[var])
    with pytest.raises(TimeoutError, match="fetched"):
        var.wait(timeout=0.01)
    with pytest.raises(TimeoutError):
        engine.wait_all(timeout=0)
    done = until(lambda: callbacks)[0]
    done()
    var.wait()
    with pytest.raises(RuntimeError, match="twice"):
        done()


def test_declared_vars_are_ready_inside_an_op():
    source, result = engine.Var("source"), engine.Var("result")
    engine.push(lambda: (source.wait(), result.wait(), result._wait_to_write()), reads=[source], writes=[result])
    result.wait()
    engine.push(source._wait_to_write, reads=[source], writes=[result])
    with pytest.raises(RuntimeError, match="only in reads"):
        result.wait()


def test_only_a_write_waits_for_readers():
    var, go, log = engine.Var(), threading.Event(), []
    engine.push(lambda: (go.wait(), log.append("read")), reads=[var])
    var._wait_to_read()
    assert log == []
    go.set()
    var._wait_to_write()
    assert log == ["read"]


def test_wait_all_covers_ops_that_ops_push():
    log = []

    def countdown(left):
        log.append(left)
        if left:
            engine.push(lambda: countdown(left - 1))

    engine.push(lambda: countdown(20))
    engine.wait_all()
    assert log[-1] == 0


def test_a_fast_producer_is_held_back():
    var, go = engine.Var(), threading.Event()

    def produce():
        for _ in range(3000):
            engine.push(go.wait, writes=[var])

    producer = threading.Thread(target=produce)
    producer.start()
    try:
        until(lambda: "backpressure" in _native.snapshot()["oldest_waits"])
        snapshot = _native.snapshot()
        assert snapshot["pending_ops"] == 1024 and not snapshot["overflowed"]
    finally:
        go.set()
        producer.join()
    engine.wait_all()


def test_an_op_is_never_held_back_and_overflow_is_admitted():
    var, overflowed = engine.Var(), []

    def flood():
        for _ in range(17_000):  # more than a journal has nodes
            engine.push(int, writes=[var])
        overflowed.append(_native.snapshot()["overflowed"])

    engine.push(flood, writes=[var])
    engine.wait_all()
    assert overflowed == [True]
    until(lambda: not _native.snapshot()["overflowed"])  # the watchdog may have opened its node for the GIL meanwhile


def random_workload(seed):
    """Four threads push at once. Each has vars of its own, and all add to shared counters, which commutes."""
    shared = [engine.Var() for _ in range(3)]
    totals, results = [0, 0, 0], {}

    def pusher(number):
        rng = random.Random(f"{seed}-{number}")
        own = [engine.Var() for _ in range(6)]
        values, seen = list(range(6)), []

        def compute(reads, writes, counter, fails):
            if fails:
                raise ArithmeticError(hash(tuple(values[i] for i in reads)))
            before = totals[counter]
            inputs = tuple(values[i] for i in reads)
            threading.Event().wait(1e-6)  # Lets a wrongly ordered op run in between.
            for i in writes:
                values[i] = hash((i, *inputs, *(values[j] for j in reads if j not in writes)))
            totals[counter] = before + 1

        def compute_later(step, done):
            def complete():
                try:
                    step()
                    done()
                except ArithmeticError as error:
                    done(error)

            threading.Thread(target=complete).start()

        def look(i):
            try:
                own[i].wait()
                seen.append(values[i])
            except ArithmeticError as error:
                seen.append(error.args)

        for _ in range(150):
            reads, writes = rng.sample(range(6), rng.randint(0, 3)), rng.sample(range(6), rng.randint(1, 2))
            counter = rng.randrange(3)
            step = functools.partial(compute, reads, writes, counter, rng.random() < 0.03)
            arguments = [own[i] for i in reads], [shared[counter], *(own[i] for i in writes)]
            if rng.random() < 0.2:
                engine.push_async(functools.partial(compute_later, step), *arguments)
            else:
                engine.push(step, *arguments, priority=rng.randrange(3))
            if rng.random() < 0.1:
                look(rng.randrange(6))
        for i in range(6):
            look(i)
        results[number] = seen

    threads = [threading.Thread(target=pusher, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for var in shared:
        var._wait_to_write(overwrite=True)
    return settings.current().engine, totals, [results[number] for number in range(4)]


def test_random_workloads_agree_on_both_engines(tmp_path):
    code = f"""
        sys.path.insert(0, {__file__.removesuffix("/tests/engine/test_ordering.py")!r})
        from tests.engine.test_ordering import random_workload
        for seed in range(5):
            print(*random_workload(seed))
    """
    threaded, _ = run(tmp_path, code, engine="threaded")
    naive, _ = run(tmp_path, code, engine="naive")
    assert threaded.count("threaded") == naive.count("naive") == 5
    assert threaded.replace("threaded", "naive") == naive


def test_the_naive_engine_runs_ops_in_the_push(tmp_path):
    code = """
        var, log = engine.Var(), []
        engine.push(lambda: log.append(threading.current_thread().name), writes=[var])
        assert log == ["MainThread"] and threading.active_count() == 1
        engine.push(lambda: (engine.push(lambda: log.append("inner"), writes=[var]), log.append("outer")), writes=[var])
        var.wait()
        assert log[1:] == ["outer", "inner"]
    """
    run(tmp_path, code, engine="naive")
