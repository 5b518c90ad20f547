"""What a run folder notes about its mirror, so that `status` and `sweep` need not ask the store."""

import contextlib
import json
from pathlib import Path
from typing import NamedTuple

from runner.storage.checkpoint import catalog
from runner.system import disk

MIRROR_NOTE = ".mirror"


class MirrorNote(NamedTuple):
    """`step` and `checkpoint` are of the newest one that the mirror has, and `problem` is why it gets no more."""

    url: str
    step: int | None = None
    checkpoint: str = ""
    problem: str = ""

    def has_last_save(self, run: Path) -> bool:
        return [entry.path.name for entry in catalog.entries(run, "step")[:1]] == [self.checkpoint]


def read(run: Path) -> MirrorNote | None:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return MirrorNote(**json.loads((run / MIRROR_NOTE).read_bytes()))
    return None


def write(run: Path, note: MirrorNote) -> None:
    with contextlib.suppress(OSError):
        disk.replace_file(run / MIRROR_NOTE, json.dumps(note._asdict()).encode())
