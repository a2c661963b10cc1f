"""An op is idle while a compiler works in a child process."""

# repro expect: healthy
# repro stall-after: 1

import subprocess
import sys

import hangsafe as hs

COMPILER = """
import time
end = time.monotonic() + 2.5
while time.monotonic() < end:
    compile("y = x * 2 + 1\\n" * 1000, "kernel", "exec")
"""

kernel = hs.engine.Var("kernel")
hs.engine.push(lambda: subprocess.run([sys.executable, "-c", COMPILER], check=True), writes=[kernel], name="compile")
kernel.wait()
