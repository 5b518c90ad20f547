"""Speed and time left: a bar on a terminal, and plain lines in a log file."""

import collections
import statistics
import sys
import time

import tqdm

from runner.system.console import say
from runner.system.units import format_duration

_SECONDS_BETWEEN_LINES = 30
_BAR_FORMAT = "{desc}{percentage:3.0f}%|{bar}| {n:,}/{total:,} steps, {rate_noinv_fmt}, {remaining} left{postfix}"


class Progress:
    def __init__(self, done: int, total: int, label: str = "") -> None:
        self._done, self._total, self._label = done, total, f"{label}: " if label else ""
        self._last_line = (time.monotonic(), done)
        self._returns: collections.deque[float] = collections.deque(maxlen=20)
        self._bar = None
        if sys.stderr.isatty():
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

    def add_return(self, score: float) -> None:
        self._returns.append(score)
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
        return f"training return {statistics.fmean(self._returns):,.1f}"
