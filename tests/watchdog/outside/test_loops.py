import os
import textwrap

import pytest

from hangsafe._diagnosis.sites import Site
from hangsafe_watchdog.evidence.outside.loops import loop_around


def loop_at_sleep(tmp_path, source):
    path = tmp_path / "job.py"
    path.write_text(textwrap.dedent(source))
    line = next(number for number, text in enumerate(path.read_text().splitlines(), 1) if "sleep" in text)
    return loop_around(os.getpid(), [Site(str(path), line, "f")])


@pytest.mark.parametrize(
    "source",
    [
        "for step in range(9): sleep(1)",
        "while time.monotonic() < end: sleep(1)",
        "while n < 9:\n n += 1\n sleep(1)",
        "while todo:\n todo.pop()\n sleep(1)",
        "while True:\n if time.time() > end: break\n sleep(1)",
        "for n in itertools.count():\n if n == 9: break\n sleep(1)",
        "while todo:\n batch, todo = todo[:2], todo[2:]\n sleep(1)",
        "while len(rows) < 9:\n rows.append(1)\n sleep(1)",
        "while True:\n try: todo.popleft()\n except IndexError: break\n sleep(1)",
        "while True:\n spent = time.time() - start\n if spent > 9: break\n sleep(1)",
        "for epoch in range(9):\n if loss(epoch) < 0.1: break\n sleep(1)",
        "def frames():\n while True:\n  sleep(1)\n  yield grab()",
    ],
)
def test_a_loop_that_ends_by_itself_is_bounded(tmp_path, source):
    assert loop_at_sleep(tmp_path, source).bounded


@pytest.mark.parametrize(
    "source",
    [
        "while exists(path): sleep(1)",
        "while not done and time.time() < end: sleep(1)",
        "for attempt in range(999):\n if exists(attempt): break\n sleep(1)",
        "for shard in shards:\n while not ready: sleep(1)",
        "while True:\n for n in range(3): sleep(1)",
        "while True:\n try: return mkdir()\n except OSError:\n  if time.time() > end: raise\n  sleep(1)",
        "while busy:\n busy = [each for each in busy if each.alive]\n sleep(1)",
        "while state != 'done':\n state = refresh(state)\n sleep(1)",
        "for n in range(999):\n if ready(): break\n print(n)\n sleep(1)",
        "def tail():\n while True:\n  if not (line := read()):\n   sleep(1)\n   continue\n  yield line",
    ],
)
def test_a_loop_that_waits_for_others_is_not(tmp_path, source):
    assert not loop_at_sleep(tmp_path, source).bounded


@pytest.mark.parametrize(
    ("quality", "expected", "source"),
    [
        ("limited", True, "while not done and time.time() < end: sleep(1)"),
        ("limited", True, "while True:\n try: return ask()\n except OSError:\n  n += 1\n  if n > 9: raise\n  sleep(1)"),
        ("limited", True, "def step(sim): sim.t += 1\nwhile not sim.done:\n step(sim)\n sleep(1)"),
        ("limited", False, "while not exists(path):\n n += 1\n sleep(1)"),
        ("limited", True, "while n < 9:\n try: sleep(1)\n except queue.Empty: n += 1"),
        ("limited", False, "while n < 9:\n try: sleep(1)\n except ValueError: n += 1"),
        ("periodic", True, "while True:\n rotate()\n sleep(1)"),
        ("periodic", False, "while True:\n print('alive')\n sleep(1)"),
        ("periodic", False, "while True:\n try: connect()\n except OSError: sleep(1)"),
        ("periodic", False, "while True:\n if ready(): sys.exit()\n sleep(1)"),
        ("heartbeat", True, "def f():\n while not stop.is_set():\n  log.info(q.qsize())\n  sleep(1)"),
        ("heartbeat", False, "def f():\n while not stop.is_set(): sleep(1)\n done.set()"),
        ("heartbeat", False, "def f():\n while True:\n  q.put(1)\n  sleep(1)"),
        ("repeats_itself", True, "while not exists(path):\n print(f'waiting for {path}')\n sleep(1)"),
        ("repeats_itself", True, "while path.read_text() != 'done': sleep(1)"),
        ("repeats_itself", True, "while not cam.ready:\n print(f'{time.time() - start:.0f}s')\n sleep(1)"),
        ("repeats_itself", True, "while not ready:\n n += 1\n log.info('try %d', n)\n sleep(1)"),
        ("repeats_itself", False, "while not ready:\n print(f'{done} in {time.time() - start}s')\n sleep(1)"),
        ("repeats_itself", False, "while not ready:\n n += fetch()\n print(n)\n sleep(1)"),
        ("repeats_itself", True, "while job.state not in ('done', 'lost'):\n log.info('%s', job.state)\n sleep(1)"),
        ("repeats_itself", False, "while job.state != 'done':\n print(job.state, job.rows)\n sleep(1)"),
        ("repeats_itself", False, "while job.done < 9:\n print(job.done)\n sleep(1)"),
        ("repeats_itself", False, "while done < 9:\n print(done)\n sleep(1)"),
        ("repeats_itself", False, "while file.readline(): sleep(1)"),
    ],
)
def test_what_a_loops_turns_do(tmp_path, quality, expected, source):
    assert getattr(loop_at_sleep(tmp_path, source), quality) is expected


def test_a_loop_around_a_definition_is_not_around_its_body(tmp_path):
    assert loop_at_sleep(tmp_path, "while True:\n def f():\n  sleep(1)") is None


def test_source_that_cannot_be_read_has_no_loop(tmp_path):
    os.mkfifo(tmp_path / "fifo.py")
    assert loop_around(os.getpid(), [Site(str(tmp_path / name), 1, "f") for name in ("fifo.py", "missing.py")]) is None
    assert loop_at_sleep(tmp_path, "while True: sleep(") is None
