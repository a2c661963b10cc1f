"""Which edges a proof may rest on, beyond what the journals say. Not finding something proves nothing.

An edge that someone else could cut, such as that to the holder of a bare acquire(), counts only in a process where
nobody is left to cut it: no thread that could ever run again, no timer and no signal handler.
"""

from __future__ import annotations

from hangsafe import _native
from hangsafe._diagnosis.graph import Node

from .agent_edges import can_be_cut, is_agents_wait
from .processes import Process
from .progress import Thread
from .scene import Scene


class Proofs:
    def __init__(self) -> None:
        self._closed: dict[int, tuple[object, float]] = {}  # by pid: how it stood, and the sample that first showed it

    def settle(self, scene: Scene) -> None:
        self._allow_for_signals(scene)
        cuttable: dict[int, list[Node]] = {}
        for node in scene.graph.nodes.values():
            if node.pid in scene.job.processes and can_be_cut(node):
                cuttable.setdefault(node.pid, []).append(node)
        closed = {pid: process for pid in cuttable if _has_no_way_out(process := scene.job.processes[pid])}
        # One process's being closed may rest on another's, so drop those that are not until the rest agree.
        count = 0
        while closed and len(closed) != count:
            count, stuck = len(closed), _solve(scene, cuttable, closed)
            closed = {pid: each for pid, each in closed.items() if self._is_closed(each, stuck)}
        self._closed = {pid: self._since(scene, process) for pid, process in closed.items()}
        # A thread that has just been woken, or started, may not show in one sample.
        confirmed = {pid: closed[pid] for pid, (_, since) in self._closed.items() if since < scene.look.sampled_at}
        scene.wanted.soon |= len(confirmed) < len(closed)
        scene.stuck = _solve(scene, cuttable, confirmed)

    def _allow_for_signals(self, scene: Scene) -> None:
        """A signal handler that raises ends any wait of the main thread, and a timer may be about to send one."""
        for process in scene.job.processes.values():
            main = process.main.node
            if main and main.wait and not main.wait["raisable"] and is_agents_wait(scene, main):
                has_alarm = any(timer.kind == "alarm" for timer in process.timers)
                since = main.wait["since_ns"] / 1e9
                if has_alarm or scene.timer_in(process, since):
                    main.data["provable"] = False

    def _is_closed(self, process: Process, stuck: set[int]) -> bool:
        threads = process.threads.values()
        if not any(each.node and each.node.id in stuck for each in threads):
            return False
        was_closed = self._closed.get(process.pid, (None,))[0] == _stand(process)
        return all((each.node and each.node.id in stuck) or _needs_own_process(each, was_closed) for each in threads)

    def _since(self, scene: Scene, process: Process) -> tuple[object, float]:
        known = self._closed.get(process.pid)
        return known if known and known[0] == _stand(process) else (_stand(process), scene.look.sampled_at)


def _has_no_way_out(process: Process) -> bool:
    recording = process.recording
    if recording is None or recording.overflowed or recording.handles_signals or process.timers:
        return False
    tids = {data["tid"] for data in recording.nodes if data["kind"] == "thread" and data.get("mode") != "gone"}
    return tids <= process.threads.keys() and not process.pausing


def _needs_own_process(thread: Thread, was_closed: bool) -> bool:
    """Whether it sleeps until another thread of its process wakes it."""
    call, wait = thread.sample.call, thread.node and thread.node.wait
    if thread.sample.name == "hangsafe-watch":
        return True
    if not wait:
        return call.kind == "futex" and call.is_private and not call.timed
    # The agent blocks in slices, so the thread may be caught between two.
    is_parked = (call.kind == "futex" and call.is_private) or (was_closed and call.kind == "running")
    return is_parked and not wait["deadline_ns"] and not wait["raisable"] and wait["kind"] != "collective"


def _stand(process: Process) -> object:
    """Equal for as long as none of its threads has gone on."""
    threads = process.threads.values()
    return {each.tid: each.node.wait["serial"] if each.node and each.node.wait else each.moved_at for each in threads}


def _solve(scene: Scene, cuttable: dict[int, list[Node]], closed: dict[int, Process]) -> set[int]:
    for pid, nodes in cuttable.items():
        for node in nodes:
            node.data["provable"] = pid in closed
    return set(_native.solve(scene.graph.data())["deadlocked"])
