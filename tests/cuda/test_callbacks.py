"""Host callbacks and users' ops: on a GPU, and in jobs where a native thread plays the driver's."""

import threading

import pytest

import hangsafe as hs
from tests.jobs import Job, blamed_lines, run

PRETEND_DRIVER = """
import contextlib, ctypes, signal, sys, types
import hangsafe as hs
from hangsafe import _native
from hangsafe._device.cuda import driver, user_ops

libc, handle, launches = ctypes.PyDLL(None), ctypes.c_ulong(), []
node = _native.Stream("pretend")
word = ctypes.c_uint64.from_address(node.marker_address)

def mark(name):
    sequence = node.next()
    if name and user_ops._pending:  # whose label has the caller's line, and not this one
        word.value = user_ops._pending[1].site << 32 | sequence
    return sequence

def library_call(name):
    node.next()
    return _native.driver_wait(name)

lane = types.SimpleNamespace(handle=0, cuda_stream=contextlib.nullcontext())
stream = types.SimpleNamespace(node=node, mark=mark, lane=lane, library_call=library_call)
stream.outside, stream.user_calls = stream, lambda name: contextlib.nullcontext()
backend = types.SimpleNamespace(queue=lambda: stream, redirected=lambda queue: contextlib.nullcontext())
driver.call = lambda name, stream, function, data: launches.append((function, data))

def reach_the_callback():
    libc.pthread_create(ctypes.byref(handle), None, *launches.pop())

def sync():
    def go_on_after_the_callback():
        if not user_ops._pending:
            word.value = node.submitted
    node.wait(node.submitted, go_on_after_the_callback)  # the sync
"""


def test_a_callback_that_cannot_get_the_gil_is_named(tmp_path):
    source = """
sys.setswitchinterval(0.25)
user_ops.callback(backend, "log loss", print, [])
with _native.driver_wait("extension sync"):
    reach_the_callback()
    libc.pthread_join(handle, None)
"""
    with Job(tmp_path, PRETEND_DRIVER + source, watch=["--stall-after=2"]) as job:
        report = job.wait_for_report("stalled")
    assert report["cause"]["kind"] == "callback-needs-gil", job.stderr
    assert 'host callback "log loss", which needs the GIL, and MainThread keeps' in report["summary"]
    assert blamed_lines(report) == {job.line('"extension sync"'), job.line('"log loss"')}


def test_a_callback_against_a_lock_is_proven_and_then_finishes(tmp_path):
    source = """
history = hs.engine.Lock("history")
def log():
    with history:  # in the callback
        print("logged")
try:
    with history:
        user_ops.callback(backend, "log", log, [])
        reach_the_callback()
        sync()
except hs.DeadlockError:
    print("DeadlockError", file=sys.stderr)
"""
    job = run(tmp_path, PRETEND_DRIVER + source, watch=[])
    assert job.returncode == 0 and "DeadlockError" in job.stderr, job.stderr
    assert job.reports[0]["cause"]["kind"] == "callback-cycle"
    assert 'host callback "log" waits for lock "history"' in job.reports[0]["summary"]
    assert {job.line("in the callback"), job.line("# the sync")} <= blamed_lines(job.reports[0])


def test_a_callback_that_does_not_return_is_named(tmp_path):
    source = """
user_ops.callback(backend, "upload", lambda: signal.pause(), [])
reach_the_callback()
sync()
"""
    with Job(tmp_path, PRETEND_DRIVER + source, watch=["--stall-after=1"]) as job:
        report = job.wait_for_report("stalled")
    assert report["cause"]["kind"] == "callback-stalled" and '"upload"' in report["summary"], job.stderr
    assert job.line('"upload"') in blamed_lines(report)


def test_a_callback_runs_before_exit_and_its_failure_is_printed(tmp_path):
    source = 'user_ops.callback(backend, "divide", lambda: 1 / 0, [])\nreach_the_callback()'
    job = run(tmp_path, PRETEND_DRIVER + source)
    assert job.returncode == 0 and "ZeroDivisionError" in job.stderr
    assert f'host callback "divide", launched at {job.script}:{job.line("divide")}, failed' in job.stderr


def test_a_compile_inside_an_op_is_work_and_the_rest_is_a_wait(tmp_path):
    source = """
def state():
    (thread,) = [each for each in _native.snapshot()["nodes"] if each["id"] == _native.thread_id()]
    print(thread["excuse"], thread["wait"] and (thread["wait"]["name"], len(thread["targets"])))
class Program:
    compile = lambda self: state()
sys.modules["cupy.cuda.compiler"] = types.SimpleNamespace(_NVRTCProgram=Program)
with user_ops.op(backend, "mine", [], []):
    Program().compile()
    state()
Program().compile()
"""
    job = run(tmp_path, PRETEND_DRIVER + source)
    assert job.stdout.splitlines() == ["work None", " ('mine', 1)", " None"], job.stderr


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="fn must be callable, not int"):
        hs.cuda.callback(3)
    with pytest.raises(TypeError, match="name must be a str, not int"):
        hs.cuda.op(3)
    with pytest.raises(TypeError, match="reads must be a list of tensors, not one tensor"):
        hs.cuda.callback(print, reads=hs.ones(2))
    with pytest.raises(ValueError, match="expected a GPU"):
        hs.cuda.callback(print, reads=[hs.ones(2)])


@pytest.mark.gpu
@pytest.mark.hardware
def test_callbacks_run_in_stream_order_and_cannot_use_the_gpu(capfd):
    x, seen = hs.ones(4, device="cuda"), []
    for number in range(100):
        hs.cuda.callback(lambda number=number: seen.append((number, threading.get_ident())), reads=[x * 2])
    hs.cuda.callback(lambda: x.sum().item(), name="meddle")
    assert x.sum().item() == 4
    assert [number for number, _ in seen] == list(range(100)) and seen[0][1] != threading.get_ident()
    assert "a host callback cannot use the GPU" in capfd.readouterr().err


@pytest.mark.gpu
def test_a_captured_step_refuses_a_callback():
    step = hs.capture(lambda x: hs.cuda.callback(print, reads=[x * 2]))
    with pytest.raises(RuntimeError, match="hs.cuda.callback at .* cannot be captured"):
        step(hs.ones(4, device="cuda"))
