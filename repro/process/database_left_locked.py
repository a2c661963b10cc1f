"""A process blocks inside a transaction, and SQLite retries behind it."""

# repro expect: stalled file-lock-held
# repro says: runs.db

import multiprocessing
import os
import sqlite3


def record(locked):
    database = sqlite3.connect("runs.db", isolation_level=None)
    database.execute("begin exclusive")
    locked.set()
    open("metrics.fifo").close()  # blamed


if __name__ == "__main__":
    os.mkfifo("metrics.fifo")
    locked = multiprocessing.Event()
    multiprocessing.Process(target=record, args=(locked,)).start()
    locked.wait()
    sqlite3.connect("runs.db", timeout=3600).execute("create table runs (loss)")
