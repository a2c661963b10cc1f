"""An ASGI application behaves the same with its requests as spans, and leaves none open."""

import sys

import pytest

from tests.jobs import run

PROGRAM = """
    import asyncio, sys, traceback

    async def app(scope, receive, send):
        if scope["path"] == "/fails":
            raise KeyError(7)
        if scope["path"] != "/quick":
            try:
                await receive()
            except asyncio.CancelledError:
                await asyncio.sleep(0)
                if scope["path"] != "/refuses":
                    raise
        return scope["path"], 1

    if sys.argv[1] == "spans":
        from hangsafe._record.agent import spans, tasks
        app = spans.asgi_in_spans(app, bool)

    async def serve(path, receive, **scope):
        try:
            print(await app({"method": "GET", "path": path, **scope}, receive, None))
        except BaseException as error:
            print(repr(error), [each.name for each in traceback.extract_tb(error.__traceback__)][:2])

    async def main():
        for path in "/quick", "/fails", "/\\ud800é" * 20:
            await asyncio.create_task(serve(path, lambda: asyncio.sleep(0.001)))
        for path in "/cancelled", "/refuses":
            task = asyncio.create_task(serve(path, asyncio.Event().wait))
            await asyncio.sleep(0)
            task.cancel()
            await task
        closed = serve("/closed", lambda: asyncio.sleep(0))
        closed.send(None)
        closed.close()
        print(await app({"type": "websocket", "path": "/quick"}, None, None))
        assert sys.argv[1] != "spans" or not tasks.event_loop().spans

    if sys.argv[2] == "traced":  # CPython then awaits by other calls.
        sys.settrace(lambda *_: None)
    asyncio.run(main())
"""


@pytest.mark.parametrize("how", ["plainly", "traced"])
def test_results_errors_and_cancellation_are_the_applications_own(tmp_path, how):
    plain, watched = (
        run(tmp_path / which, PROGRAM, watch=[], command=[sys.executable, "job.py", which, how])
        for which in ("plain", "spans")
    )
    assert (watched.returncode, watched.stderr) == (0, "")
    assert watched.stdout == plain.stdout and len(plain.stdout.splitlines()) == 7
