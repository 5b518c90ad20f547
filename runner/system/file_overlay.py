"""Sends what a thread does to files into a scratch folder, and leaves the real ones where they are.

It serves `spared_files.discarded`. Training may go on in another process meanwhile, so no file can be moved aside.
"""

import contextlib
import gc
import io
import os
import shutil
import tempfile
import threading
import uuid
from collections.abc import Callable, Container, Iterator
from typing import Any

# A larger file that is opened to be read and written is most likely a data set that is only read.
_MAX_COPIED_BYTES = 2**28
_OPEN = io.open
# Each with the method of `Overlay` that takes its place. `spared_files` hands on the calls of `open`.
_REPLACED = {(os, "open"): "create", (shutil, "rmtree"): "rmtree"}
_REPLACED |= {(os, name): name for name in ("unlink", "remove", "rmdir", "mkdir", "rename", "replace")}


class Overlay:
    """A file that exists gets a stand-in when it would change. A new one is really made, and deleted at the end."""

    def __init__(self, scratch: str) -> None:
        self.thread: int | None = threading.get_ident()  # None once it has ended.
        self._real = {method: getattr(*place) for place, method in _REPLACED.items()}
        self._made: dict[str, None] = {}
        self._scratch = scratch
        self._stand_ins: dict[str, str] = {}  # One that does not exist stands for a deleted file.
        self._deleted_folders: set[str] = set()

    @contextlib.contextmanager
    def laid(self, open_logs: Container[str]) -> Iterator[None]:
        """Stands in for the functions of `os` and `shutil`, and drops what is written to these open text files."""
        with contextlib.ExitStack() as undo:
            undo.callback(self._end)
            for (module, name), method in _REPLACED.items():
                undo.callback(setattr, module, name, self._real[method])
                setattr(module, name, self._for_its_thread(method))
            for log in _open_text_files(open_logs) if open_logs else ():
                undo.enter_context(_silenced(log))
            yield

    def path_to_write(self, file: Any, mode: str = "w") -> Any:
        name = _name_of(file)
        if name and self._is_protected(name) and os.path.isfile(name):
            is_small = os.path.getsize(name) <= _MAX_COPIED_BYTES
            if not is_small and "r" in mode:
                return file
            stand_in = self._stand_in(name)
            if is_small and "w" not in mode:
                with _OPEN(name, "rb") as source, _OPEN(stand_in, "wb") as target:
                    shutil.copyfileobj(source, target)
        elif name and not os.path.lexists(name):
            self._made[name] = None
        return self._stand_ins.get(name, file)

    def open(self, file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        is_written = bool(set(mode) & set("wax+"))
        file = self.path_to_write(file, mode) if is_written else self._stand_ins.get(_name_of(file), file)
        return _OPEN(file, mode, *arguments, **options)

    def create(self, file: Any, flags: int, *arguments: Any, **options: Any) -> Any:
        """Only notes a new file, such as a temporary one."""
        descriptor = self._real["create"](file, flags, *arguments, **options)
        if flags & os.O_EXCL and not options.get("dir_fd"):
            self._made[_name_of(file)] = None
        return descriptor

    def unlink(self, file: Any, **options: Any) -> None:
        name = _name_of(file)
        if not any(options.values()) and self._is_protected(name) and os.path.isfile(name):
            self._stand_in(name)
        else:
            self._real["unlink"](self._stand_ins.get(name, file), **options)

    remove = unlink

    def rmtree(self, folder: Any, *arguments: Any, **options: Any) -> None:
        if not (self._is_protected(name := _name_of(folder)) and os.path.isdir(name)):
            return self._real["rmtree"](folder, *arguments, **options)
        for inner, _, files in os.walk(name):
            self._deleted_folders.add(inner)
            for file in files:
                with contextlib.suppress(FileNotFoundError):
                    self.unlink(os.path.join(inner, file))

    def rmdir(self, folder: Any, **options: Any) -> None:
        if not any(options.values()) and self._is_protected(name := _name_of(folder)) and os.path.isdir(name):
            self._deleted_folders.add(name)
        else:
            self._real["rmdir"](folder, **options)

    def mkdir(self, folder: Any, *arguments: Any, **options: Any) -> None:
        if (name := _name_of(folder)) in self._deleted_folders:
            self._deleted_folders.remove(name)
        else:
            self._real["mkdir"](folder, *arguments, **options)
            self._made[name] = None

    def rename(self, source: Any, target: Any, **options: Any) -> None:
        if options or not os.path.isfile(name := _name_of(source)):
            self._real["rename"](source, target, **options)
            return
        with self.open(name, "rb") as reading, self.open(target, "wb") as writing:
            shutil.copyfileobj(reading, writing)
        self.unlink(name)

    replace = rename

    def _for_its_thread(self, method: str) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            is_ours = self.thread == threading.get_ident() and arguments
            return (getattr(self, method) if is_ours else self._real[method])(*arguments, **options)

        return call

    def _end(self) -> None:
        self.thread = None
        for name in reversed(self._made):
            with contextlib.suppress(OSError):
                (os.rmdir if os.path.isdir(name) else os.unlink)(name)

    def _is_protected(self, name: str) -> bool:
        """Whether it was there before, and has no stand-in yet."""
        return not (name in self._made or name in self._stand_ins or name.startswith(self._scratch))

    def _stand_in(self, name: str) -> str:
        self._stand_ins[name] = os.path.join(self._scratch, uuid.uuid4().hex)
        return self._stand_ins[name]


def _open_text_files(names: Container[str]) -> Iterator[io.TextIOWrapper]:
    """Only those that are written straight to a file, since a compressed stream would not survive a gap."""
    gc.unfreeze()  # Frozen objects are not listed.
    for each in [each for each in gc.get_objects() if type(each) is io.TextIOWrapper]:
        with contextlib.suppress(ValueError):  # It is detached.
            if type(each.buffer) is io.BufferedWriter and not each.closed and _name_of(each.name) in names:
                yield each


@contextlib.contextmanager
def _silenced(log: io.TextIOWrapper) -> Iterator[None]:
    log.flush()
    real = os.dup(number := log.fileno())
    with tempfile.TemporaryFile() as nowhere:
        os.dup2(nowhere.fileno(), number)
        try:
            yield
        finally:
            if not log.closed:
                log.flush()
                os.dup2(real, number)
            os.close(real)


def _name_of(file: Any) -> str:
    """Empty for a file descriptor."""
    return os.path.abspath(os.fsdecode(file)) if isinstance(file, str | bytes | os.PathLike) else ""
