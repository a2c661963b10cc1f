"""Pieces of work, servers and a job's rhythm."""

import pytest

SERVER = """
import http.server, queue, subprocess, threading, time
connections, stop = queue.Queue(), threading.Event()

class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if self.path == "/stuck":
            connections.get()  # blamed
        self.send_response(200)
        self.send_header(*("Content-Type", "text/event-stream") if self.path == "/events" else ("Content-Length", "0"))
        self.end_headers()
        if self.path == "/events":
            connections.get()
        if self.path == "/stop":
            stop.set()

server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()

def client(script):
    start = f"import http.client, os, time; link = http.client.HTTPConnection(*{server.server_address})"
    get = "get = lambda path: (link.request('GET', path), link.getresponse(), link.close())"
    subprocess.Popen([__import__("sys").executable, "-S", "-c", f"{start}; {get}; {script}"])
"""
# A client's own sleep would excuse any wait, so it pauses out of the watcher's sight.
PAUSE = "os.system('sleep 6')"


def test_a_stuck_request_ends_an_idle_server(judged):
    hang = judged(f"""{SERVER}client("get('/stuck')")\nstop.wait()""").assert_hung("stalled", "never-signalled")
    assert 'Request "GET /stuck" has waited' in hang.words


def test_a_stuck_request_does_not_end_a_server_that_answers_others(judged):
    others = "[(get('/'), time.sleep(0.3)) for _ in range(20)]; get('/stop')"
    outcome = judged(f'''{SERVER}client("link.request('GET', '/stuck')")\nclient("{others}")\nstop.wait()''')
    assert ([each.lines for each in outcome.incidents], outcome.is_killed) == ([outcome.marked()], False)


@pytest.mark.parametrize(
    "first",
    ["pass", "link.request('GET', '/events')", "link.connect()"],
    ids=["no client", "a stream", "a mute client"],
)
def test_an_idle_server_is_not_reported(judged, first):
    source = f'''{SERVER}client("{first}; {PAUSE}; link.close(); get('/stop')")\nstop.wait()'''
    assert judged(source).incidents == []


def test_a_server_that_a_library_runs_on_the_side_excuses_nothing(judged):
    source = """
        import queue, prometheus_client
        prometheus_client.start_http_server(0, "127.0.0.1")
        queue.Queue().get()  # blamed
    """
    judged(source).assert_hung("stalled")


def test_work_in_a_thread_is_judged_as_a_main_thread_is(judged):
    source = """
        import queue, signal, threading
        import hangsafe as hs

        def serve():
            with hs.work("order 17"):
                queue.Queue().get()  # blamed

        threading.Thread(target=serve).start()
        signal.pause()
    """
    assert 'Work "order 17"' in judged(source).assert_hung("stalled").words


def test_work_in_a_task_is_stalled_beside_other_work(judged):
    source = """
        import asyncio
        import hangsafe as hs

        async def handle(lock):
            with hs.work("order 17"):
                async with lock:
                    async with lock:  # blamed
                        pass

        async def main():
            task = asyncio.create_task(handle(asyncio.Lock()))
            for number in range(30):
                with hs.work("ping"):
                    await asyncio.sleep(0.2)

        asyncio.run(main())
    """
    judged(source).assert_hung("stalled", "lock-cycle", is_killed=False)


def test_a_worker_between_pieces_of_work_is_idle(judged):
    source = """
        import os, queue, subprocess, threading
        import hangsafe as hs
        orders = queue.Queue()
        orders.put("first")
        feed = subprocess.Popen("(sleep 6; echo) &", shell=True, stdout=subprocess.PIPE).stdout
        threading.Thread(target=lambda: orders.put(feed.readline() and None)).start()
        while order := orders.get():
            with hs.work(order):
                pass
    """
    assert judged(source).incidents == []


STEPS = """
import itertools, time
from hangsafe.runtime import count_step

def compute(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end: sum(range(1000))  # blamed

for step in range(6):
    count_step()
    compute(PAUSE * (step == 1))
compute(5)
"""


def test_a_job_that_stops_stepping_is_slow_however_busy(judged):
    outcome = judged(f"PAUSE = 0{STEPS}")
    assert ([(each.verdict, each.cause) for each in outcome.incidents], outcome.is_killed) == (
        [("slow", "steps-stopped")],
        False,
    )
    assert outcome.incidents[0].lines == outcome.marked()


def test_a_pause_that_the_job_has_had_before_is_no_news(judged):
    assert judged(f"PAUSE = 2.5{STEPS}").incidents == []
