"""What lies where in a run's folder, and what that folder is called. docs/development.md describes the formats."""

import dataclasses
import fnmatch
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from runner.system.errors import RunnerError, last_words

CHECKPOINTS = "checkpoints"
MANIFEST, POLICY = "manifest.json", "policy.safetensors"  # In each checkpoint.
CONFIG = "config.gin"
METRICS = "metrics.jsonl"
# The texts that the manifests name by their hashes. No resume needs them, so damage only makes messages less helpful.
CODE = "code.zip"
# Each line is a JSON list of a manifest's SHA-256, that of its witness, and the witness. A run resumes without it, too.
WITNESSES = "witnesses.jsonl"
LOCK, TOKEN = ".lock", ".writer"
STOP_NOTE, MIRROR_NOTE = ".stopped", ".mirror"
SCRATCH = ".tmp-"  # Begins the name of whatever is not whole yet.
SWEEP, _FAILURES = ".sweep", ".failures"  # Beside the runs.

# What a killed start, a scheduler or a file system leaves in a folder that is otherwise empty.
_LITTER = (
    *(LOCK, TOKEN, MIRROR_NOTE, f"{SCRATCH}*"),
    *(".nfs*", ".DS_Store", "lost+found", "slurm-*.out", "slurm-*.err", "slurm-*.crashes"),
)

Kind: TypeAlias = Literal["step", "best", "milestone"]
CHECKPOINT_NAME = re.compile(r"(step|best|milestone)-(\d{10,})(?:\.(\d+))?")


class StandIn(NamedTuple):
    """A `folder` that the user knows by another `name`, as a scratch folder stands for a mirror's URL.

    `fetch` is given each file of a checkpoint before that is read.
    """

    folder: Path
    name: str
    fetch: Callable[[Path], None] = lambda _: None


@dataclasses.dataclass(frozen=True)
class Location:
    """A local path, which prints as the user knows it."""

    path: Path
    stand_in: StandIn | None = dataclasses.field(default=None, compare=False)

    @classmethod
    def of(cls, given: "Location | Path") -> "Location":
        return given if isinstance(given, Location) else cls(given)

    def at(self, path: Path) -> "Location":
        """Another path, which was reached from this one."""
        return Location(path, self.stand_in)

    def __truediv__(self, name: str) -> "Location":
        return self.at(self.path / name)

    def __str__(self) -> str:
        if self.stand_in and self.path.is_relative_to(self.stand_in.folder):
            return "/".join([self.stand_in.name, *self.path.relative_to(self.stand_in.folder).parts])
        return str(self.path)


class Entry(NamedTuple):
    """A checkpoint's folder. Entries sort oldest first.

    `repeat` tells apart saves of the same step, as when a resume adds to the history.
    """

    step: int
    repeat: int
    kind: str
    path: Path


class Failure(NamedTuple):
    """Why a start failed."""

    exit_status: int
    why: str

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        return cls(error.exit_status if isinstance(error, RunnerError) else RunnerError.exit_status, last_words(error))


class MirrorNote(NamedTuple):
    """It spares `status` and `sweep` from asking the store.

    `step` and `checkpoint` are of the newest one that the mirror has, and `problem` is why it gets no more.
    """

    url: str
    step: int | None = None
    checkpoint: str = ""
    problem: str = ""


def failure_note(run: Path) -> Path:
    """It lies beside the run, since a refusal must leave the run's folder untouched."""
    if run.name in ("", "..") or os.path.islink(run):
        run = run.resolve()
    return Path(os.path.dirname(run), _FAILURES, f"{run.name}.json")


def archived_source(module: str, digest: str) -> str:
    return f"source/{module}-{digest}.py"


def archived_diff(digest: str) -> str:
    return f"diffs/{digest}.diff"


def without_litter(names: Iterable[str]) -> list[str]:
    return [name for name in names if not any(fnmatch.fnmatch(name, pattern) for pattern in _LITTER)]


def default_folder(files: Sequence[str], env_id: str, seed: int) -> Path:
    words = [*map(config_name, files), env_id, f"seed{seed}"]
    return Path("runs", re.sub(r"[^\w.]+", "-", "-".join(words).lower()))


def config_name(file: str) -> str:
    parts = Path(file).with_suffix("").parts
    return "-".join(parts[len(parts) - parts[::-1].index("configs") :] if "configs" in parts[:-1] else parts[-1:])


def name_of_configs(files: Sequence[str]) -> str:
    """What to call the runs of these files, or "" if one is a run's own config, whose name says nothing."""
    return "" if any(Path(file).name == CONFIG for file in files) else " ".join(map(config_name, files))
