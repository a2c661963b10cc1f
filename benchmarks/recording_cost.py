"""What recording, markers and the daemon add to a ResNet-110 step, switched on and off in alternation.

One process does both, so that plans and memory are the same. Off has no markers, records no launch, and has the daemon
stopped. The job's own watchdog thread runs throughout; its cost is in docs/internals/journal.md.
"""

from __future__ import annotations

import math
import signal
import statistics
import subprocess
import sys
from typing import Any

import contenders

from hangsafe._device import backends
from hangsafe._device.cuda import stream
from hangsafe._device.cuda.stream import Submission


class Unrecorded(Submission):
    """A launch by cuDNN or cuBLAS, whose wait no setting turns off."""

    def __init__(self, stream: Any, op: str) -> None:
        self._stream = stream

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self._stream.launched += 1


def compare(daemon: subprocess.Popen[bytes], captured: bool, pairs: int, steps: int) -> None:
    backend: Any = backends.get("cuda")

    def switch(on: bool) -> None:
        backend.queue().marks_kernels = on
        stream.Submission = Submission if on else Unrecorded
        daemon.send_signal(signal.SIGCONT if on else signal.SIGSTOP)

    runners = {}
    for on in (True, False):
        switch(on)
        runners[on] = contenders.hangsafe("resnet110", captured) if captured or on else runners[True]
        contenders.seconds_for(runners[on], 5)
    ratios = []
    for pair in range(pairs):
        seconds = {}
        for on in (True, False) if pair % 2 else (False, True):
            switch(on)
            contenders.seconds_for(runners[on], 1)  # a daemon that has just been resumed has looks to catch up on
            seconds[on] = contenders.seconds_for(runners[on], steps)
        ratios.append(seconds[True] / seconds[False] - 1)
    ratios.sort()
    margin = round(0.98 * math.sqrt(pairs))  # in ranks, by the sign test
    low, high = ratios[pairs // 2 - margin], ratios[pairs // 2 + margin]
    median = statistics.median(ratios)
    print(f"{'captured' if captured else 'uncaptured'}: {median:+.2%} (95% interval {low:+.2%} to {high:+.2%})")


def main() -> None:
    daemon = subprocess.Popen([sys.executable, "-m", "hangsafe_watchdog", "watchdog", "--listen", "127.0.0.1:0"])
    try:
        compare(daemon, captured=True, pairs=30, steps=25)
        # An uncaptured step is bound by the host, whose speed drifts, so the two of a pair must be close in time.
        compare(daemon, captured=False, pairs=500, steps=1)
    finally:
        daemon.kill()
        daemon.wait()


if __name__ == "__main__":
    main()
