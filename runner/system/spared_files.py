"""Keeps code that is not training, or not yet, from spoiling the files of training, such as its logs.

That code gets versions of its own. It sees them under the real names, since it may hand those to a simulator. Nothing
here reaches what native code writes by itself.
"""

import builtins
import contextlib
import filecmp
import functools
import glob
import io
import itertools
import os
import re
import shutil
import sys
import threading
import weakref
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any

from runner.system import scratch_writes
from runner.system.audit import is_for_the_user

OF_EVALUATION = ".eval"

_EVENTS = ("open", "os.mkdir", "os.remove", "os.rename", "shutil.rmtree")
_OPEN = io.open
_NUMBERS = itertools.count()
_entered: list["SparedFiles"] = []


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
        self._suffix = OF_EVALUATION if is_evaluation else f".new-{self._mark}"
        self._replaced: set[str] = set()  # The code's own version stands for the whole file.
        self._appended: set[str] = set()
        self._begun_anew: set[str] = set()  # By a resume, and not by a step that would have done so anyway.
        self._is_replayed = False
        self._made: set[str] = set()  # These were not there, and stay: they may be caches or temporary files.
        self._aside: list[str] = []  # The real files and folders that have made way for now.
        self._opened: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()

    def __enter__(self) -> None:
        _install_hook()
        self._thread, self._earlier_open = threading.get_ident(), builtins.open
        if self._replaced:  # A log needs no swap, which another process that writes it could run into.
            held = {name for file, name in self._opened.items() if not file.closed}
            for name in self._replaced - self._appended - held:
                self._swap_in(name)
        if not scratch_writes.is_active():
            builtins.open = io.open = _open
        _entered.append(self)

    def __exit__(self, *_: object) -> None:
        _entered.remove(self)
        builtins.open = io.open = self._earlier_open
        while self._aside:
            self._swap_out(self._aside.pop())

    def release(self, held: Iterable[object] = ()) -> None:
        """`held` are the attributes of an environment, which has no more use for them.

        Any other file that is still open may be shared with training, as a logger's is, and so becomes the real one.
        """
        own = set(map(id, held))
        for file in [each for each in self._opened if id(each) in own]:
            file.close()
        self._hand_over(self._replaced | self._appended)
        with _paused():
            for name in () if self._is_evaluation else self._replaced | self._appended:
                _remove(name + self._suffix)
        self._replaced, self._appended = set(), set()

    def after_the_replay(self) -> None:
        self._flush()
        self._begun_anew, self._is_replayed = set(self._replaced), True
        for name in self._appended - self._replaced:
            os.truncate(name + self._suffix, 0)

    def keep(self, earlier_as: str | None) -> None:
        """Makes the code's versions the real files. With `earlier_as`, the real ones stay under that suffix."""
        self._flush()
        for name in self._appended - self._replaced:
            with _OPEN(name + self._suffix, "rb") as own, _OPEN(name, "ab") as real:
                shutil.copyfileobj(own, real)
            os.unlink(name + self._suffix)
        self._hand_over(self._appended - self._replaced)
        while self._aside:
            name = self._aside.pop()
            aside = self._aside_of(name)
            if earlier_as and name in self._begun_anew and not os.path.exists(name + earlier_as):
                is_same = os.path.isfile(name) and os.path.isfile(aside) and filecmp.cmp(name, aside, shallow=False)
                if not is_same:
                    _move(aside, name + earlier_as)
            _remove(aside)
        self._replaced, self._appended = set(), set()

    def open(self, file: Any, mode: str, *arguments: Any, **options: Any) -> Any:
        name = self._spared(file) if "a" in mode or "w" in mode or self._replaced or self._appended else None
        if name and "a" in mode and "+" not in mode and not _lies_in(name, self._aside):
            self.writes += 1
            self._recover(name)
            self._appended.add(name)
            if name in self._made or not os.path.exists(name):
                self._swap_in(name)
            elif name not in self._aside:
                options["opener"] = lambda _, flags: os.open(name + self._suffix, flags, 0o666)  # It keeps its name.
        elif name in self._replaced and "w" not in mode:
            self._swap_in(name)
        elif name in self._appended and "w" not in mode and self._is_replayed:  # A real step reads its lines back.
            self._flush()
            with _paused():
                own = Path(name + self._suffix)
                own.write_bytes(Path(name).read_bytes() + own.read_bytes())
            self._swap_in(name)
        opened = _OPEN(file, mode, *arguments, **options)
        if name in self._replaced or name in self._appended:
            self._opened[opened] = name
        return opened

    def before_making(self, path: Any) -> None:
        name = self._spared(path)
        if name and not (os.path.exists(name) or name in self._replaced or name.endswith(self._suffix)):
            self._made.add(name)

    def before_destroying(self, path: Any, *, must_exist: bool) -> None:
        """Before a file or a folder is emptied, replaced, deleted or moved."""
        if not (name := self._spared(path)) or name.endswith(self._suffix):
            return
        self.writes += not must_exist
        self._recover(name)
        if not os.path.exists(name):
            self.before_making(name)
        elif not (
            name in self._aside or _lies_in(name, self._aside) or name in self._made or _lies_in(name, self._made)
        ):
            is_folder = os.path.isdir(name)
            self._swap_in(name)
            if must_exist and not os.path.exists(name):
                os.mkdir(name) if is_folder else os.close(os.open(name, os.O_CREAT, 0o666))

    def _swap_in(self, name: str) -> None:
        if name in self._aside or _lies_in(name, self._aside):
            return
        with _paused():
            if name not in self._made:
                _move(name, self._aside_of(name))
                _move(name + self._suffix, name)
        self._made.discard(name)
        self._aside.append(name)
        self._replaced.add(name)

    def _swap_out(self, name: str) -> None:
        with _paused():
            _move(name, name + self._suffix)
            _move(self._aside_of(name), name)

    def _hand_over(self, names: Container[str]) -> None:
        for file, name in list(self._opened.items()):
            if name in names and not file.closed and file.writable():
                file.flush()
                with contextlib.suppress(OSError), _OPEN(name, "ab") as real:
                    os.dup2(real.fileno(), file.fileno(), inheritable=False)
                del self._opened[file]

    def _flush(self) -> None:
        for file in [each for each in self._opened if not each.closed]:
            file.flush()

    def _aside_of(self, name: str) -> str:
        return f"{name}.kept-{self._mark}"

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
        if self._is_evaluation or name in self._replaced or name in self._appended:
            return
        for aside in sorted(glob.glob(f"{glob.escape(name)}.kept-[0-9]*-[0-9]*"), reverse=True):
            try:
                os.kill(int(aside.rsplit("-", 2)[1]), 0)
            except ProcessLookupError:
                with _paused():
                    _move(aside, name)
            except (OSError, ValueError):
                continue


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


def keep(earlier_as: str | None) -> None:
    """Training goes on, so what its start has written counts. It does nothing a second time."""
    for files in _entered[:1]:
        with _paused():
            files.keep(earlier_as)
        files.__exit__()


def after_the_replay() -> None:
    """Drops the lines that it has appended, which the logs have already."""
    for files in _entered[:1]:
        files.after_the_replay()


def real_name(path: str) -> str:
    """Of the file for which this one may be a start's own version."""
    return re.sub(r"\.new-\d+-\d+$", "", path)


_pauses = threading.local()


@contextlib.contextmanager
def _paused() -> Iterator[None]:
    was_paused, _pauses.is_on = getattr(_pauses, "is_on", False), True
    try:
        yield
    finally:
        _pauses.is_on = was_paused


def _in_charge() -> SparedFiles | None:
    files = _entered[-1] if _entered else None
    is_off = getattr(_pauses, "is_on", False) or scratch_writes.is_active()
    return files if files and files._thread == threading.get_ident() and not is_off else None


def _open(file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
    files = _in_charge()
    return (files.open if files else _OPEN)(file, mode, *arguments, **options)


@functools.cache
def _install_hook() -> None:
    def on_event(event: str, arguments: tuple) -> None:
        if not (_entered and event in _EVENTS and (files := _in_charge())):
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
