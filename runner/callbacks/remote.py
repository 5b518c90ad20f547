"""Carries the calls to the callbacks of `runner.train` from the training process to its caller."""

import contextlib
import os
from multiprocessing.connection import Connection
from typing import Any

from runner.callbacks.calling import Callbacks
from runner.interface.callback import Callback, Outcome, RunInfo

# The environment variable that tells the training process its end of the connection.
CALLER = "RUNNER_CALLER"


class Caller(Callback):
    """In the training process. It waits for each answer, so that a stop comes at the same step every time."""

    __name__ = "given to runner.train"

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._connection = Connection(descriptor)

    def on_start(self, run: RunInfo) -> None:
        self._ask("start", run)

    def on_line(self, line: dict[str, Any]) -> bool:
        return bool(self._ask("show", line))

    def on_end(self, outcome: Outcome) -> None:
        self._ask("end", outcome)

    def _ask(self, method: str, argument: Any) -> Any:
        try:
            self._connection.send((method, argument))
            return self._connection.recv()
        except (EOFError, OSError):  # The caller is gone, and this process is about to be told to stop.
            return None


def answer(connection: Connection, callbacks: Callbacks) -> bool:
    """In the caller: answers one call. Returns False once the training process is gone."""
    try:
        method, argument = connection.recv()
    except (EOFError, OSError):
        return False
    result = getattr(callbacks, method)(argument)
    with contextlib.suppress(OSError):
        connection.send(result)
    return True
