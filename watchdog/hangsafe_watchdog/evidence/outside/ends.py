"""What a blocked thread waits for, and who is at the other end of it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from .. import procfs
from . import files, memory
from .processes import Observed, PythonStack
from .sockets import Socket
from .threads import Thread
from .tree import Tree

_TERMINAL = re.compile(r"/dev/(pts/\d+|tty\w*|console)")
_WATCHES_CHILD = re.compile(r"\.poll\(\)|is_alive|exitcode|returncode|waitpid|_try_wait")
_TRIES_LOCK = re.compile(r"LOCK_NB|F_\w*SETLK|flock|lockf|/(filelock|fasteners|portalocker)/")
_GIL_WAKES_PER_S = 5  # it is 200 on an idle machine
_GIL_TRY_S = 0.05
_STREAMS = ("stdin", "stdout", "stderr")
_JOBLIB = "/joblib/parallel.py"
_YEAR_S = 365 * 86400

Party = tuple[Observed, Thread]


@dataclass
class End:
    """Something that a thread waits for."""

    kind: str  # the kind of the node that stands for it
    label: str
    cause: str = ""  # the cause, if the wait leads no further
    parties: list[Party] = field(default_factory=list)  # any of them can end the wait
    remark: str = ""  # a sentence about it, for when there are none
    excuse: str = ""
    helpers: str = "job"  # with no parties, whose work may yet end the wait: the "job", a "peer" or "nobody"
    peer: Observed | None = None
    idle: bool = False  # it is a wait for work


class Ends:
    def __init__(self, tree: Tree, now: float) -> None:
        self._tree, self._now = tree, now

    def of(self, process: Observed, thread: Thread) -> list[End]:
        """Any one of them ends the wait. None, if the thread is not known to be waiting."""
        call, stack = thread.call, process.stack(thread, self._now)
        match call.kind:
            case "io" | "poll":
                return self._descriptors(process, thread, stack)
            case "lock":
                return [self._file_lock(process, procfs.link(process.pid, f"fd/{call.descriptors[0][0]}"))]
            case "child":
                return self._children(process, call.number)
            case "futex":
                return self._futex(process, thread, stack)
            case "sleep":
                return self._sleep(process, thread, stack)
            case "open":
                return [End("pipe", f'the other end of FIFO "{call.name}" to be opened', "fifo-unopened")]
            case "pause":
                return [End("signal", "a signal", "signal-awaited", idle=True)]
            case "disk":
                inside = f" (in {call.name})" if call.name else ""
                return [End("disk", f"a disk or network file system{inside}", "disk-stalled")]
        return []

    def _descriptors(self, process: Observed, thread: Thread, stack: PythonStack | None) -> list[End]:
        call, links = thread.call, self._tree.files.links(process.pid)
        if thread.tries > 1 and stack and stack.loop and stack.loop.bounded and stack.pauses_on_purpose:
            return self._sleep(process, thread, stack)
        several = len(call.descriptors) > 1 or _is_event_loop(stack)
        ends = []
        for fd, writes in call.descriptors:
            link = links.get(fd, "")
            if _TERMINAL.fullmatch(link):
                end = End("terminal", "the terminal" if writes else "input at the terminal", excuse="terminal")
            elif files.is_pipe(process.pid, fd, link):
                end = self._pipe(process, link, fd, writes)
            elif link.startswith("socket:"):
                end = self._socket(process, thread, stack, link, writes)
            elif "pidfd" in link and (pid := files.process_behind(process.pid, fd)):
                ends += self._children(process, pid)
                continue
            elif link.startswith("/"):
                end = End("file", f'"{link}"', "disk-stalled")
            else:
                end = End("wake-up", link.removeprefix("anon_inode:") or "a descriptor")
            # An event loop also watches a channel to itself.
            if not (several and (end.kind == "wake-up" or (end.kind == "pipe" and end.peer is process))):
                ends.append(end)
        if ends:
            return ends
        if call.timed and _is_event_loop(stack):  # its tasks are in no stack, so only the agent can tell a poll
            return [End("sleep", "a timer", excuse="sleep")]
        if call.timed:
            return self._sleep(process, thread, stack)
        # With none of the user's code under it, as in a notebook's kernel, the loop is waiting for work.
        return [End("event", "an event", "thread-blocked", idle=not (stack and stack.site and stack.site.is_users))]

    def _pipe(self, process: Observed, link: str, fd: int, writes: bool) -> End:
        name = f'FIFO "{link}"' if link.startswith("/") else "a pipe"
        links = self._tree.files.links(process.pid)
        if streams := [stream for number, stream in enumerate(_STREAMS) if links.get(number) == link]:
            name += f" ({', '.join(streams)})"
        end = self._channel(process, name, link, files.can_read if writes else files.can_write, writes)
        if fd == 0 and not any(each.pid in self._tree.members for each, _ in end.parties) and end.peer is None:
            # Whoever feeds the job may take as long as they like.
            return End("terminal", "input on stdin", excuse="terminal", idle=True)
        return end

    def _channel(
        self, process: Observed, name: str, far_link: str, test: Callable[[str], bool] | None, writes: bool
    ) -> End:
        label, cause = (f"room in {name} that is full", "pipe-full") if writes else (f"data on {name}", "pipe-silent")
        holders, here = self._holders(process, far_link, test)
        end = End("pipe", label, cause, [self._user_of(each, far_link) for each in holders])
        if here and not holders:
            end.peer, end.remark = process, "The other end is open only in this same process."
        return end

    def _socket(self, process: Observed, thread: Thread, stack: PythonStack | None, link: str, writes: bool) -> End:
        socket = self._tree.files.socket(process.pid, link)
        if socket is None:
            return End("socket", "a socket", "socket-silent")
        if socket.listening:
            # One accept is a rendezvous. A loop of them is a server, and may well have no clients.
            serves = stack is None or (thread.call.kind == "poll" and len(thread.call.descriptors) > 1)
            serves |= bool(stack and stack.loop and not stack.loop.bounded) or _is_event_loop(stack)
            what = "a datagram" if socket.protocol == "udp" else "a connection"
            return End("socket", f"{what} on {socket.local}", "socket-silent", excuse="work" * serves, idle=serves)
        if socket.protocol == "unix":
            return self._unix_socket(process, socket, writes)
        return self._connection(process, thread, socket, writes)

    def _unix_socket(self, process: Observed, socket: Socket, writes: bool) -> End:
        peer = self._tree.files.sockets(process.pid).get(socket.peer)
        if path := socket.local or (peer and peer.local):
            end = self._channel(process, f'socket "{path}"', f"socket:[{socket.peer}]", None, writes)
            # A server's main thread says nothing about one of its connections.
            end.peer = end.peer or next((each for each, _ in end.parties), None)
            end.kind, end.cause, end.parties = "socket", "socket-silent", []
            return end
        if not socket.peer:
            return End("socket", "a Unix socket", "socket-silent", remark="Its connection has not been accepted.")
        return self._channel(process, "a pipe (a socket pair)", f"socket:[{socket.peer}]", None, writes)

    def _connection(self, process: Observed, thread: Thread, socket: Socket, writes: bool) -> End:
        wanted = "a connection to" if socket.connecting else "room to send to" if writes else "data from"
        end = End("socket", f"{wanted} socket {socket.remote}", "socket-silent", helpers="nobody")
        sockets = self._tree.files.sockets(process.pid)
        port = socket.remote.rpartition(":")[2]
        is_local = socket.remote.startswith(("127.", f"{socket.local.rpartition(':')[0]}:"))
        listeners = (inode for inode, each in sockets.items() if each.listening and each.local.endswith(f":{port}"))
        if far := socket.peer or (is_local and next(listeners, 0)):
            holders, here = self._holders(process, f"socket:[{far}]", None)
            if peer := holders[0] if holders else process if here else None:
                end.helpers, end.peer = "peer", peer
                who = "this same process" if peer is process else f"{peer.name} (pid {peer.pid})"
                end.remark = f"The peer is {who}{'' if socket.peer else ', which has not accepted the connection'}."
                if socket.peer and peer.pid in self._tree.members:
                    end.parties = [(peer, each) for each in self._blocked_on(peer, f"socket:[{far}]")]
                callers = self._handlers_calling(peer, socket.remote) if peer.pid in self._tree.members else []
                if thread in callers and not socket.peer:
                    end.remark = "The peer is the server that this very thread runs, so it cannot be accepted."
                elif not end.parties and thread not in callers:
                    end.parties = [(peer, each) for each in callers]
        return end

    def _handlers_calling(self, server: Observed, address: str) -> list[Thread]:
        """A server's threads that wait for that server itself. For any other silence the client is named."""
        links, callers = self._tree.files.links(server.pid), []
        for thread in server.threads.values():
            sockets = (self._tree.files.socket(server.pid, links.get(fd, "")) for fd, _ in thread.call.descriptors)
            if any(each and each.remote == address for each in sockets) and (stack := server.stack(thread, self._now)):
                callers += [thread] * any(frame.file.endswith("/socketserver.py") for frame in stack.frames)
        return callers

    def _file_lock(self, process: Observed, path: str, test: Callable[[str], bool] = files.has_lock) -> End:
        holders, here = self._holders(process, path, test)
        end = End("file-lock", f'the lock on file "{path}"', "file-lock-held", [self._main(each) for each in holders])
        if not holders and here:
            end.peer, end.remark = process, "This same process holds it, through another descriptor."
        elif not holders:
            end.remark = "Its holder cannot be seen: it may be another user's process, or on another host."
        return end

    def _children(self, process: Observed, pid: int) -> list[End]:
        children = [each for each in self._tree.children(process) if not each.is_service]
        chosen = [each for each in children if pid in (each.pid, self._main(each)[1].own_id)] or children
        return [
            End("child", f"child process {each.name} (pid {each.pid})", parties=[self._main(each)]) for each in chosen
        ]

    def _futex(self, process: Observed, thread: Thread, stack: PythonStack | None) -> list[End]:
        others = [each for each in process.threads.values() if each is not thread]
        python = {each: found for each in others if (found := process.last_stack(each))}
        ends_at = thread.try_ends
        asks_often = thread.wakes_per_second >= _GIL_WAKES_PER_S and ends_at and ends_at - self._now < _GIL_TRY_S
        holders = [(process, each) for each, found in python.items() if found.holds_gil]
        if stack and asks_often and holders:
            return [End("gil", "the GIL", parties=holders)]
        # A contended glibc mutex reads 2, and keeps its owner two words on.
        state, _, owner = memory.unpack(process.pid, thread.call.number, "iii") or (0, 0, 0)
        if state == 2 and (owners := [(process, each) for each in process.threads.values() if each.own_id == owner]):
            return [End("mutex", f"the native mutex at {thread.call.number:#x}", parties=owners)]
        if state == 2 and 1 < owner < 1 << 22:
            remark = f"Its owner, thread {owner}, has ended or was left behind by a fork."
            return [End("mutex", f"the native mutex at {thread.call.number:#x}", "mutex-abandoned", remark=remark)]
        if stack and python and stack.is_in("/threading.py", "join", "_shutdown"):
            at_exit = " at exit" if stack.is_in("/threading.py", "_shutdown") else ""
            # Which one is not known, but hardly a heartbeat that never ends.
            likely = [
                each for each, found in python.items() if not (each.call.timed and found.loop and found.loop.endless)
            ]
            return [End("join", f"a thread to end{at_exit}", parties=[(process, each) for each in likely or python])]
        if thread.call.timed and thread.tries > 1:
            return self._sleep(process, thread, stack)
        return [End("futex", "a lock, queue or event that is not recorded", "thread-blocked")]

    def _sleep(self, process: Observed, thread: Thread, stack: PythonStack | None) -> list[End]:
        loop = stack.loop if stack else None
        endless = (thread.try_ends or self._now) - self._now > _YEAR_S
        paced = bool(stack and stack.pauses_on_purpose and (loop.bounded if loop else thread.call.kind == "sleep"))
        if not endless and (thread.tries <= 1 or paced):
            return [End("sleep", "a sleep to end", excuse="sleep")]
        if (
            stack
            and stack.frames
            and stack.frames[0].file.endswith(_JOBLIB)
            and (busy := self._in_joblib(process, thread))
        ):
            return [End("future", "a joblib task", parties=busy)]
        code = loop.code if loop else ""
        if _WATCHES_CHILD.search(code):
            if children := self._children(process, 0):
                return children
            others = [(process, each) for each in process.threads.values() if each is not thread]
            if others := [party for party in others if process.last_stack(party[1])]:
                return [End("join", "a thread to end", parties=others)]
        if lock := self._retried_lock(
            process, by_name=bool(loop and _TRIES_LOCK.search(f"{loop.site.file} {code}")), stack=stack
        ):
            return [lock]
        if loop and loop.periodic and not endless and (process, thread) in self._tree.leads():
            return [End("sleep", "the next turn of its loop", excuse="sleep", idle=True)]
        if endless or (loop and loop.endless):
            return [End("poll", "nothing, in an endless sleep", "poll-loop", idle=self._serves(process))]
        return [End("poll", "a condition that it polls", "poll-loop")]

    def _in_joblib(self, process: Observed, caller: Thread) -> list[Party]:
        """The threads and worker processes that are in a task. Their stacks are dear, so none while any works."""
        workers = [each for each in self._tree.children(process) if each.is_python]
        parties = [
            *((process, each) for each in process.threads.values() if each is not caller),
            *map(self._main, workers),
        ]
        if any(self._now - each.notable_at < self._tree.stall_after / 8 for _, each in parties):
            return []
        stacks = ((party, party[0].stack(party[1], self._now)) for party in parties)
        return [party for party, stack in stacks if stack and any(each.file.endswith(_JOBLIB) for each in stack.frames)]

    def _retried_lock(self, process: Observed, by_name: bool, stack: PythonStack | None) -> End | None:
        """SQLite and lock libraries do not block: they try, sleep and try again."""
        if stack and stack.pauses_on_purpose and not by_name:
            return None
        view = self._tree.files
        paths = view.regular_files(process.pid)
        if by_name:  # the file may be closed between tries
            paths += [path for pid in self._tree.members for path in view.regular_files(pid)]
        for path in dict.fromkeys(paths):
            end = self._file_lock(process, path, files.has_write_lock)
            if end.parties or end.peer:
                return end
        return None

    def _serves(self, process: Observed) -> bool:
        """Whether another thread is a server's loop, which the main thread only keeps alive."""
        view = self._tree.files
        for each in process.threads.values():
            links = (view.links(process.pid).get(fd, "") for fd, _ in each.call.descriptors)
            if any((socket := view.socket(process.pid, link)) and socket.listening for link in links):
                return True
        return False

    def _holders(self, process: Observed, link: str, test: Callable[[str], bool] | None) -> tuple[list[Observed], bool]:
        """The other processes that hold it, and whether this one does."""
        tree = self._tree
        pids = tree.files.holders({*tree.members, process.pid}, link, test)
        here = process.pid in pids
        others = [each for pid in dict.fromkeys(pids) if pid != process.pid and (each := tree.observed(pid))]
        others = [each for each in others if not each.is_service]
        if not others:
            view, strangers = tree.strangers(self._now)
            found = dict.fromkeys(view.holders(strangers, link, test))
            others = [each for pid in found if pid not in (process.pid, os.getpid()) and (each := tree.observed(pid))]
        # Siblings have mostly just inherited it.
        kin = [each for each in others if process.pid == each.process.parent or each.pid == process.process.parent]
        return kin or others, here

    def _blocked_on(self, process: Observed, link: str) -> list[Thread]:
        links = self._tree.files.links(process.pid)
        threads = process.threads.values()
        return [each for each in threads if [links.get(fd) for fd, _ in each.call.descriptors] == [link]]

    def _user_of(self, process: Observed, link: str) -> Party:
        """The thread that is blocked on it, if it is a socket. Else which thread would use it is not known."""
        blocked = self._blocked_on(process, link) if link.startswith("socket:") else []
        return (process, blocked[0]) if blocked else self._main(process)

    def _main(self, process: Observed) -> Party:
        return process, process.thread(process.pid, self._now)


def _is_event_loop(stack: PythonStack | None) -> bool:
    return bool(stack and stack.is_in("asyncio/base_events.py", "_run_once"))
