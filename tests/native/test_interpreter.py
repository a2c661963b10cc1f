"""What the watchdog thread reads from the interpreter without its help: the GIL, and every thread's frames."""

import time

from hangsafe import _native
from hangsafe._diagnosis.causes import explain
from hangsafe._diagnosis.graph import Graph
from hangsafe._diagnosis.hang import Hang, frozen_hangs
from tests.native.jobs import job, journal_of, run, until


def line_of(folder, text):
    [number] = [n for n, line in enumerate((folder / "job.py").read_text().splitlines(), 1) if text in line]
    return number


def first_hang(reader, pid):
    judge = _native.Judge(1)

    def observe():
        time.sleep(0.1)
        snapshot = reader.snapshot(pid)
        graph = Graph(snapshot["now_ns"])
        graph.add(pid, snapshot["nodes"])
        return [Hang.found(finding, graph) for finding in judge.observe(graph.data())]

    return until(observe)[0]


def test_a_thread_that_keeps_the_gil_is_the_root_and_has_a_stack_until_it_lets_go(tmp_path):
    code = """
        import ctypes
        def décodé_名():
            ctypes.PyDLL(None).getchar()  # keeps the GIL
        engine.wait_all()
        thread = threading.Thread(target=décodé_名)
        thread.start()
        time.sleep(0.01)
        thread.join()
        print("free", flush=True)
        time.sleep(60)
    """
    with job(tmp_path, code) as process:
        reader = _native.Reader(journal_of(tmp_path))
        hang = first_hang(reader, process.pid)
        assert (hang.verdict, explain(hang)[1].kind) == ("stalled", "gil-held")
        assert "gil" in reader.status()["oldest_waits"]

        main, holder = reader.stacks(30)
        assert (main["name"], main["holds_gil"], main["frames"][-1][2]) == ("MainThread", False, "<module>")
        assert holder["holds_gil"] and [root.data["tid"] for root in hang.roots] == [holder["tid"]]
        assert holder["frames"][0] == (str(tmp_path / "job.py"), line_of(tmp_path, "keeps the GIL"), "décodé_名")
        assert [function for _, _, function in holder["frames"][1:]] == ["run", "_bootstrap_inner", "_bootstrap"]

        print(file=process.stdin, flush=True)
        assert process.stdout.readline() == "free\n"
        until(lambda: [node["name"] for node in reader.snapshot()["nodes"]] == ["MainThread"])
        assert reader.status()["oldest_waits"] == {}


def test_an_incident_keeps_the_stacks_from_before_its_victim_raised(tmp_path):
    code = """
        def update(lock):
            lock.acquire()  # again
        with (lock := engine.Lock()):
            try:
                update(lock)
            except hs.DeadlockError:
                print("raised")
    """
    assert run(tmp_path, code)[0] == "raised\n"
    [incident] = (tmp_path / "journals").glob("*.incident-1")
    [hang] = frozen_hangs(_native.read_journal(incident))
    [stack] = hang.graph.stacks
    frames = [(frame.function, frame.line) for frame in stack.frames if frame.file.endswith("job.py")]
    assert frames == [("update", line_of(tmp_path, "again")), ("<module>", line_of(tmp_path, "    update(lock)"))]


def test_stacks_of_threads_that_come_and_go_in_code_that_is_freed_do_no_harm(tmp_path):
    code = """
        engine.wait_all()
        def churn():
            while True:
                thread = threading.Thread(target=exec, args=("f = lambda n: n and f(n - 1); f(300)", {}))
                thread.start()
                thread.join()
                time.sleep(0.001)
        threading.Thread(target=churn, daemon=True).start()
        print("ready", flush=True)
        engine.Queue().get()
    """
    with job(tmp_path, code) as process:
        assert process.stdout.readline() == "ready\n"
        reader = _native.Reader(journal_of(tmp_path))
        for _ in range(15):
            assert all(len(stack["frames"]) <= 200 for stack in reader.stacks(30))
        assert process.poll() is None
        process.kill()
        process.wait()
        assert reader.stacks() is None


def test_a_deadlock_while_the_interpreter_shuts_down_still_raises(tmp_path):
    code = """
        class Resource:
            def __del__(self, error=hs.DeadlockError, write=os.write, finalizing=sys.is_finalizing):
                try:
                    self.lock.acquire()
                except error as raised:
                    write(1, f"{finalizing()} {raised.report['cause']['kind']}".encode())
        resource = Resource()
        resource.lock = engine.Lock()
        resource.lock.acquire()
    """
    assert run(tmp_path, code) == ("True lock-cycle", "")
