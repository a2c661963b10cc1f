"""The daemon's pages in a real Chromium, at a phone's size. It needs `chromium` on the PATH, and Playwright."""

import os
import re
import shutil
import signal
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.jobs import Daemon, Job

PHONE = {"width": 375, "height": 667}
TOKEN = "a token for this test only"
QUICK = "--stall-after=1"
NOBODY = 65534

RANKS = """
    import os, signal, threading
    from hangsafe.collectives import World
    rank, batch = int(os.environ["RANK"]), threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: batch.set())
    group = World("test", rank, 2).group("world")
    if rank == 1:
        print("pid", os.getpid())
        batch.wait()  # <img src=x> and a comment that is long enough to need several lines on a phone's narrow screen
    op = group.enqueue("all_reduce", [4], "float32")
    with op.wait():
        with open("pipe", "w" if rank else "r"):
            pass
    op.finish()
    signal.sigtimedwait([], 600)
"""
CYCLE = """
    import threading
    first, second, both = threading.Lock(), threading.Lock(), threading.Barrier(2)

    def take(one, other):
        with one:
            both.wait()
            with other:
                pass

    threading.Thread(target=take, args=(second, first), name="a thread whose name goes on and on").start()
    take(first, second)
"""
# The far end of `ssh -L`: whoever comes through it is that user to the daemon.
TUNNEL = f"""
    import asyncio, os

    async def copy(reader, writer):
        while data := await reader.read(1 << 16):
            writer.write(data)
        writer.close()

    async def forward(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", int(os.environ["FAR_PORT"]))
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer), return_exceptions=True)

    async def main():
        server = await asyncio.start_server(forward, "127.0.0.1", 0)
        os.setuid({NOBODY})
        print("port", server.sockets[0].getsockname()[1], end=".")
        await server.serve_forever()

    asyncio.run(main())
"""


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium")
    assert program, "Chromium is not installed; on Debian, apt-get install chromium"
    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        expect.set_options(timeout=30_000)
        yield playwright.chromium.launch(executable_path=program, args=[only_loopback])


@pytest.fixture
def page(browser):
    with browser.new_context(viewport=PHONE) as context:
        page, complaints = context.new_page(), []
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("console", lambda message: "Failed to load" in message.text or complaints.append(message.text))
        yield page
        assert complaints == []


@pytest.fixture
def daemon(tmp_path):
    with Daemon(tmp_path / "daemon", tmp_path / "journals", env={"HANGSAFE_TOKEN": TOKEN}, timeout=110) as daemon:
        yield daemon


@pytest.fixture
def ranks(tmp_path, daemon):
    script = 'mkfifo pipe; for rank in 0 1; do RANK=$rank "$0" job.py & done; wait'
    options = {"watch": [QUICK], "env": {**daemon.job_env, "WORLD_SIZE": "2"}, "timeout": 110}
    with Job(tmp_path / "job", RANKS, command=["sh", "-c", script, sys.executable], **options) as job:
        wait_for_incident(daemon, job, "stalled")
        yield job


def wait_for_incident(daemon, job, verdict):
    name = job.wait_for_report(verdict)["id"]
    daemon.until(lambda: f'class="card open" id="incident-{name}"' in daemon.get("/")[1], "the incident")
    return f"http://127.0.0.1:{daemon.port}/incident?id={name}"


def assert_leads_with(page, state, line):
    for part in page.locator("main .state").first, page.locator(".site").first:
        expect(part).to_be_in_viewport(ratio=1)
    expect(page.locator("main .state").first).to_have_text(state)
    expect(page.locator(".site").first).to_contain_text(line)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_each_page_leads_with_the_state_and_the_line_and_the_report_can_be_saved(page, daemon, ranks, tmp_path):
    line = re.compile(rf"rank 1\s+job.py:{ranks.line('batch.wait')} .*batch.wait\(\)  # <img src=x>", re.DOTALL)
    page.goto(f"http://127.0.0.1:{daemon.port}/")
    assert_leads_with(page, "stalled", line)

    page.locator("[id^=job-] .name").click()
    assert_leads_with(page, "stalled", line)
    expect(page.locator("dl")).to_contain_text(re.compile(f"mkfifo pipe.*{re.escape(str(ranks.folder))}", re.DOTALL))
    expect(page.locator("tr.fault")).to_contain_text(re.compile("rank 1.*at fault", re.DOTALL))
    expect(page.locator("tr:not(.fault)", has_text="rank 0")).to_be_visible()

    page.get_by_role("link", name="Report", exact=True).click()
    assert_leads_with(page, "stalled", line)
    expect(page.locator("main")).to_contain_text(re.compile(r"\d\d:\d\d:\d\d UTC"))
    expect(page.locator("summary").first).to_contain_text(re.compile(r"^\s*rank 1\s+at fault", re.IGNORECASE))

    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    download.value.save_as(saved := tmp_path / download.value.suggested_filename)
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(saved.as_uri())
    assert_leads_with(page, "stalled", line)
    assert [url for url in fetched if not url.startswith("data:")] == [saved.as_uri()]


def test_refreshing_keeps_the_readers_place_and_says_when_it_fails(page, daemon, ranks):
    page.goto(wait_for_incident(daemon, ranks, "stalled"))
    colour = page.locator("h1 .outcome").evaluate("each => getComputedStyle(each).color")
    stack = page.locator("summary").first
    stack.click()  # which closes it
    scrolled = stack.bounding_box()["y"]
    assert page.evaluate("scrollY") > 0

    os.kill(int(ranks.wait_for(r"pid (\d+)\n")[1]), signal.SIGUSR1)
    expect(page.locator("h1 .outcome")).to_contain_text("cleared")
    expect(page.locator("h1 .outcome")).not_to_have_css("color", colour)
    expect(stack).to_be_focused()
    expect(page.locator("details").first).not_to_have_attribute("open", "")
    assert stack.bounding_box()["y"] == pytest.approx(scrolled, abs=1)

    expect(page.get_by_role("alert")).to_be_hidden()
    daemon.process.kill()
    expect(page.get_by_role("alert")).to_contain_text("out of date")


def test_a_cycle_closes_and_its_labels_keep_their_lines(page, daemon, tmp_path):
    name = "a_module_whose_name_leaves_no_room_for_a_number.py"
    command = ["sh", "-c", f'cp job.py {name}; exec "$0" {name}', sys.executable]
    with Job(tmp_path / "job", CYCLE, watch=["--on-hang=report"], env=daemon.job_env, command=command) as job:
        page.goto(wait_for_incident(daemon, job, "deadlock"))
    boxes = page.locator("svg g.fault")
    labels = boxes.locator("text.dim").all_text_contents()
    assert sum(label.endswith(f".py:{job.line('with other')}") for label in labels) == 2
    for box in boxes.all():
        frame = box.locator("rect").bounding_box()
        for text in (each.bounding_box() for each in box.locator("text").all()):
            assert frame["x"] <= text["x"] and text["x"] + text["width"] <= frame["x"] + frame["width"]

    # As drawn: which box each red arrow touches at its start and at its end.
    ends = page.evaluate("""() => [...document.querySelectorAll("path.arrow.fault")].map((arrow) =>
        [0, arrow.getTotalLength()].map((length) => {
            const { x, y } = arrow.getPointAtLength(length).matrixTransform(arrow.getScreenCTM());
            return [...document.querySelectorAll("g.fault rect")]
                .map((box) => box.getBoundingClientRect())
                .findIndex((box) => box.left - 4 < x && x < box.right + 4 && box.top - 4 < y && y < box.bottom + 4);
        }))""")
    following, way = dict(ends), [0]
    for _ in ends:
        way.append(following[way[-1]])
    assert sorted(way[1:]) == list(range(4)) and way[-1] == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="the tunnel has to become another user")
def test_through_a_tunnel_a_reader_is_told_what_is_hidden_and_can_give_the_token(browser, daemon, ranks, tmp_path):
    with (
        Job(tmp_path / "tunnel", TUNNEL, env={"FAR_PORT": str(daemon.port)}) as tunnel,
        browser.new_context(http_credentials={"username": "", "password": TOKEN}) as context,  # given when asked for
    ):
        page = context.new_page()
        page.goto("http://127.0.0.1:" + tunnel.wait_for(r"port (\d+)\.")[1])
        expect(page.locator("#only")).to_contain_text("1 other job is hidden")
        expect(page.locator(".card")).to_have_count(0)
        page.get_by_role("link", name="Give the token").click()
        expect(page.locator("main .state").first).to_have_text("stalled")
        expect(page.locator("#only")).to_have_count(0)
