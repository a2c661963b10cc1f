import queue
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from hangsafe import _native
from hangsafe.engine import Barrier, Lock, Queue, QueueClosed
from hangsafe.errors import DeadlockError
from tests.native.jobs import job, journal_of, until


def together(*calls):
    """What each call returned or raised, each on a thread that ends with it."""
    outcomes = [None] * len(calls)

    def run(index):
        try:
            outcomes[index] = calls[index]()
        except Exception as error:
            outcomes[index] = error

    threads = [threading.Thread(target=run, args=(n,), name=f"party-{n}", daemon=True) for n in range(len(calls))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
        assert not thread.is_alive()
    return outcomes


def victim_among(outcomes):
    [victim] = [outcome for outcome in outcomes if isinstance(outcome, DeadlockError)]
    return victim.report


def waiting_on(name):
    return [node for node in _native.snapshot()["nodes"] if node["wait"] and node["wait"]["name"] == name]


def test_a_lock_excludes_and_belongs_to_its_holder():
    lock, inside = Lock("counter"), []

    def enter_often():
        for _ in range(200):
            with lock:
                inside.append(None)
                threading.Event().wait(1e-6)
                assert len(inside) == 1
                inside.pop()

    assert together(*[enter_often] * 4) == [None] * 4
    with lock:
        tried, timed, released = together(lambda: lock.acquire(False), lambda: lock.acquire(timeout=0.01), lock.release)
        assert (tried, timed, lock.locked()) == (False, False, True)
        assert 'lock "counter" is not held by this thread' in str(released)
    assert not lock.locked()


def test_a_lock_cycle_has_one_victim_and_the_locks_work_on():
    first, second, both_hold = Lock("first"), Lock("second"), Barrier(2)

    def take(outer, inner):
        with outer:
            both_hold.wait()
            with inner:
                return "got both"

    outcomes = together(lambda: take(first, second), lambda: take(second, first))
    assert victim_among(outcomes)["cause"]["kind"] == "lock-cycle" and "got both" in outcomes
    assert not first.locked() and not second.locked()


def test_taking_a_lock_twice_raises():
    with (lock := Lock("twice")), pytest.raises(DeadlockError, match='lock "twice"'):
        lock.acquire()


def test_a_barrier_runs_its_action_once_a_round_and_gives_each_party_a_place():
    rounds = []
    barrier = Barrier(3, action=lambda: rounds.append(None))

    def party():
        barrier.join()
        return [(barrier.wait(), len(rounds)) for _ in range(50)]

    for number, places in enumerate(zip(*together(party, party, party), strict=True), 1):
        assert sorted(places) == [(0, number), (1, number), (2, number)]
    with pytest.raises(RuntimeError, match="already has its 3 parties"):
        barrier.wait()


def test_a_party_that_ended_is_named():
    barrier = Barrier(2, "norm")
    report = victim_among(together(lambda: (barrier.join(), barrier.wait()), barrier.join))
    assert report["cause"]["kind"] == "owner-gone" and "party-1, which has ended" in report["summary"]
    assert 'abort barrier "norm"' in report["cause"]["hint"]


def test_barriers_in_different_orders_raise_in_one_party_and_break_for_the_other():
    one, other = Barrier(2, "one"), Barrier(2, "other")

    def party(first, second):
        first.join()
        second.join()
        try:
            first.wait()
        except DeadlockError as error:
            second.abort(error)
            raise

    outcomes = together(lambda: party(one, other), lambda: party(other, one))
    assert victim_among(outcomes)["cause"]["kind"] == "barrier-cycle"
    [broken] = [outcome for outcome in outcomes if isinstance(outcome, threading.BrokenBarrierError)]
    assert isinstance(broken.__cause__, DeadlockError)


@pytest.mark.parametrize(
    ("make", "cause"), [({}, TimeoutError), ({"action": lambda: 1 / 0}, ZeroDivisionError)], ids=["timeout", "action"]
)
def test_a_failure_breaks_a_barrier(make, cause):
    barrier = Barrier(2 if cause is TimeoutError else 1, **make)
    with pytest.raises(cause):
        barrier.wait(0.01)
    with pytest.raises(threading.BrokenBarrierError, match=cause.__name__):
        barrier.wait()
    assert barrier.broken


@pytest.mark.parametrize("make", [lambda: Barrier(3, "open"), lambda: Queue(name="open", producers=2)], ids=["b", "q"])
def test_nothing_is_proven_until_everyone_has_joined(make):
    thing = make()
    join, wait, end = (
        (thing.join, thing.wait, thing.abort)
        if isinstance(thing, Barrier)
        else (thing.join_as_producer, thing.get, thing.close)
    )
    together(join)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(wait)
        [waiter] = until(lambda: waiting_on("open"))
        stuck = _native.solve(_native.snapshot()["nodes"])["deadlocked"]
        end()
    assert waiter["id"] not in stuck


def test_a_queue_keeps_order_and_its_bound_and_drains_when_closed():
    items, sizes = Queue(2), []

    def produce():
        for number in range(200):
            items.put(number)
            sizes.append(items.qsize())
        items.close(KeyError("no more"))

    def consume():
        return [items.get() for _ in range(200)]

    assert together(produce, consume) == [None, list(range(200))] and max(sizes) <= 2
    with pytest.raises(KeyError, match="no more"):
        items.get()
    with pytest.raises(QueueClosed):
        items.put(0)


def test_queue_timeouts():
    items = Queue(1)
    with pytest.raises(queue.Empty):
        items.get(0.01)
    items.put(1)
    with pytest.raises(queue.Full):
        items.put(2, 0)
    assert items.get(0) == 1


def test_a_queue_whose_only_producer_ended_gives_its_items_and_then_raises():
    items = Queue(name="batches", producers=1)
    together(lambda: items.put(1))
    assert items.get() == 1
    with pytest.raises(DeadlockError, match="party-0, which has ended"):
        items.get()
    with pytest.raises(RuntimeError, match="already has its 1 producers"):
        items.put(2)


def test_filling_a_queue_that_only_this_thread_drains_raises():
    items = Queue(1, consumers=1)
    items.join_as_consumer()
    items.put(1)
    with pytest.raises(DeadlockError) as raised:
        items.put(2)
    assert raised.value.report["cause"]["kind"] == "queue-cycle"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Lock(3), "name must be a str"),
        (lambda: Lock().acquire(timeout=-2), "0 or more"),
        (lambda: Barrier(0), "parties must be 1 or more"),
        (lambda: Queue("batches"), "maxsize must be an int"),
        (lambda: Queue(producers=0), "producers must be 1 or more"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_ctrl_c_ends_each_wait(tmp_path):
    code = """
        lock = engine.Lock()
        lock.acquire()
        for wait in (lock.acquire, engine.Barrier(2).wait, engine.Queue().get):
            try:
                wait()
            except KeyboardInterrupt:
                print("interrupted")
    """
    with job(tmp_path, code, on_hang="report") as process:
        reader = _native.Reader(journal_of(tmp_path))
        for kind in ("lock", "barrier", "queue"):
            until(lambda kind=kind: kind in reader.status()["oldest_waits"])
            process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60)[0] == "interrupted\n" * 3
