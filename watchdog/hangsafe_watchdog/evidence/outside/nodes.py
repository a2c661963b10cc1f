"""Graph nodes for what no journal records. Their ids are the same on every look, as the judge needs."""

from __future__ import annotations

import hashlib

from hangsafe._diagnosis.graph import Graph, Node


def new_node(graph: Graph, pid: int, kind: str, name: str, *identity: object) -> Node:
    """The node with this kind and identity, which is added if the graph lacks it."""
    digest = hashlib.blake2b(repr((kind, *identity)).encode(), digest_size=8).digest()
    number = int.from_bytes(digest, "little") >> 1
    if number not in graph.nodes:
        graph.add(pid, [{"id": number, "kind": kind, "name": name, "targets": [], "provable": False}])
    return graph.nodes[number]


def thread_node(graph: Graph, pid: int, tid: int) -> Node:
    """The journal's node for that thread if there is one, else a node that outside evidence will fill in."""
    for node in graph.nodes.values():
        if node.pid == pid and node.kind == "thread" and node.data.get("tid") == tid and not node.gone:
            return node
    node = new_node(graph, pid, "thread", "MainThread" if tid == pid else f"thread {tid}", pid, tid)
    node.data["tid"] = tid
    return node
