"""The private native module. `docs/internals/journal.md` explains the graph and its proof rules.

Importing it starts nothing. The first call that records something runs `hangsafe.runtime.start()`,
which opens this process's journal; reading and solving never do. A forked child gets a journal of
its own in the same way. Times are nanoseconds of CLOCK_MONOTONIC, and durations are seconds.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, TypedDict, final, type_check_only

agent: Any
thresholds: Any
"""The numbers in csrc/graph/thresholds.inc, by name."""
FORMAT_VERSION: int
WAIT_BUCKETS: tuple[float, ...]
"""Upper bounds of the wait histograms in seconds. One more bucket counts all longer waits."""

# Plain data. These types exist for type checkers only.

_Site = tuple[str, int, str]
"""(file, line, function)"""

_Verdict = Literal["deadlock", "stalled", "slow", "behind"]

@type_check_only
class WaitData(TypedDict):
    serial: int  # Unique in its journal; what `Reader.fail_wait` takes.
    kind: str  # "var", "stream", "wait_all", "backpressure", "driver", "exit", ...
    name: str
    site: _Site | None
    since_ns: int  # A wait that timed out and is retried at once keeps its start.
    seconds: float  # Its age.
    quiet_for: float  # Seconds without progress, as judged by the job's own watchdog thread.
    deadline_ns: int | None
    raisable: bool  # One of hangsafe's own waits, which can be made to raise DeadlockError.

@type_check_only
class PauseData(TypedDict):
    again: bool  # The thread has paused there before, and made no progress since.
    until_ns: int | None

@type_check_only
class StreamData(TypedDict):
    submitted: int
    sequence: int
    busy: bool
    op: tuple[str, str, int] | None  # (name, file, line) of word 0's label.
    graph_sequence: int
    graph_op: tuple[str, str, int] | None  # The same for word 1.
    words: tuple[int, int, int, int]

@type_check_only
class NodeData(TypedDict, total=False):
    """One node of the wait graph. A snapshot gives every key; the solver needs only `id`."""

    # What the solver reads.
    id: int  # 63 bits, never reused, and distinct among journals: snapshots can be concatenated.
    targets: list[int]  # What it waits for. An id that is not in the graph has finished.
    mode: Literal["all", "any", "gone"]  # "gone" never finishes, like a dead thread.
    provable: bool  # Default True. False if it may finish without its targets.
    # What the judge reads too.
    version: int  # Changes whenever the node is rewritten.
    wait: WaitData | None  # Set on a thread that is waiting.
    idle: bool  # It waits for work, so its wait is never a stall.
    progress: int  # Any change is progress.
    activity: int  # The same, from outside evidence such as CPU use.
    moved_ago: float  # In seconds. It is read when the node first appears.
    excuse: str  # "work", "sleep" or "terminal": a wait that leads here is slow, not stalled.
    guessed: bool  # It comes from a search, so neither its appearance nor a change of its targets is progress.
    expected_for: float  # Seconds left of an `expect_wait`.
    # For reports.
    kind: str  # "thread", "var", "op", "pool", "stream", "lock", ...
    name: str
    detail: str  # An op's vars; a thread's `expect_wait` label or work span; else free-form.
    # An op is "blocked", "queued", "running" or "awaiting-done"; a thread "worker", "timer" or "housekeeper".
    state: str
    site: _Site | None  # Where an op was pushed, a node was made, or a thread waits or works.
    target_sites: list[_Site | None]  # For each target, where that holder took the node.
    since_ns: int
    tid: int  # A thread's OS id in its own PID namespace, only for matching /proc and py-spy.
    stream: StreamData | None
    pause: PauseData | None  # Set by the agent on a thread that sleeps, or is in a call that may give up.

@type_check_only
class EventData(TypedDict):
    time_ns: int
    kind: str  # "fork", "thread-exit", "op-failed", "deadlock", or any given to `note`.
    text: str
    thread: int
    site: _Site | None

@type_check_only
class StackData(TypedDict):
    tid: int
    name: str  # Empty for a thread that has recorded nothing.
    holds_gil: bool
    frames: list[_Site]  # Python's only, innermost first.

@type_check_only
class Histogram(TypedDict):
    counts: list[int]  # For each bucket, not cumulative.
    seconds: float

@type_check_only
class Status(TypedDict):
    pid: int  # As the process sees it. With `start_ticks` and `pid_namespace`, its identity.
    start_ticks: int  # Field 22 of /proc/PID/stat.
    pid_namespace: int  # The inode of /proc/PID/ns/pid.
    uid: int  # The file's owner, which the file cannot lie about.
    role: Literal["main", "worker"]
    alive: bool  # By a lock that the kernel drops at death or exec, in any PID namespace.
    exited: bool  # It ended cleanly.
    overflowed: bool  # Something is unrecorded now, so no node is provable.
    now_ns: int
    started_ns: int
    heartbeat_ns: int  # The watchdog thread's last tick, or 0 if it has not been started.
    pending_ops: int
    finished_ops: int
    steps: int
    last_step_ns: int  # 0 before the first step.
    longest_step_gap_ns: int
    oldest_work_ns: int  # When the oldest open piece of work began, or 0.
    finished_work: int
    incidents: int  # How many have been frozen, as `<journal>.incident-<n>` from n = 1.
    oldest_waits: dict[str, float]  # Seconds by kind, idle waits left out.
    wait_durations: dict[str, Histogram]  # Finished waits by kind.

@type_check_only
class Incident(TypedDict):
    id: int
    verdict: _Verdict  # "stalled" only when the interpreter's exit gave up on pending ops.
    victim: int | None  # The serial of the wait that was made to raise.
    message: str  # What came with `Reader.fail_wait`, else empty.

@type_check_only
class Snapshot(Status):
    nodes: list[NodeData]
    events: list[EventData]  # Oldest first.
    incident: Incident | None  # Set in a frozen snapshot.
    stacks: list[StackData]  # The same, and taken before any wait was made to raise.

@type_check_only
class Solution(TypedDict):
    deadlocked: list[int]  # Every node that cannot finish, bystanders included.
    cores: list[list[int]]  # The causes of that: each a cycle, or one node that is gone.
    roots: list[list[int]]  # Where the edges from waiting threads end: each one node, or a cycle with no way out.

@type_check_only
class Finding(TypedDict):
    key: int  # The same for as long as the incident lasts.
    new: bool  # True in the first `observe` that returns this key.
    verdict: _Verdict
    waiters: list[int]  # The waiting threads, longest wait first.
    roots: list[int]  # A deadlock's core, else the root blockers.
    quiet_for: float  # Seconds without progress, on the judge's own clock.
    victim: int | None  # For a deadlock, the serial of the best wait to fail.

# Watching.

@final
class Reader:
    """Another process's journal, or a frozen incident, treated as untrusted input.

    It follows no link in the last part of the path, and maps nothing. It raises OSError if the
    file cannot be opened, and ValueError, at any call, if it is truncated, corrupt or newer.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None: ...
    def status(self) -> Status:
        """Identity, counters and the oldest waits: cheap enough to poll for many processes."""
    def snapshot(self, pid: int | None = None) -> Snapshot:
        """Read everything. A node that would not hold still is marked as not provable.

        Given the process's `pid` as the caller sees it, also fill in `activity` and `excuse` from
        /proc (CPU use, children, file and socket bytes, one long sleep, a terminal), by comparing
        with this reader's previous call.
        """
    def fail_wait(self, serial: int, message: str = "") -> None:
        """The mailbox: make that wait raise DeadlockError, if it is raisable and still going."""
    def ask(self, seconds: float) -> None:
        """Have the process's agent trace its loops and search for its waits' enders, for that long."""
    def stacks(self, timeout: float = 1.0) -> list[StackData] | None:
        """Ask the process's watchdog thread, which needs neither ptrace nor the GIL. None if it does not answer."""
    def close(self) -> None: ...

def read_journal(path: str | os.PathLike[str]) -> Snapshot:
    """`Reader(path).snapshot()`."""

def solve(nodes: Sequence[NodeData]) -> Solution:
    """The one solver, in linear time. Of two nodes with one id, the later counts.

    One snapshot suggests a deadlock but does not prove it: `Judge` does.
    """

@final
class Judge:
    """The one definition of progress and of the verdicts. Use one for each job."""

    def __init__(self, stall_after: float, longest_gap: float = ...) -> None: ...
    def quiet_for(self, thread: int) -> float:
        """For how long a thread that was waiting in the last graph has seen no progress."""
    def observe(self, nodes: Sequence[NodeData], now: float | None = None) -> list[Finding]:
        """Take the job's present graph, and return every open incident.

        Call it a few times a second while any wait is old. A deadlock needs two calls that show
        the same versions. The other verdicts need `stall_after` of observation; a wait's own
        `quiet_for` counts for up to half of that. A gap of over 2 s between calls counts
        as 2 s. An incident has cleared when its key is no longer returned.
        """
    @property
    def suspicious(self) -> bool:
        """Whether the last graph showed a deadlock that one more call could confirm."""

# Call sites.

def user_site() -> _Site:
    """The innermost frame outside hangsafe, the standard library and site-packages.

    Failing that, the innermost in site-packages, then the innermost outside hangsafe.
    """

def label(name: str, /) -> int:
    """Intern (name, the user's line) as a 32-bit id, never 0. It also serves as a `site` below."""

def site(file: str, line: int, function: str) -> int:
    """Intern any line as a `site`."""

def describe_label(label: int) -> tuple[str, str, int]:
    """(name, file, line)"""

# Recording. A target is a Node, a Stream, or a thread's id.

_Target: TypeAlias = Node | Stream | int

def set_sleep_hook(address: int) -> None: ...
def thread_id() -> int:
    """The calling thread's node id. Once the thread ends, an edge to it leads to a "gone" node."""

def gil() -> int:
    """The GIL, as a target. Its node shows only while one thread keeps it from others, and is never provable."""

@final
class Node:
    """Something that can be waited for: a lock, barrier, queue, event, future, pool, process...

    Its holders are whoever must act before it is free: all of them, or with `any_of` any one.
    With none it is free. `provable=False` says that others might free it too. It takes a journal
    slot only while it is waited for, or from when it first holds another node or is `publish`ed.
    """

    def __init__(self, kind: str, name: str = "", *, any_of: bool = False, provable: bool = True) -> None: ...
    name: str  # Cut to 48 bytes in the journal.
    detail: str  # Free-form, cut to 112 bytes.
    provable: bool
    def hold(self, holder: _Target | None = None, site: int | None = None) -> None:
        """Add a holder, by default this thread at the user's line. End your own wait first."""
    def release(self, holder: _Target | None = None) -> bool:
        """Remove a holder, *before* really releasing. False if it was not one."""
    def clear(self) -> None:
        """Remove every holder."""
    def progress(self) -> None:
        """Count an item, a hand-over or a completion."""
    def publish(self) -> None:
        """Keep it in the journal from now on, for a watcher to match with other processes'."""

@final
class Wait:
    """`with Wait(...):` records that this thread is blocked for the length of the block.

    It does not block by itself. Waits nest: the outer one shows again when the inner one ends.
    A `timeout` makes it unprovable, unless expiry is `fatal`. `idle` marks a wait for work.
    """

    def __init__(
        self,
        kind: str,
        targets: Sequence[_Target] = (),
        *,
        name: str = "",
        any_of: bool = False,
        provable: bool = True,
        timeout: float | None = None,
        fatal: bool = False,
        idle: bool = False,
        raisable: bool = False,
    ) -> None: ...
    def __enter__(self) -> Wait: ...
    def __exit__(self, *exc_info: object) -> None: ...
    def wake(self) -> None:
        """From any thread: clear the edge, and end `block`. Call it before any real wake-up."""
    def block(self) -> bool:
        """Sleep until `wake` (True) or the timeout (False), inside the `with` block.

        It releases the GIL, lets Ctrl-C through, and raises DeadlockError if `raisable`.
        """
    def expire(self) -> None:
        """Say that the wait timed out, so that its end is not progress."""

@final
class DriverWait:
    def __enter__(self) -> DriverWait: ...
    def __exit__(self, *exc_info: object) -> None: ...

def driver_wait(name: str, /) -> DriverWait:
    """A wait of kind "driver" on what every busy stream has been given so far."""

def leave_stream(handle: int) -> None:
    """Keep the CUDA recorder, if there is one, from recording a stream that has just been made."""

def claim_nccl_calls(node: Node | None) -> None:
    """The NCCL calls that this thread makes from now on are this collective's, and are not counted by themselves."""

def records_nccl() -> bool:
    """Whether NCCL has loaded the recorder."""

def launch_kernel(kernel: Any, queue: Any, op: str, grid: tuple[int, int], /, *arguments: Any) -> None:
    """`Kernel.__call__`. It launches without the GIL, as a `driver_wait` if the queue marks its kernels."""

def read_array(queue: Any, array: Any, /) -> int:
    """The array's address, after any need for `queue.before_read`."""

def write_array(queue: Any, array: Any, /) -> int:
    """The array's address, after any need for `queue.before_write`."""

@final
class Span:
    """A context manager that describes what this thread is doing."""

    def __enter__(self) -> None: ...
    def __exit__(self, *exc_info: object) -> None: ...

def work(name: str) -> Span:
    """Compiling, tuning and the like: whoever waits for this thread is slow, never stalled."""

def expect(name: str, seconds: float) -> Span:
    """No stall at or behind this thread for `seconds`."""

def note(kind: str, text: str = "", site: int | None = None) -> None:
    """Add to the ring of recent events, such as note("thread-died", "KeyError: 3")."""

def count_step() -> None: ...
def snapshot() -> Snapshot:
    """This process's own journal."""

def journal_path() -> str | None:
    """None if the file could not be made, and the journal is in private memory."""

# Streams.

def marker_region() -> tuple[int, int]:
    """(address, size) of the page-aligned part of the journal that holds all streams' markers."""

@final
class Stream:
    """A node whose progress is written by a GPU. At most 256 exist at once."""

    def __init__(self, name: str) -> None: ...
    @property
    def marker_address(self) -> int:
        """Four 64-bit words, zero at first.

        Word 0 is `label << 32 | sequence`: that op has started, and all before it have finished.
        Label 0 is a plain completion mark. Word 1 is the same inside a replayed graph, else 0.
        Words 2 and 3 are the caller's. Nothing may write here once the Stream is freed.
        """
    @property
    def submitted(self) -> int: ...
    def next(self) -> int:
        """Advance and return the count of submitted ops, which wraps at 32 bits."""
    def reached(self, sequence: int) -> bool:
        """Whether word 0 has got to `sequence`."""
    def wait(self, sequence: int, check: Callable[[], object] | None, timeout: float | None = None) -> None:
        """A recorded, interruptible wait of kind "stream", until `reached(sequence)`.

        It calls `check` about every 200 ms. It raises TimeoutError or DeadlockError.
        """
    def read_marker_from(self, address: int) -> None:
        """Poll four words at `address` instead; waiters mirror them into the journal."""
    def depend(self, sequence: int, target: _Target, until: int | None = None) -> None:
        """Record that op `sequence` cannot finish before `target` does.

        If that is a Stream, before it reaches `until`, by default its `submitted`. The edge
        shows only while word 0's sequence equals `sequence`, so mark that op's start.
        """

# The runtime and the engine, for hangsafe.runtime and hangsafe.engine alone.

def start(
    *,
    directory: bytes,
    small: bool,
    stall_after: float,
    raise_deadlocks: bool,
    watcher_lock: bytes,
    reporter: Sequence[bytes],
    lazy_watchdog: bool = False,
) -> str:
    """Open the journal and start the watchdog thread. Returns why there is no file, or ""."""

def need_watchdog() -> None:
    """Start the thread if `lazy_watchdog` put it off. The engine, a stream and a raisable wait all do."""

def on_deadlock(make_error: Callable[[Snapshot | None], BaseException], /) -> None: ...
def allow_tracer(pid: int, /) -> None: ...
def started() -> bool: ...
def stop() -> None:
    """Stop the watchdog thread and mark the journal as exited."""

@final
class Var:
    def __init__(self, name: str, /) -> None: ...
    @property
    def name(self) -> str: ...
    def wait(self, write: bool, timeout: float | None, /) -> bool:
        """Wait for pending writes, and with `write` for reads too. False after `timeout`."""

@final
class Op:
    @property
    def task(self) -> int: ...
    @property
    def ready(self) -> bool: ...
    @property
    def started(self) -> bool: ...
    def claim(self) -> None:
        """Wait until an op with no pool is ready, and start it on this thread."""
    def hand_to(self, pool: Pool, /) -> None: ...
    def leave(self) -> None:
        """Its function has returned, on the thread that started it."""
    def finish(self) -> None: ...

@final
class Pool:
    def __init__(self, name: str, workers: int, /) -> None: ...
    def take(self) -> Op:
        """Make this thread a worker, wait for a ready op, and start it."""

def push(
    tasks: dict[int, Any],
    key: int,
    task: object,
    name: str,
    reads: Sequence[Var],
    writes: Sequence[Var],
    pool: Pool | None,
    priority: int,
    is_async: bool,
    site: int,
    /,
) -> Op:
    """Push an op whose `task` is `key`, and set `tasks[key]` before any worker can take it."""

def inside_op() -> bool: ...
def wait_all(timeout: float | None, exiting: bool, /) -> bool: ...
def abandon() -> None:
    """Finish every pending op, whether it has run or not."""
