"""An op blocks in a native call that keeps the GIL.

`ctypes.PyDLL` calls as an extension does that forgets to release it. No Python code can run, in any thread.
"""

# repro expect: stalled gil-held
# repro says: GIL

import ctypes

import hangsafe as hs


def decode():
    ctypes.PyDLL(None).pause()  # blamed


batch = hs.engine.Var("batch")
hs.engine.push(decode, writes=[batch])
batch.wait()
