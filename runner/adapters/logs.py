"""The log files of a loop that is not ours. Each start empties them before the runner is called, so they are saved."""

import contextlib
import gc
import io
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from runner.interface.state import Blob, State
from runner.system import machine
from runner.system.audit import AUDIT
from runner.system.project import module_of

_CHUNK_BYTES = 2**20


class Logs:
    """Those that are open with "w", and those to which the loop appends. `held` are the loop's objects by name."""

    def __init__(self, held: Mapping[str, Any]) -> None:
        self._open = {name: each for name, each in held.items() if is_log(each)}
        # Others are out of the walk's sight, as that of a logging handler is.
        others = [each for each in gc.get_objects() if type(each) is io.TextIOWrapper and is_log(each)]
        self._open |= {os.path.relpath(each.name): each for each in others if each not in self._open.values()}
        self._appended: set[str] = set()
        self._folder = os.getcwd()

    def get_state(self) -> State:
        self._appended |= {os.path.relpath(each, self._folder) for each in list(AUDIT.appended)}
        return {
            "open": {name: list(_chunks_of_open(file)) for name, file in self._open.items()},
            "appended": {name: list(_chunks_of(os.path.join(self._folder, name))) for name in sorted(self._appended)},
        }

    def set_state(self, state: State) -> None:
        for name, chunks in state["open"].items():
            if (file := self._open.get(name)) and not file.closed:
                file.seek(0)
                file.truncate()
                getattr(file, "buffer", file).writelines(chunk.arrays["bytes"].data for chunk in chunks)
                file.flush()
                file.seek(0, os.SEEK_END)
        self._appended |= state["appended"].keys()
        for name, chunks in state["appended"].items():
            _put_back_if_begun_anew(os.path.join(self._folder, name), b"".join(each.arrays["bytes"] for each in chunks))


def is_log(value: Any) -> bool:
    """A file that was emptied when it was opened."""
    with contextlib.suppress(AttributeError, ValueError):  # It lies in memory, or has been taken apart.
        if module_of(type(value)) == "_io" and not value.closed and "w" in value.mode:
            return isinstance(value.name, str | os.PathLike) and os.path.isfile(value.name)
    return False


def _put_back_if_begun_anew(name: str, saved: bytes) -> None:
    """One that still has its lines stays as it is, since other runs may share it."""
    if machine.is_new(name):
        with AUDIT.paused(), open(name, "r+b") as file:
            if file.read(len(saved)) != saved:
                file.seek(0)
                file.write(saved)
                file.truncate()


def _chunks_of_open(file: Any) -> Iterator[Blob]:
    if not file.closed:
        file.flush()
    is_listed = not file.closed and os.path.isdir("/proc/self/fd")
    return _chunks_of(f"/proc/self/fd/{file.fileno()}" if is_listed else file.name)


def _chunks_of(name: str) -> Iterator[Blob]:
    if os.path.isfile(name):
        with AUDIT.paused(), open(name, "rb") as written:
            while chunk := written.read(_CHUNK_BYTES):
                yield Blob({"bytes": np.frombuffer(chunk, np.uint8)})
