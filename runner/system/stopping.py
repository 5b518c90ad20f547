"""Turns signals and the time limit into an orderly stop."""

import contextlib
import json
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn

from runner.system.console import say_from_signal_handler
from runner.system.errors import EXIT_STOPPED, RestartRequired, UsageError
from runner.system.text import format_duration

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)
# Wrappers such as `timeout` pass on a Ctrl-C that the terminal has delivered already.
_DUPLICATE_SIGINT_SECONDS = 0.25
_SLOW_STEP_SECONDS = 3.5
# How long to wait for our own signal, since a scheduler signals the processes of a job one after the other.
_SIGNAL_WAIT_SECONDS = 0.5
_PROCESS_START = time.monotonic()

TIME_LIMIT = "--max_time"

_slow_part: tuple[str, str] | None = None


def hold_signals() -> None:
    """Blocks stop signals until `release_signals`."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)


def release_signals() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)


def ignore_signals() -> None:
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def seconds_left() -> float:
    """Until the time limit."""
    return signal.getitimer(signal.ITIMER_REAL)[0] or math.inf


class _OutOfTime(BaseException):
    pass


def within(seconds: Callable[[], float], work: Callable[[], object]) -> None:
    """Interrupts `work` once it has taken as long as `seconds` then says. Native code is left to return first."""
    began, is_over = time.monotonic(), threading.Event()

    def interrupt(*_: object) -> None:
        if not is_over.is_set():
            raise _OutOfTime

    def watch() -> None:
        while not is_over.wait(0.05):
            if time.monotonic() - began > seconds():
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)

    signal.signal(signal.SIGURG, interrupt)
    threading.Thread(target=watch, name="time-watch", daemon=True).start()
    with contextlib.suppress(_OutOfTime):
        try:
            work()
        finally:
            is_over.set()


@contextlib.contextmanager
def slow_part(name: str, remedies: str) -> Iterator[None]:
    """Names a slow part of start-up for the error that is shown if the time limit runs out.

    It is named if time runs out during it, or later in start-up if it took over a quarter of the time until its end.
    """
    global _slow_part
    began, _slow_part = time.monotonic(), (f"during {name}", remedies)
    yield
    seconds = time.monotonic() - began
    is_much = seconds > (time.monotonic() - _PROCESS_START) / 4
    _slow_part = (f"during start-up, of which {name} took {format_duration(seconds)}", remedies) if is_much else None


def time_limit_too_short(doing: str | None = None) -> UsageError:
    """The error for a time limit that ran out before any progress. `doing` says when: by default, during start-up."""
    doing, remedies = (doing, "") if doing else _slow_part or ("during start-up", "")
    return UsageError(
        f"--max_time ran out {doing}, so the run made no progress and would make none if started again. "
        f"Allow more time.\n{remedies}".rstrip()
    )


class Stop:
    """While in use, catches stop signals.

    During start-up there is nothing to save, so a signal ends the process at once. After `defer`, it only
    sets `reason`, which the loop reads between steps. Under --json, a sudden exit is logged to `json_descriptor`.
    """

    def __init__(self, max_seconds: float | None, json_descriptor: int | None = None) -> None:
        self.reason: str | None = None
        self.before_sudden_exit: Callable[[], None] = lambda: None
        self.before_failing: Callable[[UsageError], None] = lambda _: None
        self._max_seconds = max_seconds
        self._json_descriptor = json_descriptor
        self._deferred = False
        self._settled = threading.Event()
        self._interrupted_at: float | None = None

    @property
    def _began(self) -> float:
        """From when the time limit counts."""
        return _PROCESS_START

    def __enter__(self) -> "Stop":
        for number in (*_SIGNALS, signal.SIGALRM):
            # nohup asks for hang-ups to be ignored.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._handle)
        release_signals()
        if self._max_seconds is not None:
            left = self._began + self._max_seconds - time.monotonic()
            signal.setitimer(signal.ITIMER_REAL, max(left, 1e-3))
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        # The last signals of a burst must not replace the exit status.
        self._deferred = True
        self._settled.set()
        signal.setitimer(signal.ITIMER_REAL, 0)
        if kind is RestartRequired:
            hold_signals()
        else:
            ignore_signals()

    def defer(self) -> None:
        self._deferred = True

    def settle(self) -> None:
        """The loop has ended, so what still takes time is no stuck step."""
        self._settled.set()

    def is_signalled_soon(self) -> bool:
        """Whether a stop signal has arrived, or arrives within a short wait."""
        deadline = time.monotonic() + _SIGNAL_WAIT_SECONDS
        while self.reason is None and time.monotonic() < deadline:
            time.sleep(0.01)
        return self.reason not in (None, TIME_LIMIT)

    def leave_if_stuck(self, little_to_lose: Callable[[], bool]) -> None:
        """Exits without saving if a slow step, such as a compilation, delays a stop and there is `little_to_lose`."""

        def watch() -> None:
            while self.reason is None and not self._settled.wait(0.1):
                pass
            # The time limit waits for the step, or a job that hit the limit there each time would never advance.
            if not self._settled.wait(_SLOW_STEP_SECONDS) and self.reason != TIME_LIMIT and little_to_lose():
                self._leave(f"Stopped by {self.reason} in a long step. A recent checkpoint is intact.", EXIT_STOPPED)

        threading.Thread(target=watch, name="stop-watch").start()

    def _handle(self, number: int, _: FrameType | None) -> None:
        reason = TIME_LIMIT if number == signal.SIGALRM else signal.Signals(number).name
        if not self._deferred:
            if reason == TIME_LIMIT:
                error = time_limit_too_short()
                self.before_failing(error)
                self._leave(error.message, error.exit_status)
            self._leave(f"Stopped by {reason} during start-up; nothing was changed. Start it again.", EXIT_STOPPED)
        self.reason = self.reason or reason
        if number == signal.SIGINT:
            if self._interrupted_at is None:
                self._interrupted_at = time.monotonic()
                say_from_signal_handler("Saving. Press Ctrl-C again to exit without saving.")
            elif time.monotonic() - self._interrupted_at > _DUPLICATE_SIGINT_SECONDS:
                self._leave("Exited without saving. The last checkpoint is intact.", EXIT_STOPPED)

    def _leave(self, message: str, status: int) -> NoReturn:
        # Harmless at any instant, since the run folder is built to survive SIGKILL.
        say_from_signal_handler(message)
        if self._json_descriptor is not None:
            with contextlib.suppress(OSError):
                os.write(self._json_descriptor, json.dumps({"error": message}).encode() + b"\n")
        self.before_sudden_exit()
        os._exit(status)


class GuestStop(Stop):
    """For a process that is not ours: it gives the signals back, and never exits by itself.

    A stop during start-up, or a second Ctrl-C, calls `leave` with the message and the exit status. It must raise.
    """

    def __init__(self, max_seconds: float | None, began: float, leave: Callable[[str, int], NoReturn]) -> None:
        super().__init__(max_seconds)
        self._own_start, self._raise = began, leave
        self._handlers: dict[int, Any] = {}

    @property
    def _began(self) -> float:
        return self._own_start

    def __enter__(self) -> "Stop":
        if threading.current_thread() is not threading.main_thread():  # Only that one gets signals.
            if self._max_seconds is not None:
                left = self._began + self._max_seconds - time.monotonic()
                timer = threading.Timer(left, setattr, [self, "reason", TIME_LIMIT])
                timer.daemon = True
                timer.start()
            return self
        self._handlers = {number: signal.getsignal(number) for number in (*_SIGNALS, signal.SIGALRM)}
        return super().__enter__()

    def __exit__(self, *_: object) -> None:
        if self._handlers and self._max_seconds is not None:
            signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _leave(self, message: str, status: int) -> NoReturn:
        self._raise(message, status)
