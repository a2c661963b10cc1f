"""Takes the command's instructions, and begins a run, or serves many by forking.

The folder holds `setup`, the `modules` to import ahead, and each run's `plan`. All are marshalled.
"""

from __future__ import annotations

import atexit
import marshal
import os

from hangsafe._explore import FOLDER_VARIABLE, hooks, serving, survey
from hangsafe._explore import _scheduler as scheduler
from hangsafe._explore.owners import Owners
from hangsafe._record.agent.imports import when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_folder = ""
begins_at_test = False  # If so, pytest's plugin calls `begin`.


def with_interpreter() -> None:
    global _folder, begins_at_test
    _folder = os.environ.pop(FOLDER_VARIABLE)  # The program's children are not under control.
    setup = _load("setup")
    if not _create("claimed"):
        if setup["socket"] is None:
            return
        _create("crowded")  # Two servers would answer on one socket.
        os._exit(2)
    for number, given in setup["streams"].items():
        os.dup2(given, number)
        os.close(given)
    hooks.install()
    atexit.register(_finish)  # Before the program's handlers, so that it runs after them.
    scheduler.intercept(os._exit, _finish)
    if not (begins_at_test := setup["begins_at_test"]):
        begin()


def begin() -> None:
    """If this process is to serve runs, this returns once in each of its children."""
    setup = _load("setup")
    if setup["socket"] is not None:
        serving.serve(setup["socket"], lambda: _load("modules"))
    plan = _load("plan")
    owners = Owners(plan["near_files"])
    if plan["surveys"]:
        survey.begin(os.path.join(_folder, "survey"), owners)
    with open(os.path.join(_folder, "pid"), "w") as file:
        file.write(str(os.getpid()))

    seed = plan["seed"] % 2**32
    when_imported("random", lambda random: random.seed(seed))
    when_imported("numpy.random", lambda random: random.seed(seed))
    scheduler.begin(plan, owners.of)


def _finish(*args: object) -> object:
    if scheduler.is_controlled():
        survey.end()
        scheduler.finish()
        serving.spare_inherited_modules()
    return NotImplemented


def _create(name: str) -> bool:
    try:
        os.mkdir(os.path.join(_folder, name))
    except FileExistsError:
        return False
    return True


def _load(name: str) -> Any:
    with open(os.path.join(_folder, name), "rb") as file:
        return marshal.load(file)
