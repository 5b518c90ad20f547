"""The rules by which older versions played and read environments."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from runner.envs.probe import SharedState

_Result = TypeVar("_Result")


class _NothingKept(SharedState):
    """Probes and evaluations could change what they share with training."""

    has_modules = False

    def first_use(self, play: Callable[[], _Result]) -> tuple[_Result, _Result]:
        return play(), play()

    @contextlib.contextmanager
    def kept(self, also: contextlib.AbstractContextManager[None] | None = None) -> Iterator[None]:
        yield


class Rules(NamedTuple):
    shared_state: type[SharedState] = SharedState
    shaped_key: str = "shaped_return"
    remark: str = ""


RULES = {
    3: Rules(),
    2: Rules(_NothingKept),
    1: Rules(_NothingKept, "return", " As in version 0.1, it is built anew and reseeded every {steps:,} steps."),
}
