"""How the agent tells a watcher what one of its nodes is: the node's `detail` reads "agent ROLE TEXT"."""

from __future__ import annotations

SELF = "self"  # The recording process. Its text is the pid of its multiprocessing parent, if it has one.
PID = "pid"  # Another process, by its pid.
OPEN = "open"  # Any thread may end a wait for it; its holders are the likely ones. Its text is a remark.
SHARED = "shared"  # The same for any process. Its text is equal in all that share it.
LOCK = "lock"  # Its text names the holder, if that has ended.
SHARED_LOCK = "shared-lock"  # Its text is equal in all processes that share it.
FORKED = "forked"  # It needs a thread that a fork left behind, which its text names.
INHERITED = "inherited"  # A lock that the thread which forked has held since before that.
QUEUED = "queued"  # A future whose task has not started, and which any thread may yet cancel.
WORKERS = "workers"  # An executor or a process pool. Its text, if any, is the key of the pipe that brings it tasks.
WORKER = "worker"  # The recording process takes tasks from the pipe whose key is its text.
DEATH = "death"  # How a thread or task ended. Its site is where.
CHILD_EXIT = "child-exit"  # A child's pid and exit code.
TASK = "task"  # An asyncio task. Its site is where it awaits, and its text "sleep" if that is what it does.
HANDLERS = "handlers"  # The process has signal handlers of its own.
TIMER = "timer"  # "THREAD SINCE_NS DUE_NS IS_OWN REPEATS"
# "THREAD STATE AT_NS LOOKS_FOR CPU_NS SPENT_NS IS_BUSY". Its name says what moved, and its site is the loop's.
TURN = "turn"
PROBED = "probed"  # PROBE_SIGNAL makes the main thread trace the loop that it is in.
SPAN = "span"  # "ROLE KEY QUEUE CLIENT DUE_NS IS_TASK". Its holders are its thread and, once it has stood, its task.
AWAITED = "awaited"  # "POOL KEY QUEUE": a span of any process.
POOL = "pool"  # "IS_ALL_HERE WHY_UNSCHEDULED". The process hands work to the pool that the node's name names.
HELPER = "helper"  # The pid of a process that a framework runs for itself.
TAKES_WORK = "takes-work"  # The process has used `hs.work`, or has a socket or a scheduler that brings it work.
ADDRESS = "address"  # A "HOST:PORT" that the process keeps trying to connect to.
THREADS_LEFT = "threads-left"  # How many other threads the parent had when it forked this process.

PROBE_SIGNAL = 23  # SIGURG, which does nothing to a process that has no handler for it.

# A span's role.
REQUEST = "request"  # Work for someone outside the job. Whoever runs it is judged as a main thread is.
JOB = "job"  # A pool's task, which is judged so while the program that uses the pool is waiting too.
CALL = "call"  # Work that may be meant to last, such as an actor's loop. It is judged only when it is waited for.
HOLD = "hold"  # A lock of a pool's.
SERVER = "server"  # It waits for clients, who may take any time to come.
SERVICE = "service"  # A framework's housekeeping.
LOOP = "loop"  # An event loop that sleeps in native code, and runs until the span's task is done.
WORK = (REQUEST, JOB, CALL)

# A turn's state. One that is PERIODIC is the same, but has a branch for when the clock has gone on.
NEW, SAME, PERIODIC, MOVED, OPAQUE = "new", "same", "periodic", "moved", "opaque"
# What it looked for outside its process's memory.
FOR_NOTHING, FOR_SOMETHING, FOR_CHILD, FOR_LOCK = "nothing", "something", "child", "file-lock"


def mark(role: str, text: object = "") -> str:
    return f"agent {role} {text}"


def read(detail: str) -> tuple[str, str]:
    """The role and the text, both empty for a node that is not the agent's."""
    words = detail.split(" ", 2)
    return (words[1], words[2]) if len(words) == 3 and words[0] == "agent" else ("", "")
