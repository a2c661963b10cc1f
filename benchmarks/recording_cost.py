"""What recording, markers and the daemon add to a ResNet-110 step, switched on and off in alternation.

One process does both, so that plans and memory are the same. Off is what HANGSAFE_MARKERS=0 gives, with the daemon
stopped. The job's own watchdog thread runs throughout; its cost is in docs/journal.md.
"""

from __future__ import annotations

import signal
import statistics
import subprocess
import sys
from typing import Any

import contenders

from hangsafe import backends

PAIRS = 25


def compare(daemon: subprocess.Popen[bytes], captured: bool, steps: int) -> None:
    backend: Any = backends.get("cuda")

    def switch(on: bool) -> None:
        backend.queue().marks_kernels = on
        daemon.send_signal(signal.SIGCONT if on else signal.SIGSTOP)

    runners = {}
    for on in (True, False):
        switch(on)
        runners[on] = contenders.hangsafe("resnet110", captured) if captured or on else runners[True]
        contenders.seconds_for(runners[on], 5)
    ratios = []
    for pair in range(PAIRS):
        seconds = {}
        for on in (True, False) if pair % 2 else (False, True):
            switch(on)
            seconds[on] = contenders.seconds_for(runners[on], steps)
        ratios.append(seconds[True] / seconds[False] - 1)
    low, median, high = statistics.quantiles(ratios)
    print(f"{'captured' if captured else 'uncaptured'}: {median:+.2%} (quartiles {low:+.2%} to {high:+.2%})")


def main() -> None:
    daemon = subprocess.Popen([sys.executable, "-m", "hangsafe_watchdog", "watchdog", "--listen", "127.0.0.1:0"])
    try:
        compare(daemon, captured=True, steps=25)
        compare(daemon, captured=False, steps=3)
    finally:
        daemon.kill()
        daemon.wait()


if __name__ == "__main__":
    main()
