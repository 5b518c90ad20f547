"""Keeps code that is not training, or not yet, from spoiling the files of training, such as its logs.

While such code runs, Python's calls on files go to one guard:

SparedFiles   for a start or an evaluation. The code gets versions of its own, which can be kept. It sees them under
              the real names, since it may hand those to a simulator.
Overlay       for steps that do not count, inside `discarded`. It outranks the other, and keeps nothing.

Neither reaches what native code writes by itself.
"""

import builtins
import contextlib
import dataclasses
import filecmp
import functools
import glob
import io
import itertools
import os
import re
import shutil
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path
from typing import Any

from runner.system.audit import is_for_the_user
from runner.system.file_overlay import Overlay

_OF_EVALUATION = ".eval"
_EVENTS = ("open", "os.mkdir", "os.remove", "os.rename", "shutil.rmtree")
_OPEN = io.open
_NUMBERS = itertools.count()

_entered: list["SparedFiles"] = []
_overlay: Overlay | None = None
_pauses = threading.local()


@contextlib.contextmanager
def until_kept() -> Iterator[None]:
    """What the user's code does to files inside `with` is undone, unless `keep` is called there."""
    files = SparedFiles()
    files.__enter__()
    try:
        yield
    finally:
        if files in _entered:
            files.__exit__()
        files.release()


def after_the_replay() -> None:
    """Drops the lines that it has appended, which the logs have already."""
    for files in _entered[:1]:
        files.after_the_replay()


def keep(earlier_as: str | None) -> None:
    """Training goes on, so what its start has written counts. It does nothing a second time."""
    for files in _entered[:1]:
        with _paused():
            files.keep(earlier_as)
        files.__exit__()


@contextlib.contextmanager
def discarded(open_logs: Container[str] = ()) -> Iterator[None]:
    """What this thread does to files inside `with` is undone, and so is what is written to these open text files."""
    global _overlay
    if _overlay:
        yield
        return
    with tempfile.TemporaryDirectory(prefix="discarded-") as scratch, (overlay := Overlay(scratch)).laid(open_logs):
        _overlay, earlier_open = overlay, _replace_open(_open)
        try:
            yield
        finally:
            _overlay = None
            _replace_open(earlier_open)


def path_to_write(file: Any) -> Any:
    """For a library that would write the file by itself, in steps that may not count."""
    guard = _in_charge()
    return guard.path_to_write(file) if isinstance(guard, Overlay) else file


def real_name(path: str) -> str:
    """Of the file for which this one may be a start's own version."""
    return re.sub(r"\.new-\d+-\d+$", "", path)


@dataclasses.dataclass(eq=False)
class _Version:
    """The code's own version of a file or a folder.

    Attributes:
        name: The real path. The version lies there while it is swapped in, and the real one then lies `aside`.
        own: Where it lies otherwise.
        is_whole: It stands for the whole file. If not, it holds only the lines that the code has appended.
        is_log: The code has opened it to append.
        is_begun_anew: A resume has replaced the file, and not a step that would have done so anyway.
    """

    name: str
    own: str
    aside: str
    is_whole: bool = False
    is_log: bool = False
    is_begun_anew: bool = False

    def append_to_the_real_one(self) -> None:
        with _OPEN(self.own, "rb") as own, _OPEN(self.name, "ab") as real:
            shutil.copyfileobj(own, real)
        os.unlink(self.own)

    def drop_the_real_one(self, earlier_as: str | None) -> None:
        """One that was begun anew stays under the suffix `earlier_as`, unless it is the same."""
        name, aside = self.name, self.aside
        if earlier_as and self.is_begun_anew and not os.path.exists(name + earlier_as):
            is_same = os.path.isfile(name) and os.path.isfile(aside) and filecmp.cmp(name, aside, shallow=False)
            if not is_same:
                _move(aside, name + earlier_as)
        _remove(aside)


class SparedFiles:
    """Enter it around each call of the user's code, and `release` it at the end.

    What an evaluation writes is left beside the real files, and anything else is dropped. If `only` is given, just
    those files are spared.

    Attributes:
        writes: How often the code has written a file.
    """

    def __init__(self, *, is_evaluation: bool = False, only: Container[str] | None = None) -> None:
        self.writes = 0
        self._is_evaluation, self._only = is_evaluation, only
        self._mark = f"{os.getpid()}-{next(_NUMBERS):06}"
        self._suffix = _OF_EVALUATION if is_evaluation else f".new-{self._mark}"
        self._is_replayed = False
        self._versions: dict[str, _Version] = {}
        self._swapped_in: dict[str, _Version] = {}  # In order, since a folder may follow a file in it.
        self._made: set[str] = set()  # These need no version, and stay: they may be caches or temporary files.
        self._opened: weakref.WeakKeyDictionary[Any, _Version] = weakref.WeakKeyDictionary()

    def __enter__(self) -> None:
        _install_hook()
        for version in self._versions.values():
            # A log needs no swap, which another process that writes it could run into.
            if version.is_whole and not version.is_log and not self._open_files(version):
                self._swap_in(version.name)
        self.thread, self._earlier_open = threading.get_ident(), _replace_open(_open)
        _entered.append(self)

    def __exit__(self, *_: object) -> None:
        _entered.remove(self)
        _replace_open(self._earlier_open)
        while self._swapped_in:
            name, version = self._swapped_in.popitem()
            with _paused():
                _move(name, version.own)
                _move(version.aside, name)

    def release(self, held: Iterable[object] = ()) -> None:
        """`held` are the attributes of an environment, which has no more use for them.

        Any other file that is still open may be shared with training, as a logger's is, and so becomes the real one.
        """
        own = set(map(id, held))
        for file in [each for each in self._opened if id(each) in own]:
            file.close()
        for version in list(self._versions.values()):
            self._hand_over(version)
            if not self._is_evaluation:
                with _paused():
                    _remove(version.own)
        self._versions = {}

    def after_the_replay(self) -> None:
        self._flush()
        self._is_replayed = True
        for version in self._versions.values():
            version.is_begun_anew = version.is_whole
            if not version.is_whole:
                os.truncate(version.own, 0)

    def keep(self, earlier_as: str | None) -> None:
        """Makes the code's versions the real files. With `earlier_as`, the real ones stay under that suffix."""
        self._flush()
        for version in self._versions.values():
            if not version.is_whole:
                version.append_to_the_real_one()
                self._hand_over(version)
        while self._swapped_in:
            self._swapped_in.popitem()[1].drop_the_real_one(earlier_as)
        self._versions = {}

    def open(self, file: Any, mode: str, *arguments: Any, **options: Any) -> Any:
        name = self._spared(file) if "a" in mode or "w" in mode or self._versions else None
        if name and "a" in mode and "+" not in mode and not _lies_in(name, self._swapped_in):
            options |= self._before_appending(name)
        elif name in self._versions and "w" not in mode:
            self._before_reading(self._versions[name])
        opened = _OPEN(file, mode, *arguments, **options)
        if name in self._versions:
            self._opened[opened] = self._versions[name]
        return opened

    def before_making(self, path: Any) -> None:
        name = self._spared(path)
        if name and not (os.path.exists(name) or name in self._versions or name.endswith(self._suffix)):
            self._made.add(name)

    def before_destroying(self, path: Any, *, must_exist: bool) -> None:
        """Before a file or a folder is emptied, replaced, deleted or moved."""
        if not (name := self._spared(path)) or name.endswith(self._suffix):
            return
        self.writes += not must_exist
        self._recover(name)
        if not os.path.exists(name):
            self.before_making(name)
        elif not (_is_among(name, self._swapped_in) or _is_among(name, self._made)):
            is_folder = os.path.isdir(name)
            self._swap_in(name)
            if must_exist and not os.path.exists(name):
                os.mkdir(name) if is_folder else os.close(os.open(name, os.O_CREAT, 0o666))

    def _before_appending(self, name: str) -> dict[str, Any]:
        """Returns the options with which `open` reaches the code's version."""
        self.writes += 1
        self._recover(name)
        version = self._version_of(name)
        version.is_log = True
        if name in self._made or not os.path.exists(name):
            self._swap_in(name)
        if name in self._swapped_in:
            return {}
        return {"opener": lambda _, flags: os.open(version.own, flags, 0o666)}  # So the file keeps its name.

    def _before_reading(self, version: _Version) -> None:
        if version.is_whole:
            self._swap_in(version.name)
        elif self._is_replayed:  # A real step reads its lines back.
            self._flush()
            with _paused():
                own = Path(version.own)
                own.write_bytes(Path(version.name).read_bytes() + own.read_bytes())
            self._swap_in(version.name)

    def _version_of(self, name: str) -> _Version:
        return self._versions.setdefault(name, _Version(name, name + self._suffix, f"{name}.kept-{self._mark}"))

    def _swap_in(self, name: str) -> None:
        if _is_among(name, self._swapped_in):
            return
        version = self._version_of(name)
        if name not in self._made:
            with _paused():
                _move(name, version.aside)
                _move(version.own, name)
        self._made.discard(name)
        self._swapped_in[name], version.is_whole = version, True

    def _open_files(self, version: _Version) -> list[Any]:
        return [file for file, its in self._opened.items() if its is version and not file.closed]

    def _hand_over(self, version: _Version) -> None:
        """From now on, its open files write to the real one."""
        for file in self._open_files(version):
            if file.writable():
                file.flush()
                with contextlib.suppress(OSError), _OPEN(version.name, "ab") as real:
                    os.dup2(real.fileno(), file.fileno(), inheritable=False)
                del self._opened[file]

    def _flush(self) -> None:
        for file in [each for each in self._opened if not each.closed]:
            file.flush()

    def _spared(self, path: Any) -> str | None:
        """Its real path, unless it is a stream or none of the user's business."""
        if isinstance(path, int) or os.path.abspath(os.fsdecode(path)).startswith(("/dev/std", "/dev/fd/", "/proc/")):
            return None
        name = os.path.realpath(os.fsdecode(path))
        is_plain = os.path.isfile(name) or os.path.isdir(name) or not os.path.exists(name)
        is_wanted = self._only is None or name in self._only or os.path.isdir(name)
        is_lock = name.endswith(".lock")  # It works only if all open the same one.
        if is_plain and is_wanted and not is_lock and os.access(os.path.dirname(name), os.W_OK):
            return name if is_for_the_user(sys._getframe(), is_import=False) else None
        return None

    def _recover(self, name: str) -> None:
        """Brings back a file that was set aside when its process was killed, before training can write it again."""
        if self._is_evaluation or name in self._versions:
            return
        for aside in sorted(glob.glob(f"{glob.escape(name)}.kept-[0-9]*-[0-9]*"), reverse=True):
            try:
                os.kill(int(aside.rsplit("-", 2)[1]), 0)
            except ProcessLookupError:
                with _paused():
                    _move(aside, name)
            except (OSError, ValueError):
                continue


def _in_charge() -> SparedFiles | Overlay | None:
    """The guard that gets this thread's calls."""
    guard = _overlay or (_entered[-1] if _entered and not getattr(_pauses, "is_on", False) else None)
    return guard if guard and guard.thread == threading.get_ident() else None


@contextlib.contextmanager
def _paused() -> Iterator[None]:
    """For what `SparedFiles` itself does to files."""
    was_paused, _pauses.is_on = getattr(_pauses, "is_on", False), True
    try:
        yield
    finally:
        _pauses.is_on = was_paused


def _open(file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
    guard = _in_charge()
    return (guard.open if guard else _OPEN)(file, mode, *arguments, **options)


def _replace_open(function: Callable[..., Any]) -> Callable[..., Any]:
    earlier, builtins.open, io.open = builtins.open, function, function
    return earlier


@functools.cache
def _install_hook() -> None:
    def on_event(event: str, arguments: tuple) -> None:
        if not (_entered and event in _EVENTS and isinstance(files := _in_charge(), SparedFiles)):
            return
        if event == "open":
            if arguments[2] & os.O_TRUNC:
                files.before_destroying(arguments[0], must_exist=False)
            elif arguments[2] & os.O_EXCL:
                files.before_making(arguments[0])
        elif arguments[-1] in (None, -1):  # Otherwise the name is relative to an open folder.
            if event == "os.mkdir":
                files.before_making(arguments[0])
            else:
                files.before_destroying(arguments[0], must_exist=True)
            if event == "os.rename":
                files.before_destroying(arguments[1], must_exist=False)

    sys.addaudithook(on_event)


def _is_among(name: str, names: Container[str]) -> bool:
    """Itself, or a folder around it."""
    return name in names or _lies_in(name, names)


def _lies_in(name: str, folders: Container[str]) -> bool:
    return any(str(each) in folders for each in Path(name).parents)


def _move(source: str, target: str) -> None:
    if os.path.exists(source):
        if os.path.isdir(source) or os.path.isdir(target):
            _remove(target)
        os.replace(source, target)


def _remove(name: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(name) if os.path.isdir(name) else os.unlink(name)
