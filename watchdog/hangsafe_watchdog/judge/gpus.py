"""The waits for a recorded stream that are not a call into CUDA, and what a stream may be waiting for unseen."""

from __future__ import annotations

from hangsafe._base import marks
from hangsafe._diagnosis.graph import Node

from .progress import Thread
from .scene import Scene


def polled_streams(scene: Scene, thread: Thread) -> list[Node]:
    """Those that a thread keeps asking about, in a loop that is not seen to get anywhere else."""
    streams = [each for each in thread.process.streams if thread.node and each.poller == thread.node.id]
    only_polls = thread.repeats and not (thread.turn and thread.turn.state == marks.MOVED)
    return scene.graph.find(each.node for each in streams if each.spins or only_polls)


def streams_working_for(scene: Scene, thread: Thread) -> list[Node]:
    """For one that is blocked in native code. Under JAX and in a backward pass, a library's threads launch its work."""
    others = {each.node.id for each in thread.process.threads.values() if each is not thread and each.node}
    users = {node.id for node in scene.graph.find(others) if not node.name.startswith("thread-")}
    return scene.graph.find(each.node for each in thread.process.streams if each.launcher not in users)


def allow_for_peers(scene: Scene, stream: Node) -> None:
    """A kernel may be waiting for another process's, as NVSHMEM's and a server's own all-reduce do."""
    job = scene.job
    if job.processes.get(stream.pid) is None or scene.graph.blockers(stream) or not stream.data.get("detail"):
        return
    ranks = {lead.process for lead in job.leads if lead.process.sample.rank}
    for peer in (each for each in job.members if each.pid != stream.pid and (each.uses_gpu or each in ranks)):
        scene.count(stream, max(peer.main.moved_at, peer.finished_at))
        if peer.main.pause and peer.main.is_pending(scene.now):
            scene.excuse(stream, f"Its kernel may be waiting for pid {peer.pid}, which is pausing.")


def streams_in_nccl(scene: Scene, pid: int) -> list[Node]:
    """Those that stand in one of NCCL's kernels, with no record of which collective that is."""
    graph = scene.graph
    launches = (node for node in graph.nodes.values() if node.kind == "launch" and node.pid == pid)
    streams = (stream for node in launches if node.name.startswith("nccl") for stream in graph.blockers(node))
    return [stream for stream in dict.fromkeys(streams) if not graph.blockers(stream)]
