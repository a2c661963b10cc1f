"""What a thread that a wait has reached is itself waiting for, by its pauses and by what /proc shows."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hangsafe._base import marks
from hangsafe._diagnosis.facts import End
from hangsafe._diagnosis.graph import Node
from hangsafe._diagnosis.vocabulary import listed
from hangsafe._native import thresholds as limits

from .agent_edges import is_agents_wait
from .gpus import polled_streams, streams_working_for
from .progress import Thread
from .scene import Scene

if TYPE_CHECKING:
    from hangsafe._native import WaitData

_NEVER_FOR_CLIENTS = ("connection", "lock", "semaphore", "barrier", "queue-room", "queue-tasks")
_TIMED = "It waits with a timeout, which has not expired."
_UNTOLD = "It pauses time and again. Whether that gets anywhere is not known."


class ThreadEdges:
    """For one thread in one look."""

    def __init__(self, scene: Scene, node: Node, thread: Thread) -> None:
        self._scene, self._node, self._thread, self._process = scene, node, thread, thread.process
        self._is_lead = thread in scene.job.leads or "is_work" in node.facts
        self._stack = thread.sample.stack

    def add(self) -> None:
        scene, node, thread = self._scene, self._node, self._thread
        if thread.call.kind == "stopped":
            self._stopped()
        elif not node.data.get("expected_for") and (streams := polled_streams(scene, thread)):
            self._wait_for_streams(streams, "the GPU, which it polls")
            scene.count(node, thread.worked_at)
        elif thread.serves and not (node.wait and node.wait["kind"] in ("lock", "import")):
            self._wait("work", "work", idle=True)
            scene.open_to(node, scene.below(node.pid))
            scene.leave_to_clients(node)
            return
        elif node.wait:
            self._in_recorded_wait(node.wait)
        elif tasks := list(scene.graph.find([thread.main_task])):
            self._wait("task", f'task "{tasks[0].name}"')
            node.point_to(tasks)
            node.seen_at = self._stack.site if self._stack else None
            scene.wanted.stacks.append(node.pid)
            scene.count(node, thread.moved_at)
            self._allow_for_clients()
        elif node.excuse != "work" and not node.data.get("expected_for"):
            self._outside_any_record()
        recording = self._process.recording
        if recording and recording.addresses and node.wait and self._may_be_connecting(node.wait):
            node.facts["unheard"] = recording.addresses[0]
        if node.wait and (not node.wait["serial"] or is_agents_wait(scene, node)):
            self._allow_for_own_timers()

    def _may_be_connecting(self, wait: WaitData) -> bool:
        if wait["kind"] == "collective":
            return True  # the address is on record only during the rendezvous
        site = self._stack.frames[0] if self._stack and self._stack.frames else None
        return wait["kind"] in ("poll", "pause") or bool(site and ("/zmq/" in site.file or "/grpc/" in site.file))

    def _in_recorded_wait(self, wait: WaitData) -> None:
        scene, node, thread = self._scene, self._node, self._thread
        scene.count(node, thread.moved_at if thread.pause else min(thread.resumed_at, wait["since_ns"] / 1e9))
        if thread.repeats and thread.pause:  # however it takes turns between pauses, they are one wait
            wait["since_ns"] = int(thread.quiet_since * 1e9)
        if not node.data["targets"]:
            scene.open_to(node, scene.below(node.pid))
        if wait["kind"] == "task":
            self._allow_for_clients()
        if thread.pause and thread.pause.until and not thread.is_still:
            node.facts["timeout"] = self._why_not_still() if thread.repeats else _TIMED
            if thread.repeats or thread.ends_soon(scene.now):
                scene.excuse(node, node.facts["timeout"])
        elif not thread.pause and thread.ends_soon(scene.now) and wait["kind"] != "collective":
            node.data["expected_for"] = 1.0

    def _allow_for_clients(self) -> None:
        self._scene.wanted.ends.setdefault(self._thread.id, "")
        kinds = {end.kind for end in self._thread.sample.ends or ()}
        if kinds & {"stdin", "terminal"} or ("listener" in kinds and self._may_await_clients()):
            self._node.data["idle"] = True

    def _may_await_clients(self) -> bool:
        """Of an event loop that also listens. Its main task may be a client, or in a wait that no client would end."""
        graph = self._scene.graph
        queue = graph.blockers(self._node)
        for node in queue:
            queue += [each for each in graph.blockers(node) if node.kind == "task" and each not in queue]
        last = [node for node in queue if node.kind != "task" or not graph.blockers(node)]
        return any(node.kind not in _NEVER_FOR_CLIENTS for node in last) or not last

    def _allow_for_own_timers(self) -> None:
        scene = self._scene
        for timer in self._process.timers:
            if (
                timer.thread == self._node.id
                and timer.is_own
                and (timer.repeats or timer.due + limits.WAKING_S > scene.now)
            ):
                why = "It waits until an alarm goes off." if timer.kind == "alarm" else "It waits until a timer is due."
                self._node.facts["timeout"] = why
                if timer.repeats or scene.job.is_near(timer.since, timer.due, scene.now):
                    scene.excuse(self._node, why)

    def _outside_any_record(self) -> None:
        scene, node, thread, process = self._scene, self._node, self._thread, self._process
        self._describe()
        if thread.spins and thread.turn:
            node.seen_at = thread.turn.site
        if spinner := self._in_cuda_call():
            self._wait_for_gpu(spinner)
            return
        # Of another program it is not known which thread does the work.
        acting = [thread] if process.sample.is_python or thread.tid != process.pid else process.threads.values()
        scene.count(node, max(each.moved_at for each in acting))
        scene.count(node, max((each.worked_at for each in process.subtree()[1:]), default=0.0))
        # One that was first sampled when someone had long been waiting for it need not be watched as long again.
        is_settled = not self._is_lead and thread.has_rested and not thread.moved_at
        if not is_settled and scene.now - thread.quiet_since < scene.job.quiet_after:
            return
        looks_for = thread.turn.looks_for if thread.turn and thread.is_still else marks.FOR_NOTHING * bool(thread.pause)
        scene.wanted.ends[thread.id] = looks_for
        if not (thread.pause and node.site):
            scene.wanted.stacks.append(process.pid)
        if holders := self._gil_holders():
            self._wait_for([End("gil", "the GIL", parties=tuple(each.id for each in holders))])
        elif thread.pause and thread.pause.in_wait:
            pass  # it is between two tries of a recorded wait
        elif thread.call.kind == "sleep" or thread.spins or (thread.pause and thread.pause.until):
            self._sleeps()
        elif thread.call.kind == "unknown":
            self._wait("unseen", "something that cannot be seen")
            scene.excuse(node, "What it is blocked in cannot be seen without the right to ptrace it.", "work")
        elif thread.call.kind != "running":
            self._blocked()

    def _describe(self) -> None:
        node = self._node
        if self._process.sample.is_python and self._stack:
            node.data["name"] = self._stack.name if node.name == f"thread {self._thread.tid}" else node.name
            node.seen_at = self._stack.site if self._thread.has_rested or self._thread.repeats else None

    def _gil_holders(self) -> list[Thread]:
        thread = self._thread
        asks = thread.call.kind == "futex" and thread.call.deadline and thread.tries > 1
        is_brief = asks and thread.call.deadline < self._scene.look.now_ns / 1e9 + limits.GIL_TRY_S
        others = (each for each in self._process.threads.values() if each is not thread)
        # Taking a report's stacks wakes the holder, which goes back into the same call.
        quiet_by = self._scene.now - self._scene.job.quiet_after
        blocked = (each for each in others if each.has_rested or (each.tries <= 1 and each.quiet_since <= quiet_by))
        return [each for each in blocked if is_brief and each.sample.stack and each.sample.stack.holds_gil]

    def _sleeps(self) -> None:
        scene, node, thread = self._scene, self._node, self._thread
        ends = [end for end in thread.sample.ends or () if end.kind != "listener"]
        serves = len(ends) < len(thread.sample.ends or ())
        if (thread.deadline or 0) - scene.now > limits.ENDLESS_SLEEP_S:
            self._wait_for([End("poll", "nothing, in an endless sleep", "poll-loop")], idle=serves)
            scene.leave_to_clients(node)
        elif ends and (thread.is_still or (thread.repeats and not thread.pause)):
            self._wait_for(ends)
            scene.open_to(node, scene.below(node.pid))
        elif thread.is_still and thread.turn:
            self._polls(idle=serves and thread.turn.looks_for == marks.FOR_NOTHING)
            scene.leave_to_clients(node)
        elif thread.repeats:
            self._wait("pause", "the next turn of its loop")
            node.facts["doing"] = "is pausing between the turns of a loop"
            scene.excuse(node, self._why_not_still())
        else:
            self._wait("sleep", "a sleep to end")
            node.data["excuse"] = "sleep"
            del node.facts["doing"]

    def _polls(self, idle: bool) -> None:
        scene, node, turn = self._scene, self._node, self._thread.turn
        assert turn
        self._wait_for([End("poll", "a condition that it polls", "poll-loop")], idle)
        node.facts["loop"] = turn.site
        polled = scene.graph.find(turn.polled)
        if turn.site and not turn.site.is_users and not polled and not idle:
            # A library that polls is likely to be waiting for the user's code, which it runs somewhere else.
            others = (
                each.node for each in scene.job.threads(self._process.subtree()) if each.node and each.node is not node
            )
            polled = [each for each in others if each.wait and each.site and each.site.is_users]
            node.facts.update({"awaited": "a task"} if polled else {})
        elif polled:
            del node.facts["awaited"]
        node.point_to(polled)

    def _why_not_still(self) -> str:
        turn = self._thread.turn
        if turn and turn.state == marks.MOVED:
            return f"Its loop is getting somewhere: {turn.news}."
        return f"{_UNTOLD[:-1]}, since {turn.news}." if turn and turn.news else _UNTOLD

    def _blocked(self) -> None:
        scene, node, thread, stack = self._scene, self._node, self._thread, self._stack
        call, ends = thread.call, list(thread.sample.ends or ())
        is_event_loop = bool(stack and stack.is_in("asyncio/base_events.py", "_run_once"))
        if len(ends) > 1 or is_event_loop:  # it also watches a channel to itself
            ends = [
                end for end in ends if end.kind != "wake-up" and (end.kind != "pipe" or end.parties or not end.peer)
            ]
        idle, is_unexplained = False, call.kind == "futex" and all(end.kind == "futex" for end in ends)
        if thread.sample.ends is None:
            node.data["expected_for"] = 1.0  # until the next sample has them
        elif call.kind == "open":
            ends = [End("pipe", f'the other end of FIFO "{call.name}" to be opened', "fifo-unopened")]
        elif call.kind == "pause":
            ends, idle = [End("signal", "a signal", "signal-awaited")], True
        elif call.kind == "disk":
            ends = [
                End("disk", f"a disk or network file system{f' (in {call.name})' * bool(call.name)}", "disk-stalled")
            ]
        elif is_unexplained and (streams := streams_working_for(scene, thread)):
            self._wait_for_streams(streams, "the GPU")
            scene.count(node, max(each.computed_at for each in self._process.subtree()))
            return
        elif is_unexplained:
            ends = [self._unrecorded_wait(ends[0].library if ends else "")]
        elif not ends:  # with none of the user's code under it, as in a notebook's kernel, a loop is waiting for work
            ends, idle = (
                [End("event", "an event", "thread-blocked")],
                not (stack and stack.site and stack.site.is_users),
            )
        if not ends:
            return
        if excused := [end for end in ends if end.kind in ("terminal", "stdin", "listener")]:
            end = excused[0]
            # Whoever feeds the job may take as long as they like, and a server may well have no clients.
            self._wait(
                end.kind, end.label, idle=end.kind == "stdin" or (end.kind == "listener" and call.kind == "poll")
            )
            node.data["excuse"] = "work" if end.kind == "listener" else "terminal"
            node.facts["doing"] = f"is serving, and waits for {end.label}"
            if end.kind != "listener":
                del node.facts["doing"]
            return
        self._wait_for(ends, idle)
        if call.timed and not thread.is_still:
            node.facts["timeout"] = self._why_not_still() if thread.repeats else _TIMED
            if thread.repeats or thread.ends_soon(scene.now):
                scene.excuse(node, node.facts["timeout"])

    def _unrecorded_wait(self, library: str) -> End:
        stack = self._stack
        if stack and stack.is_in("/threading.py", "join", "_shutdown"):
            others = [each for each in self._process.threads.values() if each is not self._thread and each.is_python]
            at_exit = " at exit" * stack.is_in("/threading.py", "_shutdown")
            return End("join", f"a thread to end{at_exit}", "thread-blocked", tuple(each.id for each in others))
        package = stack.frames[0].file.partition("-packages/")[2].partition("/")[0] if stack and stack.frames else ""
        if inside := package if package and (not library or library.startswith(package)) else library:
            return End("futex", f"a lock or a thread inside {inside} (native code)", "thread-blocked", library=inside)
        return End("futex", "a lock, queue or event that is not recorded", "thread-blocked")

    def _wait_for(self, ends: list[End], idle: bool = False) -> None:
        scene, node, thread = self._scene, self._node, self._thread
        self._wait(ends[0].kind, listed([end.label for end in ends], 2).replace(" and ", " or "), idle)
        scene.allow_for_timers(node, thread.quiet_since)
        if all(end.kind == "wake-up" for end in ends) and not self._process.has_lost_child:
            scene.leave_to_clients(node)
        if self._process.recording and self._process.recording.threads_left and ends[0].kind in ("futex", "mutex"):
            node.facts.update(threads_left=self._process.recording.threads_left, library=ends[0].library)
        for end in ends:
            if parties := self._parties(end):
                other = scene.new_node(node.pid, end.kind, end.label, thread.tid, end.label)
                other.facts.update(label=end.label, outside=end.cause)
                other.data.update({"mode": "any", "targets": [each.id for each in parties]})
                node.data["targets"].append(other.id)
                # The other end is a process, and any of its threads or children may be the one that gets there.
                if others := scene.below(*{pid for pid, _ in end.parties if pid != node.pid}):
                    own = [self._process] if end.peer == node.pid else []
                    scene.open_to(other, [each for each in others if each is not self._process] + own)
                continue
            node.facts.setdefault("outside", end.cause)
            node.facts.setdefault("remark", end.remark)
            # A poller holds it now and then, as any thread does.
            keeps_gil = self._stack and self._stack.holds_gil and not thread.call.timed
            node.facts["keeps_gil"] = bool(keeps_gil and len(self._process.threads) > 1)
            if not end.is_remote:
                scene.open_to(node, scene.below(end.peer) if end.kind == "socket" and end.peer else scene.job.members)

    def _wait_for_streams(self, streams: list[Node], awaited: str) -> None:
        node, recorded = self._node, self._node.site
        self._wait("gpu-sync", awaited)
        node.point_to(streams)
        node.data["mode"] = "all"
        node.seen_at = recorded or (self._stack.site if self._stack else None)
        if not recorded:
            self._scene.wanted.stacks.append(node.pid)

    def _parties(self, end: End) -> list[Node]:
        """Which thread of a process uses its end of a pipe is not known, so take one that the waits point at."""
        scene, node = self._scene, self._node
        parties = [scene.thread_node(*each) for each in end.parties]
        if end.kind != "pipe":
            return parties
        if not parties and end.cause == "pipe-full" and end.peer:
            return scene.held_up_by(node)
        waiter = scene.reached.get(node)
        return [waiter if waiter and waiter.kind == "thread" and waiter.pid == each.pid else each for each in parties]

    def _in_cuda_call(self) -> Thread | None:
        """The thread that is stuck in one on this one's behalf: itself, or the one that runs its backward pass."""
        thread, stack = self._thread, self._stack
        in_backward = (
            thread.call.kind == "futex" and stack and stack.frames and "/torch/autograd/" in stack.frames[0].file
        )
        candidates = self._process.threads.values() if in_backward else [thread]
        return next((each for each in candidates if each.call.kind == "gpu"), None)

    def _wait_for_gpu(self, spinner: Thread) -> None:
        scene, node, name = self._scene, self._node, spinner.call.name
        gpu = scene.new_node(node.pid, "gpu", name, node.pid)
        gpu.facts.update(label="the GPU", doing=f"has not let {name} return")
        # The kernel may be a collective's, waiting for a rank that is still at work.
        others = [lead for lead in scene.job.leads if lead.process is not self._process]
        scene.count(gpu, max((max(lead.moved_at, lead.process.finished_at) for lead in others), default=0.0))
        self._wait("gpu-sync", f"the GPU in {name}", since=spinner.quiet_since)
        node.data.update({"targets": [gpu.id], "idle": False})
        node.seen_at = self._stack.site if self._stack else None
        scene.wanted.stacks.append(node.pid)

    def _stopped(self) -> None:
        scene, node, thread = self._scene, self._node, self._thread
        if node.id in scene.stuck:
            return  # the proof holds whether or not it runs
        self._describe()
        scene.wanted.stacks.append(node.pid)
        self._wait("stopped", "its process to be continued")
        node.facts.update(outside="process-stopped", doing=f"is stopped by {thread.call.name} (pid {node.pid})")
        by_a_person = thread.call.name != "SIGSTOP" or (
            node.pid in scene.look.roots and self._process.sample.has_terminal
        )
        node.data["excuse"] = "terminal" if by_a_person else ""

    def _wait(self, kind: str, awaited: str, idle: bool = False, since: float = 0.0) -> None:
        since = since or self._thread.quiet_since
        wait = self._scene.new_wait(kind, awaited, since, self._scene.now - max(since, self._thread.moved_at))
        wait["site"] = self._node.data.get("site") if self._thread.pause else None
        idle = idle or not self._is_lead
        self._node.data.update({"wait": wait, "idle": idle, "targets": [], "mode": "any", "provable": False})
        self._node.facts["awaited"] = awaited
        self._node.facts.setdefault("doing", f"waits for {awaited}")
