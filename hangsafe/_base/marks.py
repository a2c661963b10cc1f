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
TURN = "turn"  # "THREAD STATE AT_NS LOOKS_FOR SPENT_NS IS_BUSY". Its name says what moved, and its site is the loop's.

# A turn's state.
NEW, SAME, MOVED, OPAQUE = "new", "same", "moved", "opaque"
# What it looked for outside its process's memory.
FOR_NOTHING, FOR_SOMETHING, FOR_CHILD, FOR_LOCK = "nothing", "something", "child", "file-lock"


def mark(role: str, text: object = "") -> str:
    return f"agent {role} {text}"


def read(detail: str) -> tuple[str, str]:
    """The role and the text, both empty for a node that is not the agent's."""
    words = detail.split(" ", 2)
    return (words[1], words[2]) if len(words) == 3 and words[0] == "agent" else ("", "")
