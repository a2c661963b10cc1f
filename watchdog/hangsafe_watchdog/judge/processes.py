"""A job's processes from one look to the next: what each is to the job, and when it last got something done."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from hangsafe._base import marks
from hangsafe._diagnosis.facts import (
    BusyStream,
    Look,
    ProcessSample,
    Recording,
    Span,
    Timer,
)
from hangsafe._diagnosis.graph import Graph
from hangsafe._native import thresholds as limits

from .progress import Thread


class Process:
    def __init__(self, job: Job, sample: ProcessSample) -> None:
        self.job, self.sample, self.pid = job, sample, sample.pid
        self.threads: dict[int, Thread] = {}
        self.children: list[Process] = []
        self.pausing: list[Thread] = []
        self.recording: Recording | None = None
        self.finished_at = 0.0  # when its GPU, a thread, a timer or a child last got something done
        self.finished_work_at = 0.0
        self.timers: list[Timer] = []  # those that may end a wait
        self.is_launcher = False
        self.is_helper = False  # a framework runs it for itself
        self.has_service = False  # it is a server, or a framework's threads run in it
        self.has_lost_child = False  # and has not noticed

    @property
    def spans(self) -> tuple[Span, ...]:
        return self.recording.spans if self.recording else ()

    @property
    def has_clients(self) -> bool:
        return bool(self.recording and self.recording.takes_work) or any(
            each.role == marks.SERVER for each in self.spans
        )

    @property
    def main(self) -> Thread:
        return self.threads.get(self.pid) or next(iter(self.threads.values()))

    @property
    def uses_gpu(self) -> bool:
        return self.recording is not None and self.recording.gpu_ops is not None

    @property
    def streams(self) -> tuple[BusyStream, ...]:
        return self.recording.streams if self.recording else ()

    @property
    def computed_at(self) -> float:
        return max(thread.worked_at for thread in self.threads.values())

    @property
    def worked_at(self) -> float:
        return max(self.finished_at, self.computed_at)

    def subtree(self) -> list[Process]:
        found = [self]
        for process in found:
            found += [child for child in process.children if child is not self]
        return found

    def read_recording(self, recording: Recording, graph: Graph, before: float) -> None:
        now, turns = self.job.now, {turn.thread: turn for turn in recording.turns}
        if self.recording and self.recording.finished_work != recording.finished_work:
            self.finished_at = self.finished_work_at = now
        has_finished_ops = self.recording and self.recording.gpu_ops != recording.gpu_ops
        if has_finished_ops or any(before < timer.due <= now for timer in self.timers):
            self.finished_at = now
        self.recording, spans = recording, defaultdict(list)
        for span in recording.spans:
            spans[span.thread].append(span)
        self.has_service = any(span.role in (marks.SERVER, marks.SERVICE) for span in recording.spans)
        pulses = {each.thread: each.due for each in recording.timers if each.kind == "pulse"}
        for node in graph.find(data["id"] for data in recording.nodes if data["kind"] == "thread"):
            if not node.gone and (found := self.threads.get(node.data["tid"])):
                found.read_spans(spans.get(node.id, []), pulses.get(node.id), now)
                found.read_journal(node, turns.get(node.id), now)
        self.pausing = [each for each in self.threads.values() if each.pause and each.node]
        idle = {
            each.node.id
            for each in self.threads.values()
            if each.node and each.is_service and each.serves != marks.SERVER
        }
        timers = (each for each in recording.timers if each.thread not in idle)
        self.timers = [each for each in timers if each.kind not in (self.job.time_limit, "pulse")]

    def add_threads(self, sample: ProcessSample, is_whole: bool, now: float) -> None:
        present = {each.tid: self.threads.get(each.tid) or Thread(self, each, now) for each in sample.threads}
        gone = [thread for tid, thread in self.threads.items() if tid not in present and is_whole]
        has_reaped = sample.reaped_cpu - self.sample.reaped_cpu > limits.REAPED_CPU_S
        if (
            has_reaped
            or sample.gpu_changes != self.sample.gpu_changes
            or any(each.is_python and not each.is_service for each in gone)
        ):
            self.finished_at = now
        self.sample, self.threads = sample, present if is_whole else self.threads | present


class Job:
    """What has to be remembered from one look to the next."""

    def __init__(self, stall_after: float, time_limit: str) -> None:
        self.time_limit = time_limit
        self.stall_after, self.quiet_after = stall_after, stall_after * limits.QUIET_STALLS
        self.processes: dict[int, Process] = {}
        self.leads: list[Thread] = []  # the main threads whose standing still means that the job does
        self.is_overdue = False  # a report may be due, and with it a stack dump
        self.pools: dict[str, str] = {}  # those whose workers are all in the job, with why a task cannot start
        self.unseen_pool = ""
        self.now = 0.0
        self._steps = 0

    @property
    def members(self) -> list[Process]:
        return [each for each in self.processes.values() if each.sample.role != "stranger" and not each.is_launcher]

    def is_near(self, began: float, due: float, now: float) -> bool:
        return now < due + limits.WAKING_S and due - began <= limits.PATIENCE_STALLS * self.stall_after

    def thread(self, pid: int, tid: int) -> Thread | None:
        return self.processes[pid].threads.get(tid) if pid in self.processes else None

    def threads(self, processes: Iterable[Process]) -> Iterator[Thread]:
        return (thread for process in processes for thread in process.threads.values())

    def read(self, look: Look, graph: Graph) -> None:
        before, self.now = self.now, look.now_ns / 1e9
        self._find_processes(look)
        for thread in self.threads(self.processes.values()):
            thread.node, thread.pause = None, thread.pause if look.is_whole else None
        recordings = [each for each in look.recordings if each.pid in self.processes]
        if look.is_whole:
            self._read_kinship(look, recordings)
        for recording in recordings:
            self.processes[recording.pid].read_recording(recording, graph, before)
        for sample in look.processes:
            for each in sample.threads:
                self.processes[sample.pid].threads[each.tid].read_sample(each, look.sampled_at)
        roots = [self.processes[pid] for pid in look.roots if pid in self.processes]
        if look.is_whole:
            self.leads = [lead.main for root in roots for lead in self._leads_from(root)]
        else:
            self.leads = [self.processes[each.pid].main for each in look.processes if each.threads]
        if look.steps != self._steps and len(self.leads) == 1:
            self.leads[0].move(self.now)
        self._steps = look.steps

    def _read_kinship(self, look: Look, recordings: list[Recording]) -> None:
        pools = [pool for each in recordings for pool in each.pools]
        self.pools = {pool.name: pool.unscheduled for pool in pools if pool.is_all_here}
        self.unseen_pool = next((pool.name for pool in pools if pool.name not in self.pools), "")
        declared = [self.processes[pid] for each in recordings for pid in each.helpers if pid in self.processes]
        workers = {each.pid for each in recordings if any(span.role in marks.WORK for span in each.spans)}
        for helper in declared:
            declared += [child for child in helper.children if child.pid not in workers]
        told = {
            marks.read(data["detail"])[1].partition(" ")[0]
            for each in recordings
            for data in each.nodes
            if data["kind"] == "death"
        }
        bereaved = {each.parent for each in look.deaths if (each.crash or each.code < 0) and str(each.pid) not in told}
        for process in self.processes.values():
            process.is_helper, process.has_lost_child = process in declared, process.pid in bereaved

    def _find_processes(self, look: Look) -> None:
        known, self.processes = self.processes, {} if look.is_whole else self.processes
        for sample in (each for each in look.processes if each.threads):
            process = known.get(sample.pid)
            if process is None or process.sample.start_ticks != sample.start_ticks:
                process = Process(self, sample)
            process.add_threads(sample, look.is_whole, look.sampled_at)
            self.processes[sample.pid] = process
        if look.is_whole:
            for process in known.values():
                process.children = []
                if process.pid not in self.processes and (parent := self.processes.get(process.sample.parent)):
                    parent.finished_at = parent.finished_at if process.is_helper else self.now
            for process in self.processes.values():
                if parent := self.processes.get(process.sample.parent):
                    parent.children.append(process)

    def _leads_from(self, process: Process) -> list[Process]:
        """A shell, mpiexec or torchrun waits for as long as the job runs, which is no news."""
        launched = self.launched_by(process)
        process.is_launcher = bool(launched) and (process.is_launcher or _only_launches(process))
        return [lead for child in launched for lead in self._leads_from(child)] if process.is_launcher else [process]

    def launched_by(self, process: Process) -> list[Process]:
        """The children through which it runs other Python programs. Its own workers are not among them."""
        programs = [child for child in process.children if child.sample.role in ("", "run")]
        return [child for child in programs if any(each.sample.is_python for each in child.subtree())]


def _only_launches(process: Process) -> bool:
    main, sample = process.main, process.sample
    if any(each.role != marks.LOOP for each in process.spans) and not main.serves:
        return False
    if not sample.is_python or sample.role == "run":
        return True
    site = (main.node and main.node.site) or (main.sample.stack.site if main.sample.stack else None)
    is_quiet = process.job.now - main.quiet_since >= process.job.quiet_after
    return is_quiet and site is not None and (not site.is_users or site.file.rpartition("/")[0].endswith("/bin"))
