"""The checkpoints of a run, by name. Nothing here writes."""

import contextlib
import math
import re
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from runner.storage.checkpoint.files import Checkpoint
from runner.system.errors import DamageError, UsageError

CHECKPOINTS = "checkpoints"

Kind: TypeAlias = Literal["step", "best", "milestone"]
NAME = re.compile(r"(step|best|milestone)-(\d{10,})(?:\.(\d+))?")


class Entry(NamedTuple):
    """A checkpoint folder. Entries sort oldest first.

    `revision` tells apart saves of the same step, as when a resume adds to the history.
    """

    step: int
    revision: int
    kind: str
    path: Path


def entries(run: Path, kind: Kind | None = None) -> list[Entry]:
    """The run's checkpoint folders, newest first."""
    try:
        paths = list((run / CHECKPOINTS).iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise UsageError(f"Cannot list {run / CHECKPOINTS}: {error.strerror}.") from None
    names = ((NAME.fullmatch(path.name), path) for path in paths)
    found = [Entry(int(name[2]), int(name[3] or 0), name[1], path) for name, path in names if name]
    return sorted((entry for entry in found if kind in (None, entry.kind)), reverse=True)


def next_path(run: Path, kind: Kind, step: int) -> Path:
    revisions = [entry.revision for entry in entries(run, kind) if entry.step == step]
    return run / CHECKPOINTS / (f"{kind}-{step:010}" + (f".{max(revisions) + 1}" if revisions else ""))


def readable(run: Path, kind: Kind | None = None) -> list[Checkpoint]:
    """The checkpoints that have an intact manifest, newest first."""
    found = []
    for entry in entries(run, kind):
        with contextlib.suppress(DamageError):
            found.append(Checkpoint.open(entry.path))
    return found


def is_final(best_policy: Checkpoint) -> bool:
    """Whether it was scored only because its run ended there. If the run trains on, it no longer counts."""
    return bool(best_policy.record.bookkeeping.get("final"))


def best(run: Path, *, with_final: bool = True) -> Checkpoint | None:
    scored = [each for each in readable(run, "best") if not math.isnan(each.record.bookkeeping["score"])]
    scored = [each for each in scored if with_final or not is_final(each)]
    return max(scored, key=lambda each: each.record.bookkeeping["score"], default=None)
