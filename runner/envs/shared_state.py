"""Keeps the environments of a probe or an evaluation from changing what they share with those of training.

All copies of an environment in one process share its class, and the globals of the user's modules.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

from runner.walk.modules import MODULES
from runner.walk.rollback import Rollback

_Result = TypeVar("_Result")


class SharedState:
    """Without `is_kept`, it undoes nothing.

    Attributes:
        is_used: Whether the environment was seen to change any of it.
        stuck: The names of what was changed and could not be put back, such as an iterator.
    """

    def __init__(self, *, is_kept: bool) -> None:
        self.is_used = False
        self.stuck: list[str] = []
        self.is_kept = is_kept

    @property
    def has_modules(self) -> bool:
        return self.is_kept and bool(MODULES.loaded())

    def first_use(self, play: Callable[[], _Result]) -> tuple[_Result, _Result]:
        """Calls `play` twice. What only the first call changes is kept, since it is set-up, such as loading data."""
        if not self.is_kept:
            return play(), play()
        before = Rollback(MODULES.loaded())
        with before.following_imports():
            first = play()
        between = Rollback(MODULES.loaded())
        second = play()
        changed = between.changed()
        self._note(between.undo(changed))
        before.undo(changed)
        self.is_used |= bool(changed)
        return first, second

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Undoes all that is changed inside `with`."""
        before = Rollback(MODULES.loaded() if self.is_kept else {})
        yield
        self._note(before.undo(before.changed()))

    def _note(self, stuck: list[str]) -> None:
        self.stuck += [name for name in stuck if name not in self.stuck]
