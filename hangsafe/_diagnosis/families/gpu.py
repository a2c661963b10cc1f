"""Causes and words for streams, host callbacks and driver calls."""

from __future__ import annotations

from ..blame import MAX_SITES
from ..graph import Node
from ..hang import Hang
from ..rule import IF_EXPECTED, Rule, cycle_through, roots_of
from ..sites import Site
from ..streams import BLOCKING_LAUNCH, TEARDOWN, Position
from ..vocabulary import Relation, awaited, label, listed

RELATIONS = {
    ("stream", "callback"): Relation("is held up by"),
    ("callback", "thread"): Relation("running on", clause=True),
    ("callback", "gil"): Relation("cannot start without"),
}
LABELS = {"callback": 'host callback "{name}"'}
WAITS = {"driver": 'the CUDA call "{name}"', "gpu-sync": "the GPU in {name}"}

# By the name of a driver wait: why that call blocks, and what to do.
_FULL_QUEUE = "A launch blocks once the launch queue is full", "release it before launching more"
_BLOCKING_CALLS = {
    "cudaFree": ("Freeing GPU memory waits for every running kernel", "release it before freeing memory"),
    "module load": (
        "A kernel's first launch loads its module, which waits for every running kernel",
        "run each kernel once beforehand",
    ),
    "module unload": ("Unloading a module waits for every running kernel", "release it before that"),
    "kernel launch": _FULL_QUEUE,
    "graph launch": _FULL_QUEUE,
}
_ANY_CALL = (
    "A sync, a free, a first launch, a copy to pageable memory and a full launch queue all wait for running kernels",
    "release it before making that call",
)


def _stuck_stream(hang: Hang) -> Node | None:
    streams = roots_of(hang, "stream") if hang.verdict == "stalled" and not hang.is_cycle else []
    return min(streams, key=lambda stream: not (stream.stream_op or "position" in stream.facts), default=None)


def _driver_caller(hang: Hang) -> Node | None:
    """The thread whose call into CUDA is behind the stuck stream."""
    if _stuck_stream(hang) is None:
        return None
    callers = [
        (_BLOCKING_CALLS.get(node.wait["name"]) is _FULL_QUEUE, node)
        for node in hang.reached
        if node.wait and node.wait["kind"] == "driver" and hang.graph.blockers(node)
    ]
    # A free or a module load blocks other threads' launches too, so a launch is the last suspect.
    return min(callers, key=lambda pair: pair[0])[1] if callers else None


def _position(stream: Node) -> str:
    """Where a stream has stopped, by the last marker that the GPU wrote."""
    if "position" in stream.facts:
        return str(stream.facts["position"])
    data = stream.data.get("stream")
    if not data or not stream.stream_op:
        return "in a library call or a copy, which write no marker"
    text = f'in op "{stream.stream_op[0]}", launched at {stream.site}'
    if data["graph_op"] and data["op"]:
        text += f", inside the {data['op'][0]} at {Site(*data['op'][1:], function='')}"
    return text


def _check(stream: Node) -> str:
    endless = "for an endless loop, or a wait on a value that is never written."
    if isinstance(position := stream.facts.get("position"), Position):
        return f"check {position.suspects} {endless}"
    if stream.stream_op:
        unmarked = "cuDNN and cuBLAS write no marker, so a call to them just after it shows under its name."
        return f"check the op at {stream.site} {endless} {unmarked}"
    return (
        "check the cuDNN and cuBLAS calls since the stream's last sync, and any work launched on it outside "
        "`hs.cuda.op`."
    )


def _stream_words(hang: Hang) -> dict[str, object]:
    stream = _stuck_stream(hang)
    assert stream
    words: dict[str, object] = {"stream": label(stream), "position": _position(stream), "check": _check(stream)}
    if (caller := _driver_caller(hang)) and caller.wait:
        words["reason"], words["remedy"] = _BLOCKING_CALLS.get(caller.wait["name"], _ANY_CALL)
        words["call"] = caller.site or "that line"
    return words


def _lines_of(*nodes: Node | None) -> list[Site]:
    sites: list[Site | None] = []
    for node in filter(None, nodes):
        sites += position.sites if isinstance(position := node.facts.get("position"), Position) else [node.site]
    return list({(site.file, site.line): site for site in sites if site and site.is_users}.values())[:MAX_SITES]


def _blocking_launcher(hang: Hang) -> Node | None:
    callers = (node for node in hang.reached if node.wait and node.wait["name"] == BLOCKING_LAUNCH)
    return next(callers, None) if _stuck_stream(hang) else None


def _held_by_graph(hang: Hang) -> tuple[Node, Node] | None:
    """A thread that is destroying its communicators, and a collective that a graph of its process still holds."""
    enders = [node for node in hang.roots if node.wait and node.wait["name"] == TEARDOWN and hang.verdict == "stalled"]
    held = [node for node in hang.graph.nodes.values() if node.kind == "held-by-graph"] if enders else []
    return next(((ender, node) for ender in enders for node in held if node.pid == ender.pid), None)


def _held_at(hang: Hang) -> Site | None:
    pair = _held_by_graph(hang)
    return Site(*site) if pair and (site := pair[1].data.get("site")) else None


def _held_words(hang: Hang) -> dict[str, object]:
    pair = _held_by_graph(hang)
    assert pair
    return {"collective": pair[1].name, "captured": _held_at(hang) or "a line that is not known"}


def _held_sites(hang: Hang) -> list[Site]:
    pair, captured = _held_by_graph(hang), _held_at(hang)
    return [*_lines_of(pair and pair[0]), *([captured] if captured and captured.is_users else [])]


def _before_a_callback(hang: Hang) -> Node | None:
    """A stopped stream with a host function in its queue, in a process whose wait nothing else is seen to end."""
    pids = {root.pid for root in hang.roots if root.facts.get("is_open") or root.facts.get("outside") == "poll-loop"}
    streams = (each for each in hang.standing_streams if each.pid in pids and not hang.graph.blockers(each))
    stopped = (each for each in streams if each.facts["position"].callback and each.data["detail"].startswith("busy"))
    return next(stopped, None) if hang.verdict == "stalled" else None


def _queued_words(hang: Hang) -> dict[str, object]:
    stream = _before_a_callback(hang)
    assert stream
    queued = stream.facts["position"].callback.where or "earlier"
    return {"stream": label(stream), "position": _position(stream), "check": _check(stream), "queued": queued}


def _callback_before(hang: Hang, kind: str) -> tuple[Node, Node] | None:
    """A host callback in the hang, with the node of this kind that it waits for."""
    for callback in (node for node in hang.reached if node.kind == "callback" and hang.verdict != "slow"):
        # The recorder sees a callback start on the driver's thread, and only then does that thread wait for the GIL.
        running = hang.graph.blockers(callback)
        for blocker in [
            *running,
            *(each for thread in running for each in hang.graph.blockers(thread) if kind == "gil"),
        ]:
            if blocker.kind == kind:
                return callback, blocker
    return None


def _stream_of(hang: Hang, callback: Node) -> Node | None:
    streams = (node for node in hang.reached if node.kind == "stream")
    return next((stream for stream in streams if callback in hang.graph.blockers(stream)), None)


def _gil_holder(hang: Hang) -> Node | None:
    pair = _callback_before(hang, "gil")
    return next(iter(hang.graph.blockers(pair[1])), None) if pair else None


def _gil_words(hang: Hang) -> dict[str, object]:
    pair, holder = _callback_before(hang, "gil"), _gil_holder(hang)
    assert pair and holder
    return {"callback": label(pair[0]), "holder": label(holder), "call": holder.site or "the top of its stack"}


def _gil_sites(hang: Hang) -> list[Site]:
    pair = _callback_before(hang, "gil")
    return _lines_of(_gil_holder(hang), pair and _stream_of(hang, pair[0]))


def _cycle_words(hang: Hang) -> dict[str, object]:
    clauses = []
    for callback in roots_of(hang, "callback"):
        clauses += [f"{label(callback)} waits for {awaited(hang.graph, on)}" for on in hang.graph.blockers(callback)]
    for lock in roots_of(hang, "lock"):
        clauses += [f"{label(holder)} holds {label(lock)}" for holder in hang.graph.blockers(lock)]
    return {"cycle": listed(clauses)}


def _running_callback(hang: Hang) -> Node | None:
    pair = _callback_before(hang, "thread")
    return pair[0] if pair and pair[1] in hang.roots else None


def _running_sites(hang: Hang) -> list[Site]:
    callback = _running_callback(hang)
    assert callback
    return _lines_of(*hang.graph.blockers(callback), _stream_of(hang, callback))


def _running_words(hang: Hang) -> dict[str, object]:
    callback = _running_callback(hang)
    assert callback
    return {"callback": label(callback)}


_HAND_OVER = "do not wait in a host callback: have it hand its work to another thread."
_STOPPED = "{stream} has stopped {position}; a very long kernel looks the same."

CAUSES = [
    Rule(
        "callback-needs-gil",
        lambda hang: _gil_holder(hang) is not None,
        "The stream is held up by {callback}, which needs the GIL, and {holder} keeps the GIL.",
        "release the GIL around the blocking call at {call}, or sync before it with a call that does, such as "
        "`hs.cuda.synchronize()`.",
        _gil_words,
        _gil_sites,
    ),
    Rule(
        "callback-cycle",
        cycle_through("callback"),
        "A stream cannot go on until its callback returns, and the waits form a cycle: {cycle}.",
        _HAND_OVER,
        _cycle_words,
    ),
    Rule(
        "callback-stalled",
        lambda hang: _running_callback(hang) is not None,
        "The stream is held up by {callback}{at}; no progress was seen, though a poll that would have ended looks "
        "the same.",
        _HAND_OVER,
        _running_words,
        _running_sites,
    ),
    Rule(
        "communicator-in-graph",
        lambda hang: _held_by_graph(hang) is not None,
        "NCCL cannot destroy a communicator while a CUDA graph holds one of its collectives, and a graph still holds "
        "the {collective} that was captured at {captured}.",
        "delete or reset every such graph before {site}.",
        _held_words,
        _held_sites,
    ),
    Rule(
        "launch-blocking",
        lambda hang: _blocking_launcher(hang) is not None,
        "CUDA_LAUNCH_BLOCKING=1 is set, so a launch blocks until its kernel ends, and " + _STOPPED,
        "if that kernel waits for something that the host does later, such as another launch, unset "
        "CUDA_LAUNCH_BLOCKING. Otherwise {check}",
        _stream_words,
        lambda hang: _lines_of(_stuck_stream(hang)),
    ),
    Rule(
        "driver-blocked",
        lambda hang: _driver_caller(hang) is not None,
        "{reason}, and " + _STOPPED,
        "if that op waits for something that the host does after {call}, {remedy}. Otherwise {check}",
        _stream_words,
        lambda hang: _lines_of(_stuck_stream(hang), _driver_caller(hang)),
    ),
    Rule(
        "stream-stalled",
        lambda hang: _stuck_stream(hang) is not None,
        "The GPU's " + _STOPPED,
        "{check}" + IF_EXPECTED,
        _stream_words,
        lambda hang: _lines_of(*sorted(roots_of(hang, "stream"), key=lambda root: root is not _stuck_stream(hang))),
    ),
    Rule(
        "callback-behind-kernel",
        lambda hang: _before_a_callback(hang) is not None,
        "The host function that was queued {queued} may be meant to end that wait, but before it " + _STOPPED,
        "{check}" + IF_EXPECTED,
        _queued_words,
        lambda hang: _lines_of(_before_a_callback(hang), hang.waiters[0]),
    ),
]
