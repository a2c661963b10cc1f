"""Records the waits of code that knows nothing of hangsafe. `docs/internals/agent.md` says how.

Every watched interpreter loads this package as it starts, so it imports only what is built in or already loaded.
"""


def watch() -> None:
    """Record the standard library's and PyTorch's waits too, as `hangsafe run` does. Calling it again does nothing."""
    if not _knows_this_python():
        return
    from hangsafe import _native
    from hangsafe._record.agent import launch, start

    if start.start():
        launch.reach_spawned_children()
    _native.need_watchdog()


def _knows_this_python() -> bool:
    """Comes before the native module, which would make a free-threaded Python turn its GIL on."""
    from hangsafe._base import notices, pythons

    if name := pythons.unknown():
        notices.say_once(f"the agent does not know {name}, so this job is only watched from outside.")
    return not name


def _is_watcher() -> bool:
    import os
    import sys

    arguments = sys.orig_argv[1:]
    return "hangsafe_watchdog" in arguments[:3] or "hangsafe" in map(os.path.basename, arguments[:1])


def _is_main_interpreter() -> bool:
    """Importing the native module into a subinterpreter would hang. Only the main one may handle signals."""
    import _signal  # type: ignore[import-not-found]

    try:
        _signal.set_wakeup_fd(_signal.set_wakeup_fd(-1))
    except ValueError:
        return False
    return True


def load() -> None:
    """The interpreter's start-up calls this. It never raises."""
    if not _is_main_interpreter():
        return
    try:
        from hangsafe._base import settings

        if settings.current().watch and not _is_watcher() and _knows_this_python():
            from hangsafe._record.agent import start

            start.start()
    except Exception as error:
        from hangsafe._base.notices import say_once

        say_once(f"the agent cannot load, so this job is only watched from outside: {error}")
