"""Finds what a path that the user gave refers to: a checkpoint, some runs, or a folder in which a run may start."""

import contextlib
import glob
import os
import re
import shlex
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from runner.storage.checkpoint import Checkpoint
from runner.storage.layout import (
    CHECKPOINTS,
    CODE,
    CONFIG,
    MANIFEST,
    METRICS,
    POLICY,
    SWEEP,
    WITNESSES,
    Location,
    without_litter,
)
from runner.storage.saved_run import SavedRun
from runner.system.console import say
from runner.system.errors import DamageError, UsageError, did_you_mean, require
from runner.system.text import listing

_Result = TypeVar("_Result")
_MAX_SEARCHED = 2000
_SAVED_MODEL_FOLDERS = ("variables", "assets")  # In an export.
_HIDDEN_OR_MOVED_ASIDE = re.compile(r"\..*|.*\.old(\.\d+)?", re.DOTALL)


def open_checkpoint(given: Location | Path, step: int | str | None = None) -> Checkpoint:
    return read_checkpoint(given, step, lambda checkpoint: checkpoint)


def read_checkpoint(given: Location | Path, step: int | str | None, reader: Callable[[Checkpoint], _Result]) -> _Result:
    """Applies `reader` to the checkpoint that `locate` finds. If a live run prunes it meanwhile, looks again."""
    while True:
        folder = locate(given, step)
        try:
            return reader(Checkpoint.open(folder))
        except DamageError as error:
            if os.path.lexists(folder.path):
                hint = "`verify` on the run lists the intact checkpoints; choose one with --step."
                raise DamageError(f"{error.message}\n{hint}") from None


def locate(given: Location | Path, step: int | str | None = None) -> Location:
    """A checkpoint's folder. What is `given` is a run, a checkpoint, or any file in either. `step` may be "best"."""
    location = Location.of(given)
    _refuse_dopamine_checkpoint(location.path)
    require_exists(location)
    folder = location.path if location.path.is_dir() else location.path.parent
    if folder.name in _SAVED_MODEL_FOLDERS and is_checkpoint(folder.parent):
        folder = folder.parent
    shown = location.at(folder)
    if is_checkpoint(folder) and step is None:
        return shown
    outer = [SavedRun(location.at(Path(os.path.normpath(folder / up)))) for up in (".", "..", "../..")]
    inside_a_run = is_checkpoint(folder) or folder.resolve().name == CHECKPOINTS
    run = next((each for each in (outer if inside_a_run else outer[:1]) if each.entries()), None)
    if run is None:
        require(not is_checkpoint(folder), f"{shown} is a single checkpoint, outside any run. Leave out --step.")
        raise UsageError(f"{shown} holds no checkpoint: looked for {MANIFEST} and {CHECKPOINTS}/step-*.{nearby(shown)}")

    if step == "best":
        if (best := run.best()) is None:
            raise UsageError(f"{run} has no best policy yet: one is kept after the first evaluation.")
        return best.location
    # A whole checkpoint is preferred to a policy alone.
    found = [*run.entries("step"), *run.entries()]
    for entry in found:
        if step in (None, entry.step):
            return location.at(entry.path)
    steps = ", ".join(map(str, sorted({entry.step for entry in found})))
    raise UsageError(f"{run} has no checkpoint of step {step}. It has: {steps}.")


def is_checkpoint(folder: Path) -> bool:
    return os.path.exists(folder / MANIFEST) or os.path.exists(folder / POLICY)


def is_within(path: Path, checkpoint: Path) -> bool:
    """Whether `path` is this checkpoint or lies in it, rather than naming its run. A link to a file is not followed."""
    return (path if path.is_dir() else path.parent).resolve().is_relative_to(checkpoint.resolve())


def find_runs(roots: Sequence[Location]) -> list[SavedRun]:
    """Each root is a folder above runs, a run, or anything inside one. No run is listed twice."""
    found: dict[Path, SavedRun] = {}
    for root in roots:
        require_exists(root)
        around = (SavedRun(root.at(Path(os.path.normpath(root.path / up)))) for up in ("..", "../..", "../../.."))
        runs = (list(runs_below(root)) if root.path.is_dir() else []) or list(filter(_is_run, around))[:1]
        require(runs, f"There is no run at or below {root}: looked for {CHECKPOINTS}/ and {METRICS}.")
        for run in runs:
            found.setdefault(run.path.resolve(), run)
    return list(found.values())


def runs_below(root: Location, ordered_in: Callable[[Path], Collection[str]] = lambda _: ()) -> Iterator[SavedRun]:
    """The runs at or below `root`. `ordered_in` names the runs that a sweep's folder lists, started or not."""
    seen: set[tuple[int, int]] = set()

    def walk(folder: Path) -> Iterator[SavedRun]:
        run = SavedRun(root.at(folder))
        try:
            found = folder.stat()
            with os.scandir(folder) as entries:
                is_folder = {each.name: os.path.isdir(each) if each.is_symlink() else each.is_dir() for each in entries}
            is_run = (CHECKPOINTS in is_folder or METRICS in is_folder) and _is_run(run)
        except (OSError, UsageError):
            say(f"Skipped {run}, which cannot be listed.")
            return
        if (found.st_dev, found.st_ino) in seen:  # A link leads here a second time.
            return
        seen.add((found.st_dev, found.st_ino))
        if is_run:
            yield run
            is_folder.pop(CHECKPOINTS, None)
        ordered = ordered_in(folder) if SWEEP in is_folder else ()
        inner = (name for name in is_folder if is_folder[name] and not _HIDDEN_OR_MOVED_ASIDE.fullmatch(name))
        for name in sorted({*ordered, *inner}):
            yield from [SavedRun(run.location / name)] if name in ordered else walk(folder / name)

    return walk(root.path)


def holds_run(run: SavedRun, *, is_shared: bool = False) -> bool:
    """For a --base_dir. False if a new run may start there. Raises UsageError if the folder is not ours to use."""
    if run.entries():
        return True
    folder, flag = run.path, f"--base_dir {run}"
    require_usable_path(folder, flag, "Pass the run to resume it, or fork one of its checkpoints.")
    require(not is_checkpoint(folder), f"{flag} is a single checkpoint, not a run. Start a run from it with fork.")
    if not os.path.lexists(folder):
        return False

    names = _contents(folder)
    saved = _contents(folder / CHECKPOINTS) if (folder / CHECKPOINTS).is_dir() else None
    if saved == []:
        names.remove(CHECKPOINTS)
    # A run commits step 0 before it logs, so our logs without a checkpoint mean damage, not a new run.
    if {CONFIG, METRICS} <= set(names) or any(name.startswith("damaged-") for name in saved or ()):
        return True
    names = [name for name in names if not is_shared or name in (CONFIG, METRICS, CODE, WITNESSES)]
    require(
        not names,
        f"{flag} holds files that are not a run of ours, so nothing was written. "
        f"Choose a new or empty folder, such as {run.location / 'run'}.{nearby(run.location) if names else ''}",
    )
    return False


def require_usable_path(folder: Path, flag: str, way_out: str = "Choose another.") -> None:
    """Requires that the folder exists or can be made, and is not among a run's checkpoints, which get pruned.

    `flag` begins the error message.
    """
    for outer in (folder.resolve(), *folder.resolve().parents):
        is_inside = outer.name == CHECKPOINTS and SavedRun(outer.parent).entries()
        require(not is_inside, f"{flag} lies inside the run {outer.parent}, among its checkpoints. {way_out}")
    existing = nearest_existing(folder)
    require(os.path.isdir(existing), f"{flag}: {existing} is not a folder. Choose another.")


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.lexists(each))


def require_exists(location: Location) -> None:
    if not os.path.exists(location.path):
        raise UsageError(f"There is no {location}.{nearby(location)}")


def nearby(location: Location) -> str:
    """Lines to append to an error message, listing the runs or files near `location`."""
    existing = next(each for each in (location.path, *location.path.parents) if os.path.isdir(each))
    runs: list[str] = []
    names: list[str] = []
    for searched, (folder, subfolders, files) in enumerate(os.walk(existing)):
        names = names or sorted(subfolders + files)
        is_run = CHECKPOINTS in subfolders
        if is_run:
            runs.append(str(location.at(Path(os.path.normpath(folder)))))
        deep = len(Path(folder).relative_to(existing).parts) >= 3
        subfolders[:] = [] if is_run or deep else sorted(name for name in subfolders if name[0] != ".")
        if searched == _MAX_SEARCHED:
            break
    if runs:
        hint = did_you_mean(str(location), runs) if existing != location.path else ""
        return f"{hint}\nRuns nearby: {listing(runs)}"
    return f"\n{location.at(existing)} holds: {listing(names) or 'nothing'}"


def _is_run(run: SavedRun) -> bool:
    """Even one that has lost its checkpoints counts: the user must hear about those."""
    has_logs = all(os.path.exists(run.path / name) for name in (CONFIG, METRICS))
    return has_logs or (os.access(run.path / CHECKPOINTS, os.R_OK) and bool(run.entries()))


def _refuse_dopamine_checkpoint(path: Path) -> None:
    """Raises UsageError for a Dopamine checkpoint. Its usual path, like tf_ckpt-199, is only a prefix of file names."""
    folder = path if os.path.isdir(path) else path.parent
    is_meant = os.path.exists(path) or path.name.startswith("tf_ckpt-")
    saved = [name for each in (folder, folder / CHECKPOINTS) for name in glob.glob("tf_ckpt-*.index", root_dir=each)]
    if is_meant and saved and not (is_checkpoint(folder) or SavedRun(folder).entries()):
        raise UsageError(
            f"{path} is a checkpoint of Dopamine. Import it as a run first:  "
            f"python -m runner import {shlex.quote(str(path))} --base_dir NEW --gin FILE --env ID"
        )


def _contents(folder: Path) -> list[str]:
    try:
        paths = list(folder.iterdir())
    except OSError as error:
        raise UsageError(f"Cannot list {folder}: {error.strerror}.") from None
    return without_litter(path.name for path in paths if not _is_our_output(path))


def _is_our_output(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return any(os.path.samestat(path.stat(), os.fstat(descriptor)) for descriptor in (1, 2))
    return False
