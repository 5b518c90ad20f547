"""Sees which files the user's code opens, which ones the process holds open, and which modules it loads."""

import contextlib
import fcntl
import os
import re
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

from runner.system.project import owner_of

# Those of ours that call the user's code. All that a library opens below them is opened for the user.
_CALLING_USERS_CODE = (
    *(f"runner.envs.{name}" for name in ("gym", "gym_simulator", "lookup", "proxies", "vector")),
    *("runner.training.agent", "runner.training.stepping", "runner.config.binding"),
    *("runner.playing.guest", "runner.playing.guest_env"),
)
_EVENTS = frozenset(("open", "sqlite3.connect", "os.rename", "exec"))
_READING_SOURCE = ("importlib", "_frozen_importlib", "linecache", "tokenize", "zipimport")


class Accesses(NamedTuple):
    """Files by absolute path, and installed packages by their top-level module.

    Attributes:
        writable: Those that were opened so that they could be changed, each with its `stamp_of` before that.
        held_open: Those that were found open or mapped, whoever opened them.
    """

    read: set[Path]
    writable: set[tuple[Path, tuple[int, int] | None]]
    held_open: set[Path]
    modules: set[Path]
    packages: set[str]


def _no_accesses() -> Accesses:
    return Accesses(*(set() for _ in Accesses._fields))


class Audit:
    """`appended` are the files to which the user's code has appended, by absolute path."""

    def __init__(self) -> None:
        self.is_started = False
        self.appended: set[str] = set()
        self._accesses = _no_accesses()
        self._seen: set[tuple[str, int]] = set()
        self._seen_open: set[str] = set()
        self._lock = threading.RLock()
        self._paused_threads: set[int] = set()

    def start(self) -> None:
        """Installs the audit hook for the rest of the process, since such a hook cannot be removed."""
        self.is_started = True
        self._seen_open = {name for name, _ in open_files()}

        # Each call of `id` is an event, and PyTorch makes many. As a hook, a method would cost several times as much.
        def hook(event: str, arguments: tuple) -> None:
            if event in _EVENTS:
                self._on_event(event, arguments)

        sys.addaudithook(hook)

    def note_open_files(self) -> None:
        """Native code opens files without telling the hook."""
        names = {name for name, flags in open_files() if name[:1] == "/" and not flags & os.O_WRONLY} - self._seen_open
        self._seen_open |= names
        self.add(held_open=set(map(Path, names)))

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
            accesses, self._accesses = self._accesses, _no_accesses()
        return accesses

    def add(self, **accesses: set[Any]) -> None:
        with self._lock:
            for field, items in accesses.items():
                getattr(self._accesses, field).update(items)

    def _on_event(self, event: str, arguments: tuple) -> None:
        if event == "open" and not isinstance(arguments[0], int):
            self._on_open(arguments[0], arguments[2] & os.O_ACCMODE)
            if arguments[2] & os.O_APPEND and is_for_the_user(sys._getframe(), is_import=False):
                self.appended.add(os.path.abspath(os.fsdecode(arguments[0])))
        elif event == "sqlite3.connect":
            self._on_open(os.fsdecode(arguments[0]).removeprefix("file:").partition("?")[0], os.O_RDWR)
        elif event == "os.rename":
            self._on_open(arguments[1], os.O_WRONLY)
        elif event == "exec" and isinstance(arguments[0], CodeType) and arguments[0].co_name == "<module>":
            self._on_module(arguments[0].co_filename)

    def _on_open(self, path: Any, mode: int) -> None:
        name = os.path.abspath(os.fsdecode(path))
        if is_paused := threading.get_ident() in self._paused_threads:
            self._seen_open.add(name)
        if (name, mode) not in self._seen and is_for_the_user(sys._getframe().f_back, is_import=False):
            if mode != os.O_RDONLY:
                self.add(writable={(Path(name), stamp_of(name))})
            if not is_paused:
                self._seen.add((name, mode))
                self.add(read={Path(name)} if mode != os.O_WRONLY else set())

    def _on_module(self, file: str) -> None:
        owner = owner_of(file) if file.endswith(".py") else None
        if owner == "user":
            self.add(modules={Path(file).absolute()})
        elif threading.get_ident() in self._paused_threads:
            return
        elif owner == "library" and is_for_the_user(sys._getframe().f_back, is_import=True):
            inner = (file.removeprefix(f"{folder}/") for folder in sys.path if file.startswith(f"{folder}/"))
            self.add(packages={min(inner, key=len, default="").partition("/")[0].removesuffix(".py")} - {""})


def open_files() -> Iterator[tuple[str, int]]:
    """Each with its flags. Only Linux lists them."""
    with contextlib.suppress(OSError):
        for entry in os.scandir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                yield os.readlink(entry.path), fcntl.fcntl(int(entry.name), fcntl.F_GETFL)
        for name in set(re.findall(rb"/.*", Path("/proc/self/maps").read_bytes())):
            yield os.fsdecode(name), os.O_RDONLY


def stamp_of(file: Path | str) -> tuple[int, int] | None:
    """It changes when the file does."""
    with contextlib.suppress(OSError):
        found = os.stat(file)
        return found.st_mtime_ns, found.st_size
    return None


def is_for_the_user(frame: FrameType | None, *, is_import: bool) -> bool:
    """Whether the user's code, installed or not, caused this open or import. Reading source does not count."""
    while frame is not None:
        module, owner = frame.f_globals.get("__name__") or "", owner_of(frame.f_code.co_filename)
        if owner == "user":
            return True
        if owner == "ours" and module not in (__name__, "runner.system.spared_files"):
            return module in _CALLING_USERS_CODE
        if not is_import and module.startswith(_READING_SOURCE) and not module.startswith("importlib.resources"):
            return False
        frame = frame.f_back
    return False


AUDIT = Audit()
