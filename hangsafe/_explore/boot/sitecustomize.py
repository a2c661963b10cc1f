"""Puts the interpreter under the scheduler, after running the sitecustomize that this one hides."""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))

sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
_this = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError:
    sys.modules["sitecustomize"] = _this

# A replay starts the program through `hangsafe run`, which is a Python too.
if "_HANGSAFE_EXPLORE" in os.environ and sys.orig_argv[1:3] != ["-m", "hangsafe_watchdog"]:
    try:
        from hangsafe._base import pythons

        if name := pythons.unknown():
            sys.stderr.write(f"hangsafe cannot schedule the threads of {name}\n")
            os._exit(2)
        from hangsafe._explore import start
    except ImportError as error:
        sys.stderr.write(f"hangsafe is not installed for {sys.executable}: {error}\n")
        os._exit(2)
    start.with_interpreter()
