"""A worker spins for a flag that a late reset clears again."""

import sys
import threading

FIXED = "--fixed" in sys.argv


class Stage:
    def __init__(self):
        self.go = False

    def run(self):
        if not FIXED:
            self.go = False
        while not self.go:
            pass


stage = Stage()
worker = threading.Thread(target=stage.run, name="stage")
worker.start()
sum(range(1000))
stage.go = True
worker.join()
