"""A module's body joins a thread that imports the same module."""

# repro expect: deadlock import-cycle
# repro says: plugin

import pathlib
import sys
import threading


def load():
    __import__("plugin")  # blamed


def register():
    loader = threading.Thread(target=load)
    loader.start()
    loader.join()  # blamed


pathlib.Path("plugin.py").write_text("import __main__\n__main__.register()\n")
sys.path.insert(0, ".")
__import__("plugin")
