"""Which Pythons the agent and the explorer can see into. CMakeLists.txt builds them for the same."""

import sys

NEWEST = (3, 15)


def unknown() -> str:
    """This Python's name if it is not one of those, else nothing."""
    is_free_threaded = "t" in sys.abiflags
    if sys.version_info[:2] <= NEWEST and not is_free_threaded:
        return ""
    return f"{'free-threaded ' * is_free_threaded}Python {sys.version_info[0]}.{sys.version_info[1]}"
