"""A run's progress, read quickly enough for commands that look at a thousand runs."""

import contextlib
import json
import os
from pathlib import Path
from typing import NamedTuple

from runner.storage.checkpoint import catalog, recovery
from runner.storage.checkpoint.bookkeeping import Bookkeeping, Goal
from runner.storage.checkpoint.manifest import (
    MANIFEST,
    MAX_MANIFEST_BYTES,
    inexact_from,
    last_resume,
    read_regular_file,
)
from runner.system.errors import DamageError


class Saved(NamedTuple):
    step: int
    goal: Goal
    bookkeeping: Bookkeeping
    config: str
    restarts: int
    pruned: bool
    inexact_from: int | None
    last_resume: str | None

    def reaches(self, goal: Goal) -> bool:
        return self.bookkeeping.is_finished(self.step, goal)


def newest(run: Path) -> Saved | None:
    """Summarizes the run's newest readable checkpoint, if any.

    The manifest's checksum is left to `verify` and to a resume, as it costs more than everything else here together.
    """
    for entry in catalog.entries(run, "step"):
        with contextlib.suppress(DamageError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            record = json.loads(read_regular_file(entry.path / MANIFEST, MAX_MANIFEST_BYTES))["record"]
            return Saved(
                entry.step,
                Goal.of(record["fingerprint"]),
                Bookkeeping.read(record["bookkeeping"]),
                str(record["config"]),
                sum(event["event"] == "resume" for event in record["history"]),
                recovery.is_pruned(record["history"]),
                inexact_from(record["history"]),
                last_resume(record["history"]),
            )
        if not os.path.lexists(entry.path):  # The live run has replaced it.
            return newest(run)
    return None
