"""Why a run stopped, or why its last start failed.

A refusal must leave the run folder untouched, so a failure is noted beside it, in .failures/NAME.json.
"""

import contextlib
import json
import os
from pathlib import Path
from typing import NamedTuple

from runner.storage.checkpoint import catalog
from runner.system import disk
from runner.system.errors import RunnerError, last_words

FAILURES = ".failures"
_STOPPED = ".stopped"


class Failure(NamedTuple):
    exit_status: int
    why: str

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        return cls(error.exit_status if isinstance(error, RunnerError) else RunnerError.exit_status, last_words(error))


def note_stop(run: Path, reason: str | None) -> None:
    """Records why the run stopped, or removes the note if `reason` is None. Only the run's writer may call it."""
    with contextlib.suppress(OSError):
        if reason:
            (run / _STOPPED).write_text(reason)
        else:
            (run / _STOPPED).unlink()


def stop_reason(run: Path) -> str:
    with contextlib.suppress(OSError, ValueError):
        return f"by {(run / _STOPPED).read_text()[:100]}"
    return ""


def note_failure(run: Path, failure: Failure) -> None:
    """Records why a start failed. The note only informs `status`, so a failure to write it is ignored."""
    note = _note(run)
    with contextlib.suppress(OSError):
        note.parent.mkdir(exist_ok=True)
        disk.replace_file(note, json.dumps({**failure._asdict(), "checkpoint": _newest_name(run)}).encode())


def clear_failure(run: Path) -> None:
    note = _note(run)
    with contextlib.suppress(OSError):
        note.unlink()
        note.parent.rmdir()


def last_failure(run: Path) -> Failure | None:
    """The recorded failure, unless the newest checkpoint has changed since, as when a newer copy replaces the run."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        noted = json.loads(_note(run).read_bytes())
        if noted["checkpoint"] == _newest_name(run):
            return Failure(int(noted["exit_status"]), str(noted["why"]))
    return None


def _note(run: Path) -> Path:
    if run.name in ("", "..") or os.path.islink(run):
        run = run.resolve()
    return Path(os.path.dirname(run), FAILURES, f"{run.name}.json")


def _newest_name(run: Path) -> str | None:
    return next((entry.path.name for entry in catalog.entries(run, "step")), None)
