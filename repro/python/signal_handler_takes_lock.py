"""A signal handler needs the lock that it interrupted."""

# repro expect: deadlock lock-cycle
# repro says: asks for it again

import signal
import threading

checkpoint = threading.Lock()


def save_and_leave(number, frame):
    with checkpoint:  # blamed
        pass


signal.signal(signal.SIGUSR1, save_and_leave)
with checkpoint:  # blamed
    signal.raise_signal(signal.SIGUSR1)
