"""Messages and progress for people. They go to standard error, so that standard output holds results only."""

import collections
import contextlib
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

from runner.system.text import format_duration

# On a terminal a message first wipes the progress bar, which then redraws below it.
_CLEAR_LINE = "\r\x1b[K"
_SECONDS_BETWEEN_LINES = 30
_RECENT_RETURNS = 20
_BAR_FORMAT = "{desc}{percentage:3.0f}%|{bar}| {n:,}/{total:,} steps, {rate_noinv_fmt}, {remaining} left{postfix}"

_real_stderr = 2


def say(message: str) -> None:
    """Prints to standard error, above the progress bar."""
    # A closed terminal or pipe must not end a run.
    with contextlib.suppress(OSError):
        print(_CLEAR_LINE + message if sys.stderr.isatty() else message, file=sys.stderr, flush=True)


def say_from_signal_handler(message: str) -> None:
    """Bypasses sys.stderr, whose buffer the interrupted code may be inside."""
    with contextlib.suppress(OSError):
        start = _CLEAR_LINE if os.isatty(_real_stderr) else ""
        os.write(_real_stderr, f"{start}{message}\n".encode())


@contextlib.contextmanager
def diverted_stderr(target: int) -> Iterator[None]:
    """Sends what native code writes to standard error to another file descriptor."""
    global _real_stderr
    _real_stderr = original = os.dup(2)
    os.dup2(target, 2)
    try:
        yield
    finally:
        os.dup2(original, 2)
        _real_stderr = 2
        os.close(original)


class Progress:
    """Speed and time left: a bar on a terminal, and plain lines in a log file."""

    def __init__(self, done: int, total: int, label: str = "") -> None:
        self._done, self._total, self._label = done, total, f"{label}: " if label else ""
        self._last_line = (time.monotonic(), done)
        self._returns: collections.deque[float] = collections.deque(maxlen=_RECENT_RETURNS)
        self._bar = None
        if sys.stderr.isatty():
            import tqdm  # It is slow to load, and every command needs `say`.

            self._bar = tqdm.tqdm(
                desc=self._label,
                initial=done,
                total=total,
                unit=" steps",
                bar_format=_BAR_FORMAT,
                dynamic_ncols=True,
                leave=False,
                miniters=1,
                mininterval=0.5,
                smoothing=0.1,
            )

    def add_returns(self, scores: Any) -> None:
        self._returns.extend(scores[-_RECENT_RETURNS:].tolist())
        if self._bar is not None:
            self._bar.set_postfix_str(self._recent_return(), refresh=False)

    def advance(self, steps: int) -> None:
        self._done += steps
        if self._bar is not None:
            self._bar.update(min(steps, self._total - self._bar.n))
        elif (seconds := time.monotonic() - self._last_line[0]) >= _SECONDS_BETWEEN_LINES:
            speed = (self._done - self._last_line[1]) / seconds
            left = format_duration(max(0, self._total - self._done) / speed)
            line = f"{self._label}step {self._done:,} of {self._total:,}, {speed:,.0f} steps/s, {left} left"
            say(f"{line}, {self._recent_return()}" if self._returns else line)
            self._last_line = (time.monotonic(), self._done)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _recent_return(self) -> str:
        return f"training return {sum(self._returns) / len(self._returns):,.1f}"
