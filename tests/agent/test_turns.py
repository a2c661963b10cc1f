"""What a traced turn of a loop finds to have changed."""

import pytest

from tests.jobs import run


def news(folder, setup, look, change):
    """Of the turns before, with and after the change."""
    source = f"""
        import os, pathlib, sys
        import hangsafe as hs
        from hangsafe._native import agent
        from hangsafe._record.agent.turns import Loop

        def turn():
            agent.begin_trace()
            {look}
            print(*end_turn())

        def end_turn():
            events = agent.end_trace()
            loop.end_turn([each for each in events if each[1] is not end_turn.__code__], [sys._getframe(1)])
            return loop.state, loop.news

        hs.watch()
        loop = Loop()
        {setup}
        turn(), turn()
        {change}
        turn(), turn()
    """
    job = run(folder, source)
    assert job.returncode == 0, job.stderr
    return [line.strip() for line in job.stdout.splitlines()[1:]]


@pytest.mark.parametrize(
    "look",
    [
        "len(listdir('shards'))",
        "os.stat('shards/0').st_size",
        "os.lstat('shards/0').st_size",
        "os.fstat(shard).st_size",
        "pathlib.Path('shards/0').stat().st_size",
    ],
)
def test_files_that_appear_or_grow(tmp_path, look):
    setup = "from os import listdir; os.mkdir('shards'); shard = os.open('shards/0', os.O_CREAT | os.O_WRONLY)"
    change = "os.write(shard, b'data'), open('shards/1', 'w').close()"
    assert news(tmp_path, setup, look, change) == ["same", "moved what it finds on disk changes", "same"]


@pytest.mark.parametrize(
    ("before", "after"),
    [("turn", "end_turn"), ("Idle", "Busy"), ("Idle()", "Busy()"), ("bytes(100_000)", "bytes(100_001)")],
    ids=["functions", "classes", "instances", "long bytes"],
)
def test_a_variable_that_takes_another_value(tmp_path, before, after):
    setup = f"Idle, Busy = type('Idle', (), {{}}), type('Busy', (), {{}}); phase = {before}"
    assert news(tmp_path, setup, "phase", f"phase = {after}") == ["same", "moved phase changes", "same"]


@pytest.mark.parametrize("value", ["lambda: None", "Idle()", "pathlib.Path('.').stat"])
def test_an_equal_value_that_is_made_again_is_no_change(tmp_path, value):
    setup = f"Idle = type('Idle', (), {{}}); make = lambda: {value}; kept = phase = make()"
    assert news(tmp_path, setup, "phase", "phase = make()") == ["same"] * 3
