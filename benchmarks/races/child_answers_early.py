"""A child's reply is dropped if it comes before the caller has registered for it."""

import subprocess
import sys
import threading

FIXED = "--fixed" in sys.argv
child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
waiting = {}


def read_replies():
    for line in child.stdout:
        if event := waiting.pop(line.strip(), None):
            event.set()


def call(name):
    event = threading.Event()
    if FIXED:
        waiting[name] = event
    child.stdin.write(f"{name}\n")
    if not FIXED:
        waiting[name] = event
    event.wait()


reader = threading.Thread(target=read_replies, name="reader")
reader.start()
call("first")
call("second")
child.stdin.close()
reader.join()
child.wait()
