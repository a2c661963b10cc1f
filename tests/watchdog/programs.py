"""Jobs for the daemon's tests. A line on stdin lets each go on."""

PRELUDE = """
    import os, signal, sys, threading, time
    import hangsafe as hs
    batch = hs.engine.Var("batch")
"""
IDLE = f"""{PRELUDE}
    hs.engine.push(lambda: print("ready", os.getpid()))
    sys.stdin.readline()
"""
STALL = f"""{PRELUDE}
    def fetch(done):
        threading.Thread(target=lambda: (print("ready", os.getpid()), sys.stdin.readline(), done())).start()
    hs.engine.push_async(fetch, writes=[batch], name="fetch")
    batch.wait()
    print("went on")
    sys.stdin.readline()
"""
DEADLOCK = f"""{PRELUDE}
    stats = hs.engine.Lock("stats")
    def decode():
        with stats:
            pass
    print("ready", os.getpid())
    sys.stdin.readline()
    with stats:
        hs.engine.push(decode, writes=[batch], name="decode")
        batch.wait()
"""
