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
        self._begun: set[str] = set()  # By appending to a file that was not there.
        self._opened: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()

    def __enter__(self) -> None:
        self._real_open, self._thread = builtins.open, threading.get_ident()
        builtins.open = io.open = self._open

    def __exit__(self, *_: object) -> None:
        builtins.open = io.open = self._real_open

    def release(self, held: Iterable[object] = ()) -> None:
        """Moves back what was set aside. `held` are the attributes of the environment, which has no more use for them.

        Any other file that is still open may be shared with training, as a logger's is, and so becomes the real one.
        """
        own = set(map(id, held))
        for file in [each for each in self._opened if id(each) in own]:
            file.close()
        shared = {file: name for file, name in self._opened.items() if not file.closed}
        for name in self._begun - {*shared.values()}:
            self._remove(name)
        for name in self._set_aside:
            if os.path.exists(aside := name + _ASIDE[self._writer]):  # Or another copy has moved it back.
                self._remove(name)
                os.replace(aside, name)
        for file, name in shared.items():
            if name not in self._begun and self._writer != "start":
                file.flush()
                with open(name, "ab") as real:
                    os.dup2(real.fileno(), file.fileno(), inheritable=False)
        self._set_aside, self._begun, self._opened = set(), set(), weakref.WeakKeyDictionary()

    def drop_earlier(self, kept_as: str | None) -> None:
        """Training goes on, so its files replace those set aside. `kept_as` is a suffix for any that differs."""
        for name in self._set_aside:
            with contextlib.suppress(FileNotFoundError):
                if kept_as and not filecmp.cmp(name + _ASIDE[self._writer], name, shallow=False):
                    os.replace(name + _ASIDE[self._writer], name + kept_as)
                os.unlink(name + _ASIDE[self._writer])
        self._set_aside.clear()

    def _remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.replace(name, name + OF_EVALUATION) if self._writer == "evaluation" else os.unlink(name)

    def _open(self, file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        is_appended = "a" in mode and "+" not in mode and self._writer != "start"
        name = self._spared_name(file) if is_appended or "w" in mode else None
        if not name or not (is_appended or os.path.exists(name)):
            return self._real_open(file, mode, *arguments, **options)
        if name in self._begun or not os.path.exists(name):
            self._begun.add(name)
        elif is_appended:
            file = name + OF_EVALUATION if self._writer == "evaluation" else os.devnull
        else:
            # One that is there already is from another copy of the environment, or from a process that was killed.
            if not os.path.exists(aside := name + _ASIDE[self._writer]):
                os.rename(name, aside)
            self._set_aside.add(name)
        opened = self._real_open(file, mode, *arguments, **options)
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
