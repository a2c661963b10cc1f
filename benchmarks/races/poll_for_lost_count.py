"""Two workers count their results with no lock, and the main thread polls for the total."""

import contextlib
import sys
import threading
import time

FIXED = "--fixed" in sys.argv
done = 0
guard = threading.Lock() if FIXED else contextlib.nullcontext()


def work(item):
    global done
    with guard:
        before = done
        print(f"finished item {item}")
        done = before + 1


for item in range(2):
    threading.Thread(target=work, args=(item,)).start()
polls = 0
while done < 2:
    polls += 1
    time.sleep(0.01)
