"""The GPU's causes, from real streams whose markers the test writes as a GPU would."""

import ctypes
import sys

import pytest

from hangsafe import _native
from hangsafe._diagnosis.describe import describe
from hangsafe._diagnosis.graph import Graph
from hangsafe._diagnosis.hang import Hang
from hangsafe._diagnosis.report import Job


def started(stream, name, word=0):
    """Marks an op as the last to start, with its completion mark still to come. Returns its line."""
    label = _native.label(name)
    (ctypes.c_uint64 * 4).from_address(stream.marker_address)[word] = label << 32 | stream.next()
    stream.next()
    return _native.describe_label(label)[2]


def diagnosis():
    """The report on this thread's wait, were nothing to move for a minute."""
    judge, snapshot = _native.Judge(30), _native.snapshot()
    for second in range(60):
        findings = judge.observe(snapshot["nodes"], second)
    graph = Graph(snapshot["now_ns"])
    graph.add(snapshot["pid"], snapshot["nodes"])
    (finding,) = [each for each in findings if _native.thread_id() in each["waiters"]]
    return describe(Hang.found(finding, graph), Job("train.py", snapshot["pid"]))


def diagnosis_of_a_sync(stream):
    with _native.Wait("stream", [stream]):
        return diagnosis()


def lines(report):
    return [site.line for site in report.cause.sites]


def test_the_stuck_op_is_named_with_its_launching_line():
    stream = _native.Stream("main")
    line = started(stream, "search {0}")
    report = diagnosis_of_a_sync(stream)
    assert (report.verdict, report.cause.kind, lines(report)) == ("stalled", "stream-stalled", [line])
    assert f'in op "search {{0}}", launched at test_gpu.py:{line}; a very long kernel' in report.summary


def test_an_op_inside_a_graph_is_named_with_its_replay():
    stream = _native.Stream("main")
    started(stream, "replay of step")
    started(stream, "search", word=1)
    summary = diagnosis_of_a_sync(stream).summary
    assert 'in op "search"' in summary and "inside the replay of step at test_gpu.py" in summary


def test_a_library_call_is_named_from_the_last_marker():
    stream = _native.Stream("main")
    started(stream, "relu")
    stream.next()
    report = diagnosis_of_a_sync(stream)
    assert '"relu"' in report.summary and "cuDNN and cuBLAS write no marker" in report.cause.hint


def test_a_library_call_after_a_sync_has_the_waiters_line():
    stream = _native.Stream("main")
    stream.next()
    with _native.Wait("stream", [stream]):
        report, line = diagnosis(), sys._getframe().f_lineno - 1
    assert "in a library call or a copy" in report.summary and lines(report) == [line]


def test_a_stream_behind_another_blames_the_other():
    first, second = _native.Stream("first"), _native.Stream("second")
    started(first, "decode")
    second.depend(second.submitted + 1, first)
    started(second, "wait for another stream")
    report = diagnosis_of_a_sync(second)
    assert 'stream "first" has stopped in op "decode"' in report.summary
    assert [party.name for link in report.chain for party in link.parties[-1:]] == ["second", "first", "first"]


@pytest.mark.parametrize(
    "call, reason",
    [
        ("cudaFree", "Freeing GPU memory waits"),
        ("module load", "A kernel's first launch loads"),
        ("kernel launch", "once the launch queue is full"),
        ("graph launch", "once the launch queue is full"),
        ("download", "a copy to pageable memory"),
    ],
)
def test_a_call_behind_a_waiting_kernel_says_why_it_blocks(call, reason):
    stream = _native.Stream("main")
    launched = started(stream, "consume")
    with _native.driver_wait(call):
        report, called = diagnosis(), sys._getframe().f_lineno - 1
    assert (report.cause.kind, lines(report)) == ("driver-blocked", [launched, called])
    assert reason in report.summary and f'"{call}"' in report.summary and '"consume"' in report.summary
