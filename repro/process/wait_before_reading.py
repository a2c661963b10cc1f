"""A subprocess fills its output pipe while its parent waits for it to exit."""

# repro expect: stalled pipe-cycle
# repro says: full

import subprocess

child = subprocess.Popen(["head", "--bytes=1000000", "/dev/zero"], stdout=subprocess.PIPE)
child.wait()  # blamed
