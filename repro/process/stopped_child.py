"""A subprocess has been stopped, and its parent waits for it."""

# repro expect: stalled process-stopped
# repro says: SIGSTOP

import signal
import subprocess

child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
child.send_signal(signal.SIGSTOP)
child.communicate()  # blamed
