"""Wait graphs written out by hand, in the form that a journal gives."""

from hangsafe import _native
from hangsafe._diagnosis.describe import describe
from hangsafe._diagnosis.graph import Graph
from hangsafe._diagnosis.hang import Hang, frozen_hangs
from hangsafe._diagnosis.report import Job

PID = 4121
NOW_NS = 40_000_000_000


def site(line, file="/home/me/train.py"):
    return line and (file, line, "main")


def node(number, kind, name, targets=(), line=None, **more):
    return {"id": number, "kind": kind, "name": name, "targets": list(targets), "site": site(line), **more}


def waiting(number, name, targets, line, kind="var", **more):
    wait = {"serial": number, "kind": kind, "name": "", "site": site(line), "since_ns": 9_000_000_000}
    return node(number, "thread", name, targets, wait=wait, tid=PID if name == "MainThread" else number, **more)


def frozen(nodes, victim=None, message=""):
    incident = {"id": 1, "verdict": "deadlock", "victim": victim, "message": message}
    return {"pid": PID, "now_ns": NOW_NS, "nodes": nodes, "incident": incident}


def deadlock(nodes):
    (hang,) = frozen_hangs(frozen(nodes))
    return describe(hang, Job("train.py", PID))


def stall(nodes, verdict="stalled"):
    graph = Graph(NOW_NS)
    graph.add(PID, nodes)
    roots = graph.find(number for group in _native.solve(nodes)["roots"] for number in group)
    return describe(Hang(verdict, graph, graph.waiting_for(roots), roots, 30.0), Job("train.py", PID))


def lines(report):
    return [each.line for each in report.cause.sites]


LOCK_AND_VAR = [
    waiting(1, "MainThread", [2], 52),
    node(2, "var", "batch", [3], 40),
    node(3, "op", "decode", [4], 47),
    waiting(4, "cpu-0", [5], 18, "lock"),
    node(5, "lock", "stats", [1], 10, target_sites=[site(50)]),
]
