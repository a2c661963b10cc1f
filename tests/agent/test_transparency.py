"""A program must not be able to tell that the agent is there."""

import subprocess
import sys
import textwrap

import pytest

from hangsafe._base.injection import BOOT, job_variables
from tests.jobs import run

PROBE = """
import sys
print(sorted({"threading", "queue", "multiprocessing", "numpy"} & set(sys.modules)), sys.path[1:])
import _thread, asyncio, concurrent.futures, inspect, multiprocessing, os, queue, signal, threading, traceback, weakref

def attempt(call, *args, **kwargs):
    try:
        print(repr(call(*args, **kwargs)))
    except BaseException as error:
        print(repr(error), [frame.name for frame in traceback.extract_tb(error.__traceback__)])

lock = threading.Lock()
print(type(lock) is _thread.LockType, len(os.listdir("/proc/self/task")), type(threading.__spec__).__name__)
attempt(lock.release)
for options in [{}, {"timeout": 0.05}, {"timeout": 0}, {"blocking": 0}, {"timeout": -2}, {"timeout": 1e100},
                {"timeout": "1"}, {"blocking": False, "timeout": 1}, {"timeout": float("nan")}, {"other": 1}]:
    attempt(lock.acquire, **options)
for timeout in (0, 0.05, -1, "1"):
    attempt(queue.SimpleQueue().get, timeout=timeout)
    attempt(multiprocessing.Semaphore(0).acquire, timeout=timeout)
    attempt(multiprocessing.Queue().get, timeout=timeout)
attempt(threading.current_thread().join)
attempt(threading.Thread().join)
attempt(multiprocessing.Process().join)
print(inspect.signature(threading.Thread.join), inspect.signature(concurrent.futures.ThreadPoolExecutor.submit))

def interrupt(*_):
    raise TimeoutError("from a signal handler")

signal.signal(signal.SIGALRM, interrupt)
sleeper = threading.Thread(target=threading.Event().wait, daemon=True)
sleeper.start()
for blocked in (lock.acquire, queue.Queue().get, queue.SimpleQueue().get, multiprocessing.Queue().get):
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    attempt(blocked)

class Batch:
    pass

def waits_with_a_local():
    batch = Batch()
    gone = weakref.ref(batch)
    threading.Event().wait(0.4)
    del batch
    return gone()

attempt(waits_with_a_local)
with concurrent.futures.ThreadPoolExecutor(1) as pool:
    attempt(pool.submit(int, "x").result)
    attempt(pool.submit(dict, fn=1, real=2, executor=3).result)

traced = set()
sys.settrace(lambda frame, *_: traced.add(frame.f_code.co_name))
lock.acquire(timeout=0.05)
sys.settrace(None)
print(traced, asyncio.run(asyncio.sleep(0.3, "slept")))

def fail():
    raise KeyError("worker")

for worker in (threading.Thread(target=fail), multiprocessing.get_context("fork").Process(target=fail)):
    worker.start()
    worker.join()
"""


def python(source, env):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", textwrap.dedent(source)]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=100)


@pytest.mark.xfail(sys.version_info < (3, 11), reason="tracebacks show the agent's wrappers", strict=True)
def test_a_program_behaves_the_same(environment):
    plain, watched = python(PROBE, environment), python(PROBE, job_variables(environment))
    assert plain.returncode == watched.returncode == 0, watched.stderr
    assert watched.stdout == plain.stdout
    assert watched.stderr == plain.stderr


def test_locks_still_exclude_and_no_item_is_lost(environment):
    source = """
        import queue, sys, threading, time
        lock, items, total = threading.Lock(), queue.SimpleQueue(), [0]
        def add():
            while (item := items.get()) is not None:
                with lock:
                    before = total[0]
                    time.sleep(item % 3 * 0.011)  # around the moment at which a wait starts to be recorded
                    total[0] = before + item
        threads = [threading.Thread(target=add) for _ in range(4)]
        for thread in threads:
            thread.start()
        for item in [*range(60), *[None] * 4]:
            items.put(item)
        for thread in threads:
            thread.join()
        print(total[0], "hangsafe._record.agent" in sys.modules)
    """
    assert python(source, job_variables(environment)).stdout == "1770 True\n"


def test_waits_leave_no_frame_for_the_garbage_collector(environment):
    """A frame in a cycle would keep its variables, such as a batch on the GPU, long after its function returned."""
    source = """
        import asyncio, concurrent.futures, gc, multiprocessing, sys, threading, time
        context = multiprocessing.get_context("fork")
        gc.collect()
        gc.set_debug(gc.DEBUG_SAVEALL)
        done, lock = threading.Event(), threading.Lock()
        threading.Timer(0.4, done.set).start()
        done.wait()
        lock.acquire()
        lock.acquire(timeout=0.3)
        with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
            pool.submit(time.sleep, 0.3).result()
        with context.Pool(1) as pool:
            pool.apply(time.sleep, (0.3,))
        asyncio.run(asyncio.to_thread(time.sleep, 0.3))
        gc.collect()
        frames = [each.f_code for each in gc.garbage if type(each).__name__ == "frame"]
        print([code.co_name for code in frames if "/hangsafe/" in code.co_filename])
    """
    assert python(source, job_variables(environment)).stdout == "[]\n"


def test_an_existing_sitecustomize_still_runs(environment, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("own = True\n")
    variables = job_variables({**environment, "PYTHONPATH": str(tmp_path)})
    source = (
        f"import sitecustomize, sys; print(sitecustomize.own, 'hangsafe._record' in sys.modules, {BOOT!r} in sys.path)"
    )
    assert python(source, variables).stdout == "True True False\n"


def test_the_variable_alone_loads_it_where_hangsafe_is_installed(environment):
    source = f"import site, sys; site.addsitedir({BOOT!r}); print('hangsafe._record.agent.start' in sys.modules)"
    assert python(source, {**environment, "HANGSAFE_WATCH": "1"}).stdout == "True\n"
    assert python(source, environment).stdout == "False\n"


def test_a_subinterpreter_is_left_alone(environment):
    pytest.importorskip("_testcapi")
    source = "import _testcapi; _testcapi.run_in_subinterp('import threading; print(threading.Event().wait(0.05))')"
    assert python(source, job_variables(environment)).stdout == "False\n"


def test_it_can_be_turned_off(environment):
    variables = job_variables({**environment, "HANGSAFE_WATCH": "0"})
    assert python("import _thread, sys; print('hangsafe._native' in sys.modules)", variables).stdout == "False\n"


def test_a_failure_to_load_is_said_once_and_the_job_runs(tmp_path):
    source = """
        import os, subprocess, sys
        for _ in range(2):
            subprocess.run([sys.executable, "-c", "print('ran')"], env={**os.environ, "HANGSAFE_WORKERS": "many"})
    """
    job = run(tmp_path, source, watch=[])
    assert job.stdout == "ran\nran\n"
    assert job.stderr.count("the agent cannot load") == 1
    assert "HANGSAFE_WORKERS" in job.stderr
