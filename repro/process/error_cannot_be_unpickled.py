"""A task's exception cannot be rebuilt in the parent, which ends the pool's result thread, as in CPython 103061."""

# repro expect: stalled owner-gone

import multiprocessing


class BadRowError(Exception):
    def __init__(self, row: int, reason: str) -> None:
        super().__init__(f"row {row} is {reason}")


def parse(row: int) -> None:
    raise BadRowError(row, "empty")


if __name__ == "__main__":
    with multiprocessing.Pool(1) as pool:
        pool.map(parse, [7])  # blamed
