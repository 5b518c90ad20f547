"""Finds the checkpoint that a path given by the user refers to."""

import glob
import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from runner.storage.checkpoint import catalog
from runner.storage.checkpoint.catalog import CHECKPOINTS
from runner.storage.checkpoint.files import POLICY, Checkpoint
from runner.storage.checkpoint.manifest import MANIFEST
from runner.system.errors import DamageError, UsageError, did_you_mean, require
from runner.system.text import listing

_Result = TypeVar("_Result")
_MAX_SEARCHED = 2000
_SAVED_MODEL_FOLDERS = ("variables", "assets")  # In an export.


def is_checkpoint(folder: Path) -> bool:
    return os.path.exists(folder / MANIFEST) or os.path.exists(folder / POLICY)


def locate(path: Path, step: int | str | None = None) -> Path:
    """`path` is a run, a checkpoint, or any file in either. `step` is a number or "best"."""
    _refuse_dopamine_checkpoint(path)
    require_exists(path)
    folder = path if path.is_dir() else path.parent
    if folder.name in _SAVED_MODEL_FOLDERS and is_checkpoint(folder.parent):
        folder = folder.parent
    if is_checkpoint(folder) and step is None:
        return folder
    outer = [Path(os.path.normpath(folder / up)) for up in (".", "..", "../..")]
    inside_a_run = is_checkpoint(folder) or folder.resolve().name == CHECKPOINTS
    run = next((each for each in (outer if inside_a_run else outer[:1]) if catalog.entries(each)), None)
    if run is None:
        require(not is_checkpoint(folder), f"{folder} is a single checkpoint, outside any run. Leave out --step.")
        raise UsageError(
            f"{folder} holds no checkpoint: looked for {MANIFEST} and {CHECKPOINTS}/step-*.{nearby(folder)}"
        )

    if step == "best":
        best = catalog.best(run)
        if best is None:
            raise UsageError(f"{run} has no best policy yet: one is kept after the first evaluation.")
        return best.path
    # A whole checkpoint is preferred to a policy alone.
    found = [*catalog.entries(run, "step"), *catalog.entries(run)]
    for entry in found:
        if step in (None, entry.step):
            return entry.path
    steps = ", ".join(map(str, sorted({entry.step for entry in found})))
    raise UsageError(f"{run} has no checkpoint of step {step}. It has: {steps}.")


def _refuse_dopamine_checkpoint(path: Path) -> None:
    """Raises UsageError for a Dopamine checkpoint. Its usual path, like tf_ckpt-199, is only a prefix of file names."""
    folder = path if os.path.isdir(path) else path.parent
    is_meant = os.path.exists(path) or path.name.startswith("tf_ckpt-")
    saved = [name for each in (folder, folder / CHECKPOINTS) for name in glob.glob("tf_ckpt-*.index", root_dir=each)]
    if is_meant and saved and not (is_checkpoint(folder) or catalog.entries(folder)):
        raise UsageError(
            f"{path} is a checkpoint of Dopamine. Import it as a run first:  "
            f"python -m runner import {shlex.quote(str(path))} --base_dir NEW --gin FILE --env ID"
        )


def read(path: Path, step: int | str | None, reader: Callable[[Checkpoint], _Result]) -> _Result:
    """Applies `reader` to the checkpoint that `locate` finds. If a live run prunes it meanwhile, looks again."""
    while True:
        folder = locate(path, step)
        try:
            return reader(Checkpoint.open(folder))
        except DamageError as error:
            if os.path.lexists(folder):
                hint = "`verify` on the run lists the intact checkpoints; choose one with --step."
                raise DamageError(f"{error.message}\n{hint}") from None


def open_checkpoint(path: Path, step: int | str | None) -> Checkpoint:
    return read(path, step, lambda checkpoint: checkpoint)


def require_exists(path: Path) -> None:
    if not os.path.exists(path):
        raise UsageError(f"There is no {path}.{nearby(path)}")


def is_within(path: Path, checkpoint: Path) -> bool:
    """Whether `path` is this checkpoint or lies in it, rather than naming its run. A link to a file is not followed."""
    return (path if path.is_dir() else path.parent).resolve().is_relative_to(checkpoint.resolve())


def nearby(path: Path) -> str:
    """Lines to append to an error message, listing the runs or files near `path`."""
    existing = next(each for each in (path, *path.parents) if os.path.isdir(each))
    runs: list[str] = []
    names: list[str] = []
    for searched, (folder, subfolders, files) in enumerate(os.walk(existing)):
        names = names or sorted(subfolders + files)
        is_run = CHECKPOINTS in subfolders
        if is_run:
            runs.append(os.path.normpath(folder))
        deep = len(Path(folder).relative_to(existing).parts) >= 3
        subfolders[:] = [] if is_run or deep else sorted(name for name in subfolders if name[0] != ".")
        if searched == _MAX_SEARCHED:
            break
    if runs:
        hint = did_you_mean(str(path), runs) if existing != path else ""
        return f"{hint}\nRuns nearby: {listing(runs)}"
    return f"\n{existing} holds: {listing(names) or 'nothing'}"
