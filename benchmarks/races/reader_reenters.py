"""A reader takes its read lock twice, and a writer that arrives in between has preference."""

import contextlib
import sys
import threading

FIXED = "--fixed" in sys.argv


class SharedLock:
    def __init__(self):
        self.changed, self.readers, self.writers = threading.Condition(), 0, 0

    @contextlib.contextmanager
    def reading(self):
        with self.changed:
            self.changed.wait_for(lambda: not self.writers)
            self.readers += 1
        yield
        with self.changed:
            self.readers -= 1
            self.changed.notify_all()

    @contextlib.contextmanager
    def writing(self):
        with self.changed:
            self.writers += 1
            self.changed.wait_for(lambda: not self.readers)
            yield
            self.writers -= 1
            self.changed.notify_all()


lock, config = SharedLock(), {"rate": 1}


def reload():
    with lock.writing():
        config["rate"] += 1


reloader = threading.Thread(target=reload, name="reloader")
for step in range(300):
    if step == 100:
        reloader.start()
    with lock.reading():
        if step == 250 and not FIXED:
            with lock.reading():
                print(config)
reloader.join()
