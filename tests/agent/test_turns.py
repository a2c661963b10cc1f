"""What a traced turn of a loop finds to have changed."""

import pytest

from tests.jobs import run

LOOKS = [
    "len(listdir('shards'))",
    "os.stat('shards/0').st_size",
    "os.lstat('shards/0').st_size",
    "os.fstat(SHARD).st_size",
    "pathlib.Path('shards/0').stat().st_size",
]


@pytest.mark.parametrize("look", LOOKS)
def test_a_loop_that_sees_files_grow_is_getting_somewhere(tmp_path, look):
    source = f"""
        import os, pathlib, sys
        from os import listdir
        import hangsafe as hs
        from hangsafe._native import agent
        from hangsafe._record.agent.turns import Loop

        def turn():
            agent.begin_trace()
            {look}
            print(*end_turn(), sep=":")

        def end_turn():
            events = agent.end_trace()
            loop.end_turn([each for each in events if each[1] is not end_turn.__code__], [sys._getframe(1)])
            return loop.state, loop.news

        hs.watch()
        os.mkdir("shards")
        loop, SHARD = Loop(), os.open("shards/0", os.O_CREAT | os.O_WRONLY)
        turn(), turn()
        os.write(SHARD, b"data"), open("shards/1", "w").close()
        turn(), turn()
    """
    job = run(tmp_path, source)
    assert job.stdout.splitlines()[1:] == ["same:", "moved:what it finds on disk changes", "same:"], job.stderr
