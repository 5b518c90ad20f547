"""Messages for people. They go to standard error, so that standard output holds results only."""

import contextlib
import os
import sys
from collections.abc import Iterator

from runner.system.text import with_aliases

# On a terminal a message first wipes the progress bar, which then redraws below it.
_CLEAR_LINE = "\r\x1b[K"
_real_stderr = 2


def say(message: str) -> None:
    message = with_aliases(message)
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
