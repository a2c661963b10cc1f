import threading
import traceback

import pytest

from hangsafe import _native, engine
from hangsafe.errors import DeadlockError


def fail():
    raise KeyError("missing")


def test_an_exception_reaches_readers_with_the_line_that_pushed_it():
    first, second, ran = engine.Var(), engine.Var(), []
    line = _native.user_site()[1] + 1
    engine.push(fail, writes=[first], name="decode")
    engine.push(lambda: ran.append(True), reads=[first], writes=[second])
    for var in (second, first, second):
        with pytest.raises(KeyError) as caught:
            var.wait()
    text = "".join(traceback.format_exception(caught.value))
    assert f'in op "decode", pushed at {__file__}:{line}' in text and len(caught.value.__notes__) == 1
    assert not ran
    engine.wait_all()


def test_a_pure_write_clears_a_failure_and_an_update_does_not():
    var = engine.Var()
    engine.push(fail, writes=[var])
    engine.push(int, reads=[var], writes=[var])
    with pytest.raises(KeyError):
        var._wait_to_write()
    engine.push(int, writes=[var])
    var.wait()
    engine.push(fail, writes=[var])
    var._wait_to_write(overwrite=True)
    var.wait()
    with pytest.raises(KeyError):
        engine.wait_all()
    engine.wait_all()


def drop_in_a_cycle(done):
    cycle = [done]
    cycle.append(cycle)


@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (lambda done: None, RuntimeError, "dropped its done"),
        (drop_in_a_cycle, RuntimeError, "dropped its done"),
        (lambda done: done(OSError("no route")), OSError, "no route"),
        (lambda done: fail(), KeyError, "missing"),
        (lambda done: done("text"), TypeError, "an exception or nothing"),
    ],
)
def test_async_failures(fn, error, message):
    var = engine.Var()
    engine.push_async(fn, writes=[var])
    with pytest.raises(error, match=message):
        var.wait()
    engine.wait_all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fn": 3}, "callable, not int"),
        ({"fn": int, "reads": engine.Var()}, "reads must be a list"),
        ({"fn": int, "writes": ["x"]}, "writes must hold vars or tensors, not str"),
        ({"fn": int, "priority": 0.5}, "priority"),
        ({"fn": int, "pool": "io"}, "Pool"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(TypeError, match=message):
        engine.push(**arguments)


def test_a_wait_inside_an_op_that_closes_a_cycle_raises_and_the_engine_goes_on():
    first, second, pushed = engine.Var("first"), engine.Var("second"), threading.Event()
    engine.push(lambda: (pushed.wait(), second.wait()), writes=[first])
    engine.push(int, reads=[first], writes=[second])
    pushed.set()
    with pytest.raises(DeadlockError) as caught:
        second.wait()
    assert caught.value.report["verdict"] == "deadlock"
    assert caught.value.report["cause"]["sites"][0]["file"] == __file__
    engine.push(int, writes=[first, second])
    second.wait()


def test_a_starved_pool_is_a_deadlock():
    pool, outer = engine.Pool("starved", 7), [engine.Var() for _ in range(7)]
    all_busy = threading.Barrier(7, timeout=30)

    def wait_for_child():
        all_busy.wait()
        inner = engine.Var()
        engine.push(int, writes=[inner], pool=pool)
        inner.wait()

    for var in outer:
        engine.push(wait_for_child, writes=[var], pool=pool)
    with pytest.raises(DeadlockError):
        engine.wait_all()
    engine.wait_all()  # There was one victim.


def test_a_cycle_through_a_lock_fails_the_users_own_thread():
    lock, node, var = threading.Lock(), _native.Node("lock", "stats"), engine.Var("batch")

    def decode():
        with _native.Wait("lock", [node]), lock:
            pass

    with lock:
        node.hold()
        engine.push(decode, writes=[var])
        with pytest.raises(DeadlockError, match="stats"):
            var.wait()
        node.release()
    var.wait()
