"""What sources say of a job, and all that a verdict is made from. Nothing here has been compared with a threshold.

Reports store these, so add fields with defaults and never change one. Times are seconds of time.monotonic().
"""

from __future__ import annotations

import signal
from dataclasses import dataclass, field
from typing import Any

from .graph import Node
from .ranks.records import Member, members_of
from .sites import Site

_SIGNALS = {each.value: each.name for each in signal.Signals}

ThreadId = tuple[int, int]  # pid and tid, as the watcher sees them


@dataclass(frozen=True)
class Call:
    """The system call that a thread is blocked in. Equal for the tries of one wait."""

    # running, unknown, sleep, futex, io, poll, open, lock, child, pause, disk, stopped or gpu
    kind: str
    descriptors: tuple[tuple[int, bool], ...] = ()  # each with whether it waits to write
    number: int = 0  # a futex's address, or a child's pid
    name: str = ""  # a path, a kernel function or a CUDA call
    is_private: bool = False  # a futex that only its own process can wake
    timeout: float | None = field(default=None, compare=False)  # the length of this try, or else
    deadline: float | None = field(default=None, compare=False)  # its end
    since: float = field(default=0.0, compare=False)  # for a CUDA call, when its GPU last got anywhere

    @property
    def timed(self) -> bool:
        return self.timeout is not None or self.deadline is not None


@dataclass(frozen=True)
class End:
    """Something that a blocked thread waits for."""

    kind: str  # such as pipe, socket, listener, terminal, stdin, file-lock, child or mutex
    label: str
    cause: str = ""  # the cause, if the wait leads no further
    parties: tuple[ThreadId, ...] = ()  # any of them can end the wait
    peer: int = 0  # a process that has the other end, if which of its threads uses that is not known
    is_remote: bool = False  # nothing on this host has it
    remark: str = ""
    library: str = ""  # whose native code waits


@dataclass(frozen=True)
class PythonStack:
    name: str
    holds_gil: bool
    frames: tuple[Site, ...]  # the innermost few, and the nearest of the user's

    @property
    def site(self) -> Site | None:
        return next((frame for frame in self.frames if frame.is_users), self.frames[0] if self.frames else None)

    def is_in(self, file: str, *functions: str) -> bool:
        """Whether one of the innermost frames is such a function's. Some py-spy versions put its class first."""
        return any(each.file.endswith(file) and each.function.split(".")[-1] in functions for each in self.frames[:5])


@dataclass(frozen=True)
class ThreadSample:
    """From /proc. The counts only grow."""

    tid: int
    name: str
    call: Call
    cpu: float = 0.0
    turns: int = 0  # how often it was given a CPU
    sleeps: int = 0  # how often it gave one up, if it is runnable now
    file_bytes: int = 0
    traffic: int = 0  # on the connections that it has waited for; a change in their buffers counts as a byte
    ends: tuple[End, ...] | None = None  # None unless the policy has asked for them
    stack: PythonStack | None = None
    queued: float = 0.0  # for how long it has been ready to run, and waiting for a CPU


@dataclass(frozen=True)
class ProcessSample:
    pid: int
    parent: int
    name: str
    threads: tuple[ThreadSample, ...]
    # "worker" of its parent, "service" of multiprocessing's, another "run", a "stranger" to the job, or empty
    role: str = ""
    program: str = ""
    is_python: bool = False
    has_terminal: bool = False
    start_ticks: int = 0
    rank: tuple[int, int] | None = None  # and the world's size, by its launcher's variables
    reaped_cpu: float = 0.0
    gpu_changes: int = 0  # of the memory that its driver shares with the GPU, which is read only if
    records_cuda: bool = False  # this is false
    has_timers: bool = False  # from timer_create, of which the kernel does not say when they are due


@dataclass(frozen=True)
class Turn:
    """The latest turn of a thread's loop that its agent has traced."""

    thread: int  # its node's id
    state: str  # one of those in `marks`
    at: float
    looks_for: str
    agents_cpu: float  # what the agent has used on this thread, leaving out what it is doing if
    agent_is_busy: bool
    moves: int
    news: str
    site: Site | None
    polled: tuple[int, ...]  # the nodes of the threads and futures that it asked about
    cpu: float = 1.0  # what the turn took


@dataclass(frozen=True)
class Timer:
    """An alarm, an event loop's next timer, or the pulse that shows an event loop to be turning."""

    kind: str
    thread: int
    since: float
    due: float
    is_own: bool  # it may end that thread's wait, as a timeout does
    repeats: bool


@dataclass(frozen=True)
class BusyStream:
    """A stream that the CUDA recorder knows to have unfinished work. The numbers are nodes' ids."""

    node: int
    launcher: int  # the thread that last gave it work
    poller: int  # one that keeps asking whether it has finished, or 0
    spins: bool  # that thread asks so often that it does nothing else


@dataclass(frozen=True)
class Span:
    """What a thread or an asyncio task is doing for a while, such as a piece of work."""

    name: str
    role: str  # one of those in `marks`
    since: float
    thread: int  # its node's id
    is_task: bool = False
    task: int = 0  # its node's id, once it has stood for a while
    key: str = "-"  # by which others wait for it
    queue: str = "-"  # in which others wait behind it
    client: int = -1  # the descriptor of the socket that it came from
    due: float = 0.0  # the next of the timers that were set during it


@dataclass(frozen=True)
class Pool:
    """Of workers, such as Ray's, to which a process hands work."""

    name: str
    is_all_here: bool  # every worker is a process of this job
    unscheduled: str  # why a task cannot start


@dataclass(frozen=True)
class Rhythm:
    pid: int
    steps: int
    last_at: float
    longest_gap: float


@dataclass(frozen=True)
class Recording:
    """One process's journal. Its nodes are `_native.NodeData`, which a policy copies before it changes them."""

    pid: int  # 0 if the watcher cannot see the process
    own_pid: int
    nodes: tuple[dict[str, Any], ...]
    state: str = "running"
    overflowed: bool = False
    has_agent: bool = False
    name: str = ""  # multiprocessing's, with its parent there and the key of the pool that it serves
    parent: int = 0
    pool: str = ""
    handles_signals: bool = False
    turns: tuple[Turn, ...] = ()
    timers: tuple[Timer, ...] = ()
    gpu_ops: int | None = None  # how many have finished, if the CUDA recorder follows them
    streams: tuple[BusyStream, ...] = ()
    spans: tuple[Span, ...] = ()
    finished_work: int = 0
    takes_work: bool = False  # it has used `hs.work`
    pools: tuple[Pool, ...] = ()
    helpers: tuple[int, ...] = ()  # the pids of processes that a framework runs for itself
    threads_left: int = 0  # its parent's others, if it was forked
    can_be_probed: bool = False
    addresses: tuple[str, ...] = ()  # on this host, where it tries to connect and nobody listens


@dataclass(frozen=True)
class Death:
    """Of a multiprocessing child."""

    pid: int
    at_ns: int
    parent: int = 0
    name: str = ""
    pool: str = ""
    code: int = 0
    crash: str = ""
    site: Site | None = None
    locks: dict[str, tuple[str, int, str] | None] = field(default_factory=dict)  # by key, where it took each

    @property
    def how(self) -> str:
        if self.crash or self.code >= 0:
            return self.crash or (f"exited with code {self.code}" if self.code else "has ended")
        return f"was killed by {_SIGNALS.get(-self.code, f'signal {-self.code}')}"


@dataclass(frozen=True)
class Seen:
    """A rank's nodes, and what is known of its process from outside, whichever host it is on."""

    pid: int  # as the process itself knows it
    nodes: list[Node]
    state: str = ""  # stopped, exited or dead
    ended_ns: int = 0
    host: str = ""
    salt: int = 0
    confirmed: bool = True  # for another host's: two reads in a row agree on its collectives

    def members(self, now_ns: int) -> list[Member]:
        members = members_of(self.nodes, self.pid, self.salt)
        for member in members:
            ended_ns = member.ending.data.get("since_ns", now_ns) if member.ending and member.ended else self.ended_ns
            if self.state and not (self.state == "stopped" and member.ended):
                member.state = "exited" if self.state == "dead" and member.ended else self.state
            member.ended_for = (now_ns - ended_ns) / 1e9 if member.ended else 0.0
            member.host = self.host
            member.complete &= self.confirmed
        return members


@dataclass
class Abroad:
    """What the other hosts know of one world."""

    processes: list[Seen] = field(default_factory=list)
    reporting: list[Seen] = field(default_factory=list)  # those whose watcher would write a report
    unreachable: dict[str, str] = field(default_factory=dict)  # why, by host
    pending: bool = False  # an answer is still to come, or is too old to judge progress by


@dataclass(frozen=True)
class Look:
    """All the facts at one moment. One that is not whole has only the leads' main threads, and the steps."""

    now_ns: int
    clock: float  # leaves out the time for which the watcher was paused
    sampled_at: float
    roots: tuple[int, ...]  # the pids that the job was started as
    processes: tuple[ProcessSample, ...]
    steps: int = 0  # and finished ops
    is_whole: bool = True
    recordings: tuple[Recording, ...] = ()
    deaths: tuple[Death, ...] = ()
    ended_ranks: tuple[Seen, ...] = ()
    abroad: dict[str, Abroad] = field(default_factory=dict)
    rhythms: tuple[Rhythm, ...] = ()


@dataclass
class Wanted:
    """What the policy would like the next look to hold, since some facts are dear."""

    leads: list[int] = field(default_factory=list)
    ends: dict[ThreadId, str] = field(default_factory=dict)  # with what a poll looks for
    recorded: set[ThreadId] = field(default_factory=set)  # in recorded waits, which need no more
    helpers: list[int] = field(default_factory=list)  # the pids whose traffic with the job is not to be counted
    stacks: list[int] = field(default_factory=list)
    asked: list[int] = field(default_factory=list)  # the pids whose agents are to trace and search
    probed: list[ThreadId] = field(default_factory=list)  # those that look busy, and are to trace a turn of their loop
    worlds: dict[str, bool] = field(default_factory=dict)  # to ask other hosts for, with whether a rank here waits
    soon: bool = False  # a proof needs another sample
