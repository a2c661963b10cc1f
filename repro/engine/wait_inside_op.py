"""An op waits for a var whose writer is queued behind that op."""

# repro expect: deadlock wait-cycle
# repro says: "augment"

import threading

import hangsafe as hs

batch = hs.engine.Var("batch")
both_pushed = threading.Event()


def decode():
    both_pushed.wait()
    batch_size.wait()  # blamed


batch_size = hs.engine.Var("batch size")
hs.engine.push(decode, writes=[batch])
hs.engine.push(lambda: None, reads=[batch], writes=[batch_size], name="augment")  # blamed
both_pushed.set()
batch.wait()
