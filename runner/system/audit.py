"""Sees which files the user's code opens and which modules it loads, but not what native code opens by itself."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple

from runner.system.project import OWN_PACKAGES, ROOT
from runner.system.source_hash import is_installed

_CALLING_ENVIRONMENTS = tuple(f"runner.envs.{name}" for name in ("gym", "old_gym", "gym_simulator", "checked_layer"))
_READING_SOURCE = ("importlib", "_frozen_importlib", "linecache", "tokenize", "zipimport")


class Accesses(NamedTuple):
    """Files by absolute path, and installed packages by their top-level module."""

    read: set[Path]
    written: set[Path]
    modules: set[Path]
    packages: set[str]


class Audit:
    def __init__(self) -> None:
        self.is_started = False
        self._accesses = Accesses(set(), set(), set(), set())
        self._seen: set[tuple[str, bool]] = set()
        self._lock = threading.RLock()
        self._paused_threads: set[int] = set()

    def start(self) -> None:
        """Installs the audit hook for the rest of the process, since such a hook cannot be removed."""
        self.is_started = True
        sys.addaudithook(self._on_event)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Overlooks the data files and libraries that this thread opens, for code that cannot influence training."""
        self._paused_threads.add(threading.get_ident())
        try:
            yield
        finally:
            self._paused_threads.discard(threading.get_ident())

    def take_accesses(self) -> Accesses | None:
        """What was seen since the last call. A worker sends it to the runner, which calls `add`."""
        if not any(self._accesses):
            return None
        with self._lock:
            accesses, self._accesses = self._accesses, Accesses(set(), set(), set(), set())
        return accesses

    def add(self, **accesses: set[Any]) -> None:
        with self._lock:
            for field, items in accesses.items():
                getattr(self._accesses, field).update(items)

    def _on_event(self, event: str, arguments: tuple) -> None:
        if event == "open" and not isinstance(arguments[0], int):
            self._on_open(arguments[0], is_writing=bool(arguments[2] & (os.O_WRONLY | os.O_RDWR)))
        elif event == "os.rename":
            self._on_open(arguments[1], is_writing=True)
        elif event == "exec" and isinstance(arguments[0], CodeType) and arguments[0].co_name == "<module>":
            self._on_module(arguments[0].co_filename)

    def _on_open(self, path: Any, *, is_writing: bool) -> None:
        if not is_writing and threading.get_ident() in self._paused_threads:
            return
        name = os.path.abspath(os.fsdecode(path))
        if (name, is_writing) not in self._seen and _is_for_the_user(sys._getframe().f_back, is_import=False):
            self._seen.add((name, is_writing))
            self.add(**{"written" if is_writing else "read": {Path(name)}})

    def _on_module(self, file: str) -> None:
        owner = _owner_of(file) if file.endswith(".py") else None
        if owner == "user":
            self.add(modules={Path(file).absolute()})
        elif threading.get_ident() in self._paused_threads:
            return
        elif owner == "library" and _is_for_the_user(sys._getframe().f_back, is_import=True):
            inner = (file.removeprefix(f"{folder}/") for folder in sys.path if file.startswith(f"{folder}/"))
            self.add(packages={min(inner, key=len, default="").partition("/")[0].removesuffix(".py")} - {""})


@functools.cache
def _owner_of(file: str) -> Literal["user", "library", "ours"]:
    if any(file.startswith(f"{ROOT}/{package}/") for package in OWN_PACKAGES):
        return "ours"
    return "library" if file.startswith("<") or is_installed(Path(file)) else "user"


def _is_for_the_user(frame: FrameType | None, *, is_import: bool) -> bool:
    """Whether the user's code or an installed environment caused this open or import. Reading source does not count."""
    while frame is not None:
        module, owner = frame.f_globals.get("__name__") or "", _owner_of(frame.f_code.co_filename)
        if owner == "user":
            return True
        if owner == "ours" and module != __name__:
            return module in _CALLING_ENVIRONMENTS
        if not is_import and module.startswith(_READING_SOURCE) and not module.startswith("importlib.resources"):
            return False
        frame = frame.f_back
    return False


AUDIT = Audit()
