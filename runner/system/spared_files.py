"""Keeps an environment that is not training from spoiling the files of one that is, such as its log.

It stands in for Python's `open`, and so does not reach what native code writes by itself.
"""

import builtins
import contextlib
import filecmp
import io
import os
import threading
import weakref
from collections.abc import Container, Iterable
from typing import Any, Literal

# probe:      what it writes is dropped.
# evaluation: what it writes goes into files of its own.
# start:      it is built for training, which may yet be refused or have nothing to do. See `drop_earlier`.
Writer = Literal["probe", "evaluation", "start"]

OF_EVALUATION = ".eval"
_ASIDE = {"probe": ".kept", "evaluation": ".kept", "start": ".before-start"}


class SparedFiles:
    """Enter it around each call of the environment, and `release` it once that is closed.

    A file that is written anew is first moved aside, and not replaced by a stand-in, since a simulator may read it.
    Only the files in `only` are spared, if it is given.
    """

    def __init__(self, writer: Writer, only: Container[str] | None = None) -> None:
        self._writer, self._only = writer, only
        self._set_aside: set[str] = set()
        self._opened: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()

    def __enter__(self) -> None:
        self._real_open, self._thread = builtins.open, threading.get_ident()
        builtins.open = io.open = self._open  # type: ignore[assignment]

    def __exit__(self, *_: object) -> None:
        builtins.open = io.open = self._real_open

    def release(self) -> None:
        """Moves back what was set aside. A file that is still open may be shared with training, which gets the real."""
        for name in self._set_aside:
            aside = name + _ASIDE[self._writer]
            if self._writer == "evaluation" and os.path.exists(aside):
                with contextlib.suppress(OSError):
                    os.replace(name, name + OF_EVALUATION)
            with contextlib.suppress(FileNotFoundError):  # Another copy of the environment has moved it back.
                os.replace(aside, name)
        for file, name in self._opened.items():
            with contextlib.suppress(OSError, ValueError):  # It is closed.
                file.flush()
                real = os.open(name, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
                os.dup2(real, file.fileno(), inheritable=False)
                os.close(real)
        self._set_aside.clear()
        self._opened.clear()

    def _open(self, file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        is_appended = "a" in mode and "+" not in mode and self._writer != "start"
        name = self._spared_name(file) if is_appended or "w" in mode else None
        if name and is_appended:
            file = name + OF_EVALUATION if self._writer == "evaluation" else os.devnull
        elif name and os.path.exists(name):
            # One that is there already is from another copy of the environment, or from a process that was killed.
            if not os.path.exists(aside := name + _ASIDE[self._writer]):
                os.rename(name, aside)
            self._set_aside.add(name)
        opened = self._real_open(file, mode, *arguments, **options)
        if name and (is_appended or name in self._set_aside):
            self._opened[opened] = name
        return opened

    def _spared_name(self, file: Any) -> str | None:
        if isinstance(file, int) or threading.get_ident() != self._thread:
            return None
        name = os.path.realpath(os.fsdecode(file))
        is_regular = os.path.isfile(name) or not os.path.exists(name)
        is_stream = os.path.abspath(os.fsdecode(file)).startswith(("/dev/std", "/dev/fd/", "/proc/"))
        can_be_spared = is_regular and not is_stream and os.access(os.path.dirname(name), os.W_OK)
        return name if can_be_spared and (self._only is None or name in self._only) else None


def drop_earlier(written: Iterable[str], kept_as: str | None) -> None:
    """Training goes on, so the files that its environments have written anew replace the earlier ones.

    With `kept_as`, an earlier one that holds something else is kept under that suffix.
    """
    for name in written:
        with contextlib.suppress(FileNotFoundError):
            if kept_as and not filecmp.cmp(name + _ASIDE["start"], name, shallow=False):
                os.replace(name + _ASIDE["start"], name + kept_as)
            os.unlink(name + _ASIDE["start"])
