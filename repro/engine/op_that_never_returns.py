"""An op is blocked in a native call that nothing will end."""

# repro expect: stalled op-stalled
# repro says: "download"

import signal

import hangsafe as hs


def download():
    signal.pause()


archive = hs.engine.Var("archive")
hs.engine.push(download, writes=[archive])  # blamed
archive.wait()
