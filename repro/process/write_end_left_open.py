"""A read never sees the end of a pipe, as the reader kept its write end."""

# repro expect: stalled pipe-silent
# repro says: this same process

import os
import subprocess

reading, writing = os.pipe()
subprocess.run(["echo", "done"], stdout=writing)
with open(reading) as output:
    output.read()  # blamed
