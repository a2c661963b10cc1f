"""The script has ended, but an op still waits for its next item."""

# repro expect: deadlock queue-cycle
# repro says: exit

import hangsafe as hs

records = hs.engine.Queue(name="records", producers=1)


def write_log():
    while True:
        records.get()  # blamed


records.put("epoch 1")
hs.engine.push(write_log)
# The queue is never closed, and the interpreter's exit waits for the op.
