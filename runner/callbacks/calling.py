"""Calls callbacks so that they cannot change training, and so that their failures do not end it.

Those of `runner.train` run in its caller, to which the training process sends each call.
"""

import collections
import contextlib
import inspect
import os
import traceback
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from runner.interface.callback import Callback, Outcome, RunInfo
from runner.interface.seeds import OwnGenerators
from runner.system.audit import AUDIT
from runner.system.console import say
from runner.system.errors import RunnerError, UsageError, require
from runner.system.text import counted

# The environment variable that tells the training process its end of the connection.
CALLER = "RUNNER_CALLER"


class _Function(Callback):
    def __init__(self, function: Callable[[dict[str, Any]], Any]) -> None:
        self.function = function

    def on_line(self, line: dict[str, Any]) -> Any:
        return self.function(line)


def name_of(callback: object) -> str:
    named = callback.function if isinstance(callback, _Function) else callback
    return str(getattr(named, "__name__", type(named).__name__))


class Callbacks:
    """`given` are Callbacks, their classes, or functions of a line. `origin` names them in errors."""

    def __init__(self, given: Iterable[Any], origin: str) -> None:
        self._generators = OwnGenerators(int.from_bytes(os.urandom(4)))
        self._failures: collections.Counter[str] = collections.Counter()
        with self._generators, AUDIT.paused(), contextlib.chdir(os.getcwd()):
            self.members = [_built(each, origin) for each in given]

    def start(self, run: RunInfo) -> None:
        for callback in self.members:
            self._call(callback, callback.on_start, run)

    def show(self, line: dict[str, Any]) -> str | None:
        """Returns the name of the first callback that asks to stop, if one does."""
        stopper = None
        for callback in self.members:
            answer = self._call(callback, callback.on_line, dict(line))
            # Not any true value: a function may end on a call such as file.write.
            if isinstance(answer, bool | np.bool_) and answer:
                stopper = stopper or name_of(callback)
        return stopper

    def end(self, outcome: Outcome) -> None:
        """Only the first call counts."""
        members, self.members = self.members, []
        for callback in members:
            self._call(callback, callback.on_end, outcome)
        for name, count in self._failures.items():
            say(f"The callback {name} failed {counted(count, 'time')}. Training was not affected.")
        self._failures.clear()

    def _call(self, callback: Callback, method: Callable[[Any], Any], argument: Any) -> Any:
        try:
            with self._generators, AUDIT.paused(), contextlib.chdir(os.getcwd()):
                return method(argument)
        except KeyboardInterrupt:
            raise
        except BaseException:
            name = name_of(callback)
            self._failures[name] += 1
            if self._failures[name] == 1:
                say(f"{traceback.format_exc()}The callback {name} failed. Training goes on, and still calls it.")
            return None


def _built(given: Any, origin: str) -> Callback:
    name = name_of(given)
    if isinstance(given, type):
        require(issubclass(given, Callback), f"{origin}: the class {name} is not a subclass of runner.Callback.")
        try:
            return given()
        except RunnerError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            raise UsageError(f"{origin}: {name} cannot be built: {cause}\nFix it, or leave it out.") from None
    if isinstance(given, Callback):
        return given
    require(callable(given), f"{origin}: {given!r} is neither a runner.Callback nor a function.")
    with contextlib.suppress(ValueError):  # Native code has no signature.
        try:
            inspect.signature(given).bind_partial({})
        except TypeError:
            raise UsageError(f"{origin}: the function {name} must take one argument, the line of the log.") from None
    return _Function(given)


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
