"""The words for each kind of node, edge and wait. `families/` adds rows, and the rest get plain defaults."""

from __future__ import annotations

from dataclasses import dataclass

from .graph import Graph, Node


@dataclass(frozen=True)
class Relation:
    phrase: str
    clause: bool = False  # continues the line that named its subject: 'lock "stats", held by MainThread'
    shares_blame: bool = False  # when the target is at fault, the subject's line matters too
    same: bool = False  # the subject only stands for the target, as a thread's end does for the thread


# By node kind. The default reads: lock "stats".
LABELS = {"thread": "{name}", "process": "process {name}", "gil": "the GIL"}

# By node kind, for one that has no name. The default reads: an unnamed lock.
UNNAMED: dict[str, str] = {}

# By the kinds at an edge's two ends. The default is "waits for".
RELATIONS = {
    ("var", "op"): Relation("is in use by"),
    ("op", "op"): Relation("is queued behind"),
    ("op", "pool"): Relation("needs a free worker of"),
    ("op", "thread"): Relation("running on", clause=True, shares_blame=True),
    ("pool", "thread"): Relation("needs to get back"),
    ("lock", "thread"): Relation("held by", clause=True, shares_blame=True),
    ("gil", "thread"): Relation("held by", clause=True),
    ("barrier", "thread"): Relation("not yet reached by", clause=True),
    ("queue", "thread"): Relation("served by", clause=True),
}

# By the subject's kind, where its targets are a guess. The default is "is probably up to".
GUESSES = {"queue": Relation("probably served by", clause=True)}

# By wait kind, what a thread waits for where its targets would not say it well.
WAITS = {
    "wait_all": "all pending ops",
    "exit": "pending ops at interpreter exit",
    "backpressure": "room to push another op",
}

# What a root blocker is doing, by its excuse or else its state.
DOINGS = {
    "work": "is working",
    "sleep": "is sleeping",
    "terminal": "is waiting for input at the terminal",
    "awaiting-done": "has not called done()",
}


def label(node: Node) -> str:
    if "label" in node.facts:
        return node.facts["label"]
    if node.alias:
        return node.alias
    if not node.name:
        return UNNAMED.get(node.kind, f"an unnamed {node.kind}")
    return LABELS.get(node.kind, '{kind} "{name}"').format(kind=node.kind, name=node.name)


def opening_label(node: Node) -> str:
    """To begin a sentence with. A name that the job chose keeps its case."""
    text = label(node)
    if node.kind == "thread" and node.name and text.startswith(node.name) and text[0].islower():
        noun = "Process" if node.data.get("tid") == node.pid else "Thread"
        if not text.startswith(noun.lower()):
            return f"{noun} {text}"
    return text[:1].upper() + text[1:]


def relation(subject: Node, target: Node) -> Relation:
    if subject.is_guess:
        return GUESSES.get(subject.kind, Relation("is probably up to"))
    return RELATIONS.get((subject.kind, target.kind), Relation("waits for"))


def awaited(graph: Graph, node: Node) -> str:
    """What the node waits for, as a noun."""
    if "awaited" in node.facts:
        return node.facts["awaited"]
    if node.wait and node.wait["kind"] in WAITS:
        return WAITS[node.wait["kind"]].format(name=node.wait["name"]).strip()
    if blockers := graph.blockers(node):
        return listed([label(blocker) for blocker in blockers])
    if node.wait and node.wait["name"]:
        return f'{node.wait["kind"]} "{node.wait["name"]}"'
    return f"an unnamed {node.wait['kind']}" if node.wait else "something unrecorded"


def doing(graph: Graph, root: Node, verdict: str) -> str:
    """What a root blocker is doing, as a predicate."""
    if "doing" in root.facts:
        return root.facts["doing"]
    if root.gone:
        return "is gone"
    if root.excuse == "work" and root.data.get("detail"):
        return f"is working on {root.data['detail']}"
    if phrase := DOINGS.get(root.excuse or root.data.get("state", "")):
        return phrase
    if root.wait:
        return f"waits for {awaited(graph, root)}"
    moving = "is making progress" if verdict == "slow" else "is not moving"
    return f'{moving}; the last op that it started is "{root.stream_op[0]}"' if root.stream_op else moving


def listed(phrases: list[str], limit: int = 3) -> str:
    """'a', 'a and b', or 'a, b, c and 7 more'."""
    phrases = list(dict.fromkeys(phrases))
    if len(phrases) > limit + 1:
        phrases = [*phrases[:limit], f"{len(phrases) - limit} more"]
    return " and ".join(filter(None, [", ".join(phrases[:-1]), *phrases[-1:]]))


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds:.2f} s"
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 600:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
