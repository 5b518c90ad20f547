"""Graphs of gradients that a loop carries from one iteration into a later one, as REINFORCE does. None can be saved."""

import time
from collections.abc import Callable, Iterable
from typing import Any

from runner.backends import lookup

_ITERATIONS_TO_FIND_OUT = 1024
_SECONDS_TO_WAIT = 20


class Graphs:
    """Finds out whether the loop does so. If it does, a save waits until a backward pass has used the graphs up.

    `tensors` gives those that the loop holds now.

    Attributes:
        need_a_save: They have just been found to be carried, so the saves so far may lack one.
        has_missed_one: Whether a gradient has reached a tensor whose graph was lost in the resume.
    """

    def __init__(self, tensors: Callable[[], Iterable[Any]], *, are_carried: bool) -> None:
        self.are_carried = are_carried
        self.need_a_save = self.has_missed_one = self._were_just_used = False
        self._tensors, self._iterations = tensors, 0
        self._waits_until: float | None = None

    @property
    def needs_every_iteration(self) -> bool:
        return bool(self._waits_until) or (not self.are_carried and self._iterations <= _ITERATIONS_TO_FIND_OUT)

    def guard(self, without_graph: Iterable[Any]) -> None:
        for tensor in without_graph:
            _on_gradient(tensor, lambda: setattr(self, "has_missed_one", True))

    def before_an_iteration(self) -> None:
        self._were_just_used = False
        self._iterations += 1
        if self.needs_every_iteration and self._iterations.bit_count() == 1:  # Looking for them takes a walk.
            for tensor in self._tensors():
                if (backend := lookup.of_tensor(tensor)) and backend.has_graph(tensor):
                    _on_gradient(tensor, self._note_use)

    def allow_a_save(self) -> bool:
        """Ask at each iteration from when a save is due."""
        if self.are_carried and not self._were_just_used:
            if not self._waits_until:
                self._waits_until, self._iterations = time.monotonic() + _SECONDS_TO_WAIT, 0
            if time.monotonic() < self._waits_until:
                return False
        self._waits_until, self.need_a_save = None, False
        return True

    def _note_use(self) -> None:
        self._were_just_used |= self.needs_every_iteration  # Otherwise it would be old news when it is next read.
        self.need_a_save |= not self.are_carried
        self.are_carried = True


def _on_gradient(tensor: Any, call: Callable[[], object]) -> None:
    backend = lookup.of_tensor(tensor)
    assert backend
    backend.on_gradient(tensor, call)
