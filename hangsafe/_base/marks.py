"""How the agent tells a watcher what one of its nodes is: the node's `detail` reads "agent ROLE TEXT"."""

from __future__ import annotations

SELF = "self"  # The recording process. Its text is the pid of its multiprocessing parent, if it has one.
PID = "pid"  # Another process, by its pid.
OPEN = "open"  # Any thread may end a wait for it; its holders are the likely ones. Its text is a remark.
SHARED = "shared"  # The same for any process. Its text is equal in all that share it.
ALARM = "alarm"  # As OPEN, with a signal due.
LOCK = "lock"  # Its text names the holder, if that has ended.
SHARED_LOCK = "shared-lock"  # Its text is equal in all processes that share it.
FORKED = "forked"  # It needs a thread that a fork left behind, which its text names.
INHERITED = "inherited"  # A lock that the thread which forked has held since before that.
WORKERS = "workers"  # An executor or a process pool. Its text, if any, is the key of the pipe that brings it tasks.
WORKER = "worker"  # The recording process takes tasks from the pipe whose key is its text.
RELEASERS = "releasers"  # The threads that might release a lock which they do not hold.
DEATH = "death"  # How a thread or task ended. Its site is where.
CHILD_EXIT = "child-exit"  # A child's pid and exit code.
TASK = "task"  # An asyncio task. Its site is where it awaits.
SLEEP_WITH_TIMER = "sleep-timer"  # The text of a task that sleeps while some callback is soon due.


def mark(role: str, text: object = "") -> str:
    return f"agent {role} {text}"


def read(detail: str) -> tuple[str, str]:
    """The role and the text, both empty for a node that is not the agent's."""
    words = detail.split(" ", 2)
    return (words[1], words[2]) if len(words) == 3 and words[0] == "agent" else ("", "")
