"""Native code keeps the GIL and wants a mutex, whose holder wants the GIL."""

# repro expect: stalled gil-cycle
# repro says: GIL

import ctypes
import threading
import time

releases_gil, keeps_gil = ctypes.CDLL(None), ctypes.PyDLL(None)
mutex, locked = ctypes.create_string_buffer(64), threading.Event()


def hold():
    releases_gil.pthread_mutex_lock(mutex)
    locked.set()
    while True:
        time.sleep(0.01)


threading.Thread(target=hold).start()
locked.wait()
keeps_gil.pthread_mutex_lock(mutex)  # blamed
