"""Loads the agent, and then the sitecustomize that this one hides.

`hangsafe run` puts this folder on PYTHONPATH, so any Python may run this file: it keeps to what Python 2 can parse.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))


def _import_package():
    # type: () -> None
    """The job's own hangsafe if it has one, else this one, without putting its neighbours on the path."""
    import _frozen_importlib as machinery
    import _imp
    from _frozen_importlib_external import spec_from_file_location

    if "hangsafe" in sys.modules or machinery._find_spec("hangsafe", None):  # type: ignore[attr-defined]
        return
    if not os.path.exists(os.path.join(_PACKAGE, "_native" + _imp.extension_suffixes()[0])):
        raise ImportError("hangsafe is not installed for " + sys.executable)
    machinery._load(spec_from_file_location("hangsafe", os.path.join(_PACKAGE, "__init__.py")))  # type: ignore[attr-defined]


def _load_agent():
    # type: () -> None
    try:
        if sys.hexversion < 0x030A0000:
            raise ImportError("it needs Python 3.10 or later, unlike " + sys.executable)
        _import_package()
        __import__("hangsafe._record.agent")._record.agent.load()
    except Exception as error:
        notices = {}  # type: dict
        with open(os.path.join(_PACKAGE, "_base", "notices.py")) as source:
            exec(source.read(), notices)
        notices["say_once"]("the agent cannot load, so this job is only watched from outside: " + str(error))


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
if os.environ.get("HANGSAFE_WATCH"):
    _load_agent()

# If there is no other, site.py expects the ImportError.
_this = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
