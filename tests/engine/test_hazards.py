"""Warnings of hangs that did not happen."""

import inspect
import threading

import pytest

from hangsafe import engine, hazards
from hangsafe.engine import Lock
from tests.native.jobs import run


@pytest.fixture(autouse=True)
def nothing_said_yet(monkeypatch):
    monkeypatch.setattr(hazards, "_warned", set())


def next_line():
    return f"test_hazards.py:{inspect.currentframe().f_back.f_lineno + 1}"


def nest(*locks):
    if locks:
        with locks[0]:
            nest(*locks[1:])


def test_both_orders_are_said_once_with_their_lines(capsys):
    for _ in range(3):
        weights, stats = Lock("weights"), Lock("stats\x1b")
        with weights:
            forward = next_line()
            with stats:
                pass
        with stats:
            backward = next_line()
            with weights:
                pass
    said = capsys.readouterr().err
    assert said.count("in both orders") == 1
    assert f'took "stats\\x1b" at {forward} while it held "weights"' in said
    assert f'took "weights" at {backward} while it held "stats\\x1b"' in said


def test_a_circle_of_three(capsys):
    a, b, c = Lock("a"), Lock("b"), Lock("c")
    nest(a, b), nest(b, c), nest(a, c)
    assert capsys.readouterr().err == ""
    nest(c, a)
    assert "in both orders" in capsys.readouterr().err
    hazards._warned.clear()
    a, b, c = Lock("a"), Lock("b"), Lock("c")
    nest(a, b), nest(b, c), nest(c, a)
    assert "in a circular order" in capsys.readouterr().err


def test_orders_that_cannot_meet_are_no_hazard(capsys):
    gate, a, b = Lock("gate"), Lock("a"), Lock("b")
    nest(gate, a, b), nest(gate, b, a)
    with b:
        assert a.acquire(timeout=5)
        a.release()
    assert capsys.readouterr().err == ""
    nest(b, a)
    assert "in both orders" in capsys.readouterr().err


def test_short_lived_locks_do_not_pile_up():
    outer = Lock()
    for _ in range(2 * hazards._MOST_LOCKS):
        nest(outer, Lock(), Lock())
    assert len(hazards._taken_after) <= hazards._MOST_LOCKS
    assert max(map(len, hazards._taken_after.values())) <= hazards._MOST_AFTER_EACH


@pytest.mark.parametrize("same_pool", [True, False])
def test_a_wait_inside_an_op_for_its_own_pool(capsys, same_pool):
    pool, lines = engine.Pool("decoders", 2), []

    def load():
        part = engine.Var()
        lines.append(next_line())
        engine.push(lambda: threading.Event().wait(0.2), writes=[part], name="part", pool=pool if same_pool else None)
        lines.append(next_line())
        part.wait()

    for _ in range(2):
        engine.push(load, pool=pool)
        engine.wait_all()
    said = capsys.readouterr().err
    assert said.count('could starve pool "decoders"') == same_pool
    assert (f"waits at {lines[1]}" in said and f'op "part", pushed at {lines[0]}' in said) == same_pool


def test_warnings_can_be_turned_off(tmp_path):
    code = """
        a, b = engine.Lock(), engine.Lock()
        with a, b: pass
        with b, a: pass
    """
    assert "in both orders" in run(tmp_path, code)[1]
    assert run(tmp_path, code, warnings="off")[1] == ""
