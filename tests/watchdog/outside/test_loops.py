import os
import textwrap

import pytest

from hangsafe.diagnosis.sites import Site
from hangsafe_watchdog.outside.loops import loop_around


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
    ],
)
def test_a_loop_that_waits_for_others_is_not(tmp_path, source):
    assert not loop_at_sleep(tmp_path, source).bounded


def test_a_loop_around_a_definition_is_not_around_its_body(tmp_path):
    assert loop_at_sleep(tmp_path, "while True:\n def f():\n  sleep(1)") is None


def test_source_that_cannot_be_read_has_no_loop(tmp_path):
    os.mkfifo(tmp_path / "fifo.py")
    assert loop_around(os.getpid(), [Site(str(tmp_path / name), 1, "f") for name in ("fifo.py", "missing.py")]) is None
    assert loop_at_sleep(tmp_path, "while True: sleep(") is None
