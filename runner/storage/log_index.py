""".log-index, which spares a start from parsing the whole log. Losing it costs only that time.

It is JSON under zlib, whose checksum finds any damage.
"""

import contextlib
import json
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c

import runner
from runner.system import disk

INDEX = ".log-index"

_BYTES_AT_ONCE = 2**18


class Prefix(NamedTuple):
    """The first bytes of a file."""

    size: int = 0
    checksum: int = 0

    def plus(self, data: bytes) -> "Prefix":
        return Prefix(self.size + len(data), google_crc32c.extend(self.checksum, data))

    def read_from(self, path: Path) -> Iterator[bytes]:
        """Raises ValueError at the end if the file began otherwise."""
        found = Prefix()
        with path.open("rb") as file:
            while data := file.read(min(_BYTES_AT_ONCE, self.size - found.size)):
                found = found.plus(data)
                yield data
        if found != self:
            raise ValueError(f"{path} has changed.")


class Mark(NamedTuple):
    """A place after some `lines` of the log, and the same place in the event file. `step` is the highest up to it."""

    step: int = -1
    lines: int = 0
    log: Prefix = Prefix()
    events: Prefix = Prefix()


class Index(NamedTuple):
    """The last marks, in order. Once its writer has closed the two files, it also has their stamps."""

    marks: Sequence[Mark] = ()
    stamps: Sequence[Any] = ()

    @classmethod
    def read(cls, run: Path) -> "Index":
        with contextlib.suppress(OSError, zlib.error, ValueError, TypeError):
            version, marks, stamps = json.loads(zlib.decompress((run / INDEX).read_bytes()))
            if version == runner.__version__:  # Another may make other events of the same lines.
                return cls([Mark(step, n, Prefix(*log), Prefix(*events)) for step, n, log, events in marks], stamps)
        return cls()

    def write(self, run: Path) -> None:
        with contextlib.suppress(OSError):
            disk.replace_file(run / INDEX, zlib.compress(json.dumps([runner.__version__, *self]).encode()))


def stamp_of(found: os.stat_result) -> list[int]:
    """It changes when the file is written, replaced, copied or linked."""
    return [found.st_ino, found.st_size, found.st_ctime_ns]
