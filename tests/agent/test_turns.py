"""What a traced turn of a loop finds to have changed."""

import pytest

from tests.jobs import Job, run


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


SHARD = "os.mkdir('shards'); shard = os.open('shards/0', os.O_CREAT | os.O_WRONLY)"
GROW = "os.write(shard, b'data'), open('shards/1', 'w').close()"


@pytest.mark.parametrize(
    ("look", "function"),
    [
        ("set(os.listdir('shards'))", "listdir"),
        ("len(list(os.scandir('shards')))", "len"),
        ("os.stat('shards/0').st_size", "stat"),
        ("os.fstat(shard).st_size", "fstat"),
        ("pathlib.Path('shards/0').stat().st_size", "stat"),
    ],
)
def test_files_that_appear_or_grow(tmp_path, look, function):
    assert news(tmp_path, SHARD, look, GROW) == ["same", f"moved what {function}() returns changes", "same"]


@pytest.mark.parametrize("look", ["os.path.exists('shards/0')", "pathlib.Path('shards/0').is_file()"])
def test_a_file_that_grows_is_no_news_to_a_loop_that_only_asks_if_it_is_there(tmp_path, look):
    assert news(tmp_path, SHARD, look, GROW) == ["same"] * 3


def test_a_traced_builtin_is_still_found_in_its_sets(tmp_path):
    look = "os.stat('.'); assert os.stat in os.supports_follow_symlinks and os.listdir in os.supports_fd"
    assert news(tmp_path, "", look, "") == ["same"] * 3


@pytest.mark.parametrize(
    ("before", "after"),
    [("turn", "end_turn"), ("Idle", "Busy"), ("Idle()", "Busy()"), ("bytes(100_000)", "bytes(100_001)")],
    ids=["functions", "classes", "instances", "long bytes"],
)
def test_a_variable_that_takes_another_value(tmp_path, before, after):
    setup = f"Idle, Busy = type('Idle', (), {{}}), type('Busy', (), {{}}); phase = {before}"
    assert news(tmp_path, setup, "phase", f"phase = {after}") == ["same", "moved phase changes", "same"]


@pytest.mark.parametrize("value", ["eval('lambda: None')", "type('Idle', (), {})()", "pathlib.Path('.').stat"])
def test_an_equal_value_that_is_made_again_is_no_change(tmp_path, value):
    setup = f"make = lambda: {value}; kept = phase = make()"
    assert news(tmp_path, setup, "phase", "phase = make()") == ["same"] * 3


def test_a_loop_that_pauses_in_a_function_of_os_is_still(tmp_path):
    source = """
        import os
        ready = []
        while not ready:
            os.sched_yield()
    """
    with Job(tmp_path, source, watch=["--stall-after=1"]) as job:
        assert job.wait_for_report("stalled")["cause"]["kind"] == "poll-loop"
