"""The system call that a thread is blocked in, from /proc/PID/task/TID/syscall."""

from __future__ import annotations

import ctypes
import os
import re
import select
import struct
import time

from hangsafe._diagnosis.facts import Call

from .. import procfs
from . import memory

# Calls that take their arguments alike share a name.
# fmt: off
_NUMBERS = {
    "x86_64": {
        "read": (0, 17, 19, 45, 47, 299), "write": (1, 18, 20, 40, 44, 46, 307), "accept": (43, 288), "connect": (42,),
        "poll": (7,), "ppoll": (271,), "select": (23,), "pselect": (270,), "epoll": (232, 281), "epoll2": (441,),
        "nanosleep": (35,), "clock_nanosleep": (230,), "futex": (202,), "wait4": (61,), "waitid": (247,),
        "flock": (73,), "fcntl": (72,), "open": (2,), "openat": (257,), "pause": (34, 128, 130), "restart": (219,),
    },
    "aarch64": {
        "read": (63, 65, 67, 207, 212, 243), "write": (64, 66, 68, 71, 206, 211, 269), "accept": (202, 242),
        "connect": (203,), "ppoll": (73,), "pselect": (72,), "epoll": (22,), "epoll2": (441,), "nanosleep": (101,),
        "clock_nanosleep": (115,), "futex": (98,), "wait4": (260,), "waitid": (95,), "flock": (32,), "fcntl": (25,),
        "openat": (56,), "pause": (133, 137), "restart": (128,),
    },
}
# fmt: on
_NAMES = {number: name for name, numbers in _NUMBERS.get(os.uname().machine, {}).items() for number in numbers}
_MAX_DESCRIPTORS = 1024
_FUTEX_WAIT_BITSET, _FUTEX_COMMAND, _FUTEX_PRIVATE, _FUTEX_CLOCK_REALTIME = 9, 127, 128, 256
_TIMER_ABSTIME = 1
_P_PID = 1
_EPOLL_ENTRY = re.compile(r"tfd:\s*(\d+) events:\s*([0-9a-f]+)")


def call_of(pid: int, tid: int) -> Call | None:
    """None while py-spy has the thread paused, which hides the call."""
    task = f"task/{tid}"
    state = procfs.state_of(tid, procfs.read(pid, f"{task}/stat").rpartition(")")[2][1:2])
    if state == procfs.PAUSED:
        return None
    if state in ("T", "t"):
        return Call("stopped", name="a debugger" if state == "t" else "SIGSTOP")
    if state == "D":
        return Call("disk", name=procfs.read(pid, f"{task}/wchan").strip("0"))
    words = procfs.read(pid, f"{task}/syscall").split()
    if state == "R" or words == ["running"]:
        return Call("running")
    if len(words) < 7:
        return Call("unknown")
    name, arguments = _NAMES.get(int(words[0]), ""), [int(word, 16) for word in words[1:7]]
    if name == "restart":  # after a pause, as by py-spy; the registers still hold the first call's arguments
        inside = procfs.read(pid, f"{task}/wchan")
        guesses = {"futex": "futex", "nanosleep": "clock_nanosleep", "poll": "poll"}
        name = next((call for word, call in guesses.items() if word in inside), "")
    return _decode(pid, name, arguments)


def _decode(pid: int, name: str, arguments: list[int]) -> Call:
    first, second, third, fourth, fifth, _ = arguments
    match name:
        case "read" | "accept" | "write" | "connect":
            return Call("io", ((first, name in ("write", "connect")),))
        case "poll":
            return _poll(_polled(pid, first, second), _milliseconds(third))
        case "ppoll":
            return _poll(_polled(pid, first, second), _seconds(pid, third))
        case "select" | "pselect":
            watched = _selected(pid, first, second, False) + _selected(pid, first, third, True)
            return _poll(watched, _seconds(pid, fifth, 1e-6 if name == "select" else 1e-9))
        case "epoll" | "epoll2":
            entries = _EPOLL_ENTRY.findall(procfs.read(pid, f"fdinfo/{first}"))[:_MAX_DESCRIPTORS]
            watched = [(int(fd), bool(int(events, 16) & select.EPOLLOUT)) for fd, events in entries]
            return _poll(watched, _milliseconds(fourth) if name == "epoll" else _seconds(pid, fourth))
        case "nanosleep":
            return Call("sleep", timeout=_seconds(pid, first))
        case "clock_nanosleep" if second & _TIMER_ABSTIME:
            return Call("sleep", deadline=_deadline(pid, third, realtime=first == time.CLOCK_REALTIME))
        case "clock_nanosleep":
            return Call("sleep", timeout=_seconds(pid, third))
        case "futex" if second & _FUTEX_COMMAND == _FUTEX_WAIT_BITSET:
            deadline = _deadline(pid, fourth, bool(second & _FUTEX_CLOCK_REALTIME))
            return Call("futex", number=first, is_private=bool(second & _FUTEX_PRIVATE), deadline=deadline)
        case "futex":
            return Call("futex", number=first, is_private=bool(second & _FUTEX_PRIVATE), timeout=_seconds(pid, fourth))
        case "wait4":
            return Call("child", number=max(ctypes.c_int(first).value, 0))
        case "waitid":
            return Call("child", number=second if first == _P_PID else 0)
        case "flock" | "fcntl":
            return Call("lock", ((first, True),))
        case "open" | "openat":
            return Call("open", name=memory.text(pid, first if name == "open" else second))
        case "pause":
            return Call("pause")
    return Call("unknown")


def _poll(watched: list[tuple[int, bool]], timeout: float | None) -> Call:
    if watched:
        return Call("poll", tuple(sorted(watched)), timeout=timeout)
    return Call("pause") if timeout is None else Call("sleep", timeout=timeout)


def _polled(pid: int, address: int, count: int) -> list[tuple[int, bool]]:
    data = memory.read(pid, address, 8 * min(count, _MAX_DESCRIPTORS))
    entries = struct.iter_unpack("ihh", data[: len(data) // 8 * 8])
    return [(fd, bool(events & select.POLLOUT)) for fd, events, _ in entries if fd >= 0]


def _selected(pid: int, count: int, address: int, writes: bool) -> list[tuple[int, bool]]:
    count = min(count, _MAX_DESCRIPTORS)
    bits = int.from_bytes(memory.read(pid, address, (count + 7) // 8), "little") if address else 0
    return [(fd, writes) for fd in range(count) if bits >> fd & 1]


def _milliseconds(argument: int) -> float | None:
    value = ctypes.c_int(argument).value
    return value / 1000 if value >= 0 else None


def _seconds(pid: int, address: int, unit: float = 1e-9) -> float | None:
    value = memory.unpack(pid, address, "qq") if address else None
    return value[0] + value[1] * unit if value else None


def _deadline(pid: int, address: int, realtime: bool) -> float | None:
    seconds = _seconds(pid, address)
    return seconds - time.time() + time.monotonic() if realtime and seconds is not None else seconds
