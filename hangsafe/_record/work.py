"""`hs.work`, by which a program marks its own pieces of work."""

from __future__ import annotations

from hangsafe._base import pythons


class work:
    """`with hs.work("request 17"):` marks a piece of work, in a thread or an asyncio task.

    While it is open, whoever runs it is judged as a main thread is. With none open, waiting for more is no stall.
    """

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"work: name must be a str, not {type(name).__name__}")
        self._name = f'work "{name[:40]}"'

    def __enter__(self) -> None:
        self._span = enter_work(self._name) if _IS_RECORDED else None

    def __exit__(self, *error: object) -> None:
        if self._span:
            self._span.leave()


if _IS_RECORDED := not pythons.unknown():
    from hangsafe._record.agent.spans import enter_work
