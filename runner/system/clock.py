"""Moves this process's clocks, to show which values depend on them."""

import time
from collections.abc import Callable

# No round number of any unit.
_SECONDS = 1_234_567


def make_movable() -> Callable[[], None]:
    """Returns a function that puts them two weeks ahead. Call it before the code in question is imported."""
    moved = [0]

    def move() -> None:
        moved[0] += _SECONDS

    def ahead(read: Callable[[], float], unit: int) -> Callable[[], float]:
        return lambda: read() + moved[0] * unit

    for name in ("time", "monotonic", "perf_counter", "process_time"):
        setattr(time, name, ahead(getattr(time, name), 1))
        setattr(time, f"{name}_ns", ahead(getattr(time, f"{name}_ns"), 10**9))
    return move
