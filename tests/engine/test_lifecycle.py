"""Ctrl-C, fork and exit, each in a real process."""

import signal

import pytest

from hangsafe import _native
from tests.native.jobs import job, journal_of, run, until


@pytest.mark.parametrize("wait", ["var.wait()", "engine.wait_all()", "stream.wait(stream.next(), None)"])
def test_ctrl_c_ends_a_wait_and_the_program(tmp_path, wait):
    code = f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        var, stream = engine.Var(), _native.Stream("main")
        engine.push(threading.Event().wait, writes=[var])
        {wait}
    """
    with job(tmp_path, code) as process:
        reader = _native.Reader(journal_of(tmp_path))
        until(lambda: reader.status()["oldest_waits"])
        process.send_signal(signal.SIGINT)
        _, err = process.communicate(timeout=30)
    assert "KeyboardInterrupt" in err and "1 unfinished op" in err


def test_exit_finishes_pending_ops_and_tells_of_unseen_failures(tmp_path):
    code = """
        var = engine.Var()
        engine.push(lambda: time.sleep(0.2), writes=[var])
        engine.push(lambda: engine.push(lambda: print("saved")), writes=[var])
        engine.push(lambda: 1 / 0)
    """
    out, err = run(tmp_path, code, kill_after=0.01)
    assert out == "saved\n"
    assert "nothing waited for it" in err and "ZeroDivisionError" in err
    assert _native.read_journal(journal_of(tmp_path))["exited"]


def test_an_unwatched_journal_is_removed_at_exit(tmp_path):
    run(tmp_path, "engine.push(int)", watcher="")
    assert not list((tmp_path / "journals").iterdir())


@pytest.mark.parametrize(
    "push", ["engine.push(threading.Event().wait, name='stuck')", "engine.push_async(kept.append, name='stuck')"]
)
def test_exit_gives_up_on_a_stuck_op(tmp_path, push):
    _, err = run(tmp_path, f"kept = []\n{push}", stall_after=0.5)
    assert 'the oldest is "stuck"' in err
    [frozen] = (tmp_path / "journals").glob("*.incident-1")
    assert _native.read_journal(frozen)["incident"]["verdict"] == "stalled"


def test_exit_gives_up_on_a_deadlock_that_is_only_reported(tmp_path):
    _, err = run(tmp_path, "engine.push(engine.wait_all)", on_hang="report")
    assert "1 unfinished op" in err


def test_daemon_threads_that_are_busy_at_exit_do_no_harm(tmp_path):
    code = """
        def churn():
            var = engine.Var()
            while True:
                engine.push(lambda: time.sleep(0.0001), writes=[var])
                try:
                    var.wait()
                except RuntimeError:
                    pass

        stream = _native.Stream("main")
        threading.Thread(target=stream.wait, args=(1, lambda: time.sleep(0.001)), daemon=True).start()
        for _ in range(4):
            threading.Thread(target=churn, daemon=True).start()
        while _native.snapshot()["finished_ops"] < 100:
            time.sleep(0.01)
    """
    for _ in range(3):
        run(tmp_path, code)


@pytest.mark.parametrize("imported", ["early", "late"])
def test_an_exit_handler_can_push(tmp_path, imported):
    code = f"""
        import atexit, importlib
        def save():
            late = importlib.reload(engine) if {imported == "late"} else engine
            late.push(lambda: print("saved"))
        atexit.register(save)
    """
    assert run(tmp_path, code)[0] == "saved\n"


def test_a_forked_child_has_its_own_journal_and_refuses_pending_vars(tmp_path):
    code = """
        pending, read, go = engine.Var("pending"), engine.Var("read"), threading.Event()
        engine.push(go.wait, reads=[read], writes=[pending])
        parents = _native.journal_path()
        if (pid := os.fork()) == 0:
            for use in (pending.wait, lambda: engine.push(int, reads=[pending])):
                try:
                    use()
                except RuntimeError as error:
                    print("forked" in str(error))
            engine.push(lambda: print("ran"), writes=[read])
            engine.wait_all()
            print(_native.journal_path() != parents, _native.snapshot()["role"])
            sys.exit(0)
        assert os.waitpid(pid, 0)[1] == 0
        assert _native.read_journal(parents)["alive"]
        go.set()
        pending.wait()
    """
    assert run(tmp_path, code)[0].split() == ["True", "True", "ran", "True", "worker"]


def test_forking_while_the_engine_is_busy(tmp_path):
    code = """
        import multiprocessing
        stop = threading.Event()
        def churn():
            var = engine.Var()
            while not stop.is_set():
                engine.push(int, writes=[var])
                var.wait()

        def child():
            engine.push(lambda: os.write(1, b"x"))

        def fork_inside_an_op():
            if (pid := os.fork()) != 0:
                assert os.waitpid(pid, 0)[1] == 0

        threading.Thread(target=churn, daemon=True).start()
        for _ in range(15):
            process = multiprocessing.get_context("fork").Process(target=child)
            process.start()
            process.join()
            assert process.exitcode == 0
        stop.set()
        engine.push(fork_inside_an_op)
        engine.wait_all()
    """
    assert run(tmp_path, code)[0] == "x" * 15


def test_the_watchdog_does_not_keep_alive_a_child_whose_only_thread_has_ended(tmp_path):
    code = """
        def fork():
            if (pid := os.fork()) == 0:
                _native.count_step()
            else:
                print(os.waitpid(pid, 0)[1])

        (thread := threading.Thread(target=fork)).start()
        thread.join()
    """
    assert run(tmp_path, code)[0] == "0\n"


def test_a_lock_that_a_fork_left_behind_is_a_deadlock(tmp_path):
    code = """
        others, own = _native.Node("lock", "others"), _native.Node("lock", "own")
        held, stop = threading.Event(), threading.Event()
        threading.Thread(target=lambda: (others.hold(), held.set(), stop.wait())).start()
        own.hold()
        held.wait()
        if (pid := os.fork()) == 0:
            assert own.release()
            try:
                with _native.Wait("lock", [others], raisable=True) as wait:
                    wait.block()
            except hs.DeadlockError:
                os._exit(7)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        stop.set()
    """
    assert run(tmp_path, code)[0] == "7\n"


def test_without_a_journal_folder_deadlocks_still_raise(tmp_path):
    code = """
        var = engine.Var()
        engine.push(engine.wait_all, writes=[var])
        try:
            var.wait()
        except hs.DeadlockError:
            print(_native.journal_path())
    """
    out, err = run(tmp_path, code, journal_dir=tmp_path / "job.py" / "journals")
    assert out == "None\n" and "HANGSAFE_JOURNAL_DIR" in err
