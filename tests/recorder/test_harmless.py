"""The recorders leave a job as it is. The stand-in driver ends a process that misuses it."""

import ctypes.util

import pytest

from tests.jobs import run
from tests.recorder.conftest import compile_once

LOADED = """
def loads(name):
    try:
        return hasattr(ctypes.CDLL(name), "cuGetProcAddress") and hasattr(ctypes.CDLL(name), "ncclProfiler_v5")
    except OSError:
        return False
print(loads("libcuda.so.1"), loads("libnccl-profiler.so"))
"""


def output(watched, source, **options):
    with watched(source, **options) as job:
        assert job.wait() == 0, job.stderr
        assert job.hangs == []
    return job.stdout.strip(), job.stderr


@pytest.mark.skipif(ctypes.util.find_library("cuda") is not None, reason="needs a machine without a driver")
def test_without_a_driver_loading_it_fails_as_it_does_unwatched(tmp_path):
    source = "import ctypes, os; print(os.environ.get('LD_LIBRARY_PATH')); ctypes.CDLL('libcuda.so.1')"
    plain, watched = run(tmp_path, source), run(tmp_path, source, watch=[])
    assert "cannot open shared object file" in plain.stderr
    assert (watched.returncode, watched.stdout, watched.stderr) == (plain.returncode, plain.stdout, plain.stderr)


@pytest.mark.parametrize(
    ("env", "expected", "says"),
    [
        ({}, "True True", ""),
        ({"HANGSAFE_RECORD_NCCL": "0"}, "True False", ""),
        ({"HANGSAFE_RECORD_CUDA": "0"}, "False False", ""),
        ({"NCCL_PROFILER_PLUGIN": "mine"}, "True False", "NCCL_PROFILER_PLUGIN=mine is yours"),
    ],
)
def test_which_recorders_a_job_gets(watched, env, expected, says):
    stdout, stderr = output(watched, LOADED, env=env)
    assert stdout == expected and says in stderr


def test_a_users_profiler_of_the_default_name_is_the_one_that_loads(watched, standin, tmp_path):
    (tmp_path / "mine.cpp").write_text("int ncclProfiler_v4 = 4;")
    compile_once(tmp_path / "libnccl-profiler.so", "-shared", "-fPIC", tmp_path / "mine.cpp")
    source = "print(ctypes.c_int.in_dll(ctypes.CDLL('libnccl-profiler.so'), 'ncclProfiler_v4').value)"
    stdout, stderr = output(watched, source, env={"LD_LIBRARY_PATH": f"{standin['LD_LIBRARY_PATH']}:{tmp_path}"})
    assert stdout == "4" and "libnccl-profiler.so is yours" in stderr


def test_unknown_calls_versions_and_errors_pass_through(watched):
    source = """
        address = ctypes.c_void_p()
        missing = library.cuGetProcAddress_v2(b"cuNothing", ctypes.byref(address), 13000, ctypes.c_uint64(0), None)
        print(function("cuLaunchKernel", 99000)(1), library.cuInit(0), missing, call("cuLaunchKernel", *[None] * 11))
    """
    assert output(watched, source)[0] == "100 0 500 400"


@pytest.mark.parametrize(
    ("env", "marks"), [({}, True), ({"REFUSE_REGISTER": "1"}, False), ({"CUDA_INJECTION64_PATH": "tool.so"}, False)]
)
def test_resets_destroyed_streams_and_forks(watched, env, marks):
    source = """
        add = Kernel("add")
        for _ in range(3):
            on = stream()
            for _ in range(4): add(on, seconds=0.03)
            call("cuStreamDestroy", on)
            call("cuDevicePrimaryCtxReset", 0)
        if not (child := os.fork()):
            os._exit(call("cuEventCreate", ctypes.byref(ctypes.c_void_p()), 0) + call("cuGraphDestroy", None))
        print(os.waitpid(child, 0)[1], library.markers_written() > 0)
    """
    assert output(watched, source, env=env)[0] == f"0 {marks}"
