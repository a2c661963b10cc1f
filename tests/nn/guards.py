"""Records a step as `hs.capture` does, to see without a GPU what it declares."""

from hangsafe import recording


class _StandIn(recording.Recording):
    """CPU tensors stand in for a GPU's here, so they may be written."""

    def refuse(self, what, advice):
        if what != "writing to a CPU tensor":
            super().refuse(what, advice)


def record(step, on_gpu=False):
    recorded = _StandIn()
    if on_gpu:
        recorded.note_gpu(object())
    recording.thread.recording = recorded
    try:
        step()
    finally:
        recording.thread.recording = None
    return recorded


def still_holds(recorded):
    """Whether the next call could replay the recorded step."""
    return all(_same(getattr(owner, name), value) for owner, name, value in recorded.guards.values())


def _same(now, then):
    return now is then or (not hasattr(now, "shape") and not hasattr(then, "shape") and now == then)
