"""What a blocked thread waits for, and who is at the other end of it."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace

from hangsafe._base import marks
from hangsafe._diagnosis.facts import End, ThreadId

from .. import procfs
from . import files, memory
from .clock_callers import blocked_library
from .processes import Observed
from .sockets import Socket
from .threads import Thread
from .tree import Tree

_TERMINAL = re.compile(r"/dev/(pts/\d+|tty\w*|console)")
_STREAMS = ("stdin", "stdout", "stderr")


class Ends:
    """For one thread at one moment."""

    def __init__(self, tree: Tree, process: Observed, thread: Thread, now: float) -> None:
        self._tree, self._process, self._thread, self._now = tree, process, thread, now
        self._pid, self._files = process.pid, tree.files

    def find(self, looks_for: str) -> list[End]:
        """Any one of them ends the wait. `looks_for` is what the agent has seen a poll look for."""
        call = self._thread.call
        if looks_for == marks.FOR_CHILD:
            return self._children(0)
        if looks_for == marks.FOR_LOCK or (call.kind == "sleep" and call.timeout is not None and not looks_for):
            return self._retried_lock(anywhere=bool(looks_for))
        match call.kind:
            case "io" | "poll":
                return [end for fd, writes in call.descriptors for end in self._descriptor(fd, writes)]
            case "lock":
                return [self._file_lock(procfs.link(self._pid, f"fd/{call.descriptors[0][0]}"))]
            case "child":
                return self._children(call.number)
            case "futex":
                library = blocked_library(self._pid, self._thread.tid)
                return [replace(end, library=library) for end in self._mutex(call.number) or [End("futex", "")]]
            case "sleep":  # a main thread may only be keeping a server's thread alive
                return self._listeners()
        return []

    def _descriptor(self, fd: int, writes: bool) -> list[End]:
        link = self._files.links(self._pid).get(fd, "")
        if _TERMINAL.fullmatch(link):
            return [End("terminal", "the terminal" if writes else "input at the terminal")]
        if files.is_pipe(self._pid, fd, link):
            return [self._pipe(link, fd, writes)]
        if link.startswith("socket:"):
            return [self._socket(link, writes)]
        if "pidfd" in link and (pid := files.process_behind(self._pid, fd)):
            return self._children(pid)
        if link.startswith("/"):
            return [End("file", f'"{link}"', "disk-stalled")]
        library = blocked_library(self._pid, self._thread.tid)
        label = f"an event inside {library}" if library else link.removeprefix("anon_inode:")
        return [End("wake-up", label or "a descriptor", "thread-blocked")]

    def _pipe(self, link: str, fd: int, writes: bool) -> End:
        name = f'FIFO "{link}"' if link.startswith("/") else "a pipe"
        links = self._files.links(self._pid)
        if streams := [stream for number, stream in enumerate(_STREAMS) if links.get(number) == link]:
            name += f" ({', '.join(streams)})"
        end = self._channel(name, link, files.can_read if writes else files.can_write, writes)
        is_fed_from_outside = not end.peer and not any(pid in self._tree.members for pid, _ in end.parties)
        return End("stdin", "input on stdin") if fd == 0 and is_fed_from_outside else end

    def _channel(self, name: str, far_link: str, test: Callable[[str], bool] | None, writes: bool) -> End:
        label, cause = (f"room in {name} that is full", "pipe-full") if writes else (f"data on {name}", "pipe-silent")
        holders, here = self._holders(far_link, test)
        parties = tuple((self._blocked_on(each, far_link) or [(each.pid, each.pid)])[0] for each in holders)
        remark = "The other end is open only in this same process." if here and not holders else ""
        return End("pipe", label, cause, parties, self._pid * here, remark=remark)

    def _socket(self, link: str, writes: bool) -> End:
        socket = self._files.socket(self._pid, link)
        if socket is None:
            return End("socket", "a socket", "socket-silent")
        if socket.listening:
            return End("listener", f"{'a datagram' if socket.protocol == 'udp' else 'a connection'} on {socket.local}")
        return self._unix_socket(socket, writes) if socket.protocol == "unix" else self._connection(socket, writes)

    def _unix_socket(self, socket: Socket, writes: bool) -> End:
        peer = self._files.sockets(self._pid).get(socket.peer)
        if path := socket.local or (peer and peer.local):
            end = self._channel(f'socket "{path}"', f"socket:[{socket.peer}]", None, writes)
            # A server's main thread says nothing about one of its connections.
            server = end.parties[0][0] if end.parties else end.peer
            return replace(end, kind="socket", cause="socket-silent", parties=(), peer=server)
        if not socket.peer:
            return End("socket", "a Unix socket", "socket-silent", remark="Its connection has not been accepted.")
        return self._channel("a pipe (a socket pair)", f"socket:[{socket.peer}]", None, writes)

    def _connection(self, socket: Socket, writes: bool) -> End:
        wanted = "a connection to" if socket.connecting else "room to send to" if writes else "data from"
        end = End("socket", f"{wanted} socket {socket.remote}", "socket-silent")
        port = socket.remote.rpartition(":")[2]
        is_local = socket.remote.startswith(("127.", f"{socket.local.rpartition(':')[0]}:"))
        sockets = self._files.sockets(self._pid).items()
        listeners = (inode for inode, each in sockets if each.listening and each.local.endswith(f":{port}"))
        far = socket.peer or (is_local and next(listeners, 0))
        holders, here = self._holders(f"socket:[{far}]", None) if far else ([], False)
        if not (peer := holders[0] if holders else self._process if here else None):
            return replace(end, is_remote=True)
        who = "this same process" if peer is self._process else f"{peer.name} (pid {peer.pid})"
        remark = f"The peer is {who}{'' if socket.peer else ', which has not accepted the connection'}."
        parties = []
        if peer.pid in self._tree.members:
            callers = self._handlers_calling(peer, socket.remote)
            is_caller = (self._pid, self._thread.tid) in callers
            parties = self._blocked_on(peer, f"socket:[{socket.peer}]") or ([] if is_caller else callers)
            if is_caller and not socket.peer:
                remark = "The peer is the server that this very thread runs, so it cannot be accepted."
        return replace(end, parties=tuple(parties), peer=peer.pid, remark=remark)

    def _handlers_calling(self, server: Observed, address: str) -> list[ThreadId]:
        """A server's threads that wait for that server itself. For any other silence the client is named."""
        callers = []
        for thread in server.threads.values():
            calls_it = any(each.remote == address for each in self._sockets_of(server, thread))
            if calls_it and (stack := server.stack(thread, self._now)):
                callers += [(server.pid, thread.tid)] * any(
                    each.file.endswith("/socketserver.py") for each in stack.frames
                )
        return callers

    def _sockets_of(self, process: Observed, thread: Thread) -> list[Socket]:
        links = (procfs.link(process.pid, f"fd/{fd}") for fd, _ in thread.call.descriptors)
        return [socket for link in links if (socket := self._files.socket(process.pid, link))]

    def _listeners(self) -> list[End]:
        sockets = (
            each for thread in self._process.threads.values() for each in self._sockets_of(self._process, thread)
        )
        return [End("listener", each.local) for each in sockets if each.listening][:1]

    def _file_lock(self, path: str, test: Callable[[str], bool] = files.has_lock) -> End:
        holders, here = self._holders(path, test)
        remark = "Its holder cannot be seen: it may be another user's process, or on another host."
        remark = "" if holders else "This same process holds it, through another descriptor." if here else remark
        parties = tuple((each.pid, each.pid) for each in holders)
        return End(
            "file-lock", f'the lock on file "{path}"', "file-lock-held", parties, self._pid * here, remark=remark
        )

    def _retried_lock(self, anywhere: bool) -> list[End]:
        """SQLite and lock libraries do not block: they try, sleep and try again. The latter close the file between."""
        pids = [self._pid, *(self._tree.members if anywhere else ())]
        paths = dict.fromkeys(path for pid in pids for path in self._files.regular_files(pid))
        ends = (self._file_lock(path, files.has_write_lock) for path in paths)
        return [end for end in ends if end.parties or (anywhere and end.peer)][:1]

    def _children(self, pid: int) -> list[End]:
        children = [each for each in self._tree.members.values() if each.parent == self._pid and each.role != "service"]
        chosen = [each for each in children if pid in (each.pid, each.thread(each.pid).own_id)] or children
        return [
            End("child", f"child process {each.name} (pid {each.pid})", parties=((each.pid, each.pid),))
            for each in chosen
        ]

    def _mutex(self, address: int) -> list[End]:
        """A contended glibc mutex reads 2, and keeps its owner two words on."""
        state, _, owner = memory.unpack(self._pid, address, "iii") or (0, 0, 0)
        if state != 2 or not 1 < owner < 1 << 22:
            return []
        owners = tuple((self._pid, each.tid) for each in self._process.threads.values() if each.own_id == owner)
        remark = "" if owners else f"Its owner, thread {owner}, has ended or was left behind by a fork."
        return [End("mutex", f"the native mutex at {address:#x}", "mutex-abandoned", owners, remark=remark)]

    def _holders(self, link: str, test: Callable[[str], bool] | None) -> tuple[list[Observed], bool]:
        """The other processes that hold it, and whether this one does. Siblings have mostly just inherited it."""
        members = [each for each in self._tree.members.values() if each is not self._process and each.role != "service"]
        kin = [each.pid for each in members if self._pid == each.parent or each.pid == self._process.parent]
        pids = self._files.holders(kin, link, test) or self._files.holders((each.pid for each in members), link, test)
        if not pids:
            view, strangers = self._tree.strangers(self._pid, self._now)
            pids = [pid for pid in view.holders(strangers, link, test) if pid != self._pid]
        others = [each for pid in dict.fromkeys(pids) if (each := self._tree.members.get(pid) or self._tree.find(pid))]
        for each in others:
            if not each.name:
                each.read(self._now, self._files)
        return others, bool(self._files.holders([self._pid], link, test))

    def _blocked_on(self, process: Observed, link: str) -> list[ThreadId]:
        """For a socket. Which thread would use a pipe is not known."""
        links = self._files.links(process.pid) if link.startswith("socket:") else {}
        threads = process.threads.values()
        return [
            (process.pid, each.tid) for each in threads if [links.get(fd) for fd, _ in each.call.descriptors] == [link]
        ]
