"""Records the waits of code that knows nothing of hangsafe. `docs/agent.md` says what is seen.

Every watched interpreter loads this package as it starts, so it imports only what is built in or already loaded.
"""


def watch() -> None:
    """Record the standard library's and PyTorch's waits too, as `hangsafe run` does. Calling it again does nothing."""
    from hangsafe.agent import launch, start

    if start.start():
        launch.reach_spawned_children()


def load() -> None:
    """The interpreter's start-up calls this. It never raises."""
    try:
        from hangsafe.agent import start

        start.start_with_interpreter()
    except Exception as error:
        from hangsafe.agent.notices import say_once

        say_once(f"the agent cannot load, so this job is only watched from outside: {error}")
