"""The run folder: its default name, and whether it holds a run, nothing, or someone else's files."""

import contextlib
import fnmatch
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from runner.storage.checkpoint import catalog, locate
from runner.storage.checkpoint.catalog import CHECKPOINTS
from runner.storage.lock import LOCK, TOKEN
from runner.storage.mirror_note import MIRROR_NOTE
from runner.system import disk
from runner.system.errors import UsageError, require

CONFIG = "config.gin"
METRICS = "metrics.jsonl"
SWEEP = ".sweep"  # Beside the runs of a sweep.

# What a killed start, a scheduler or a file system leaves in a folder that is otherwise empty.
_LITTER = (
    *(LOCK, TOKEN, MIRROR_NOTE, ".tmp-*"),
    *(".nfs*", ".DS_Store", "lost+found", "slurm-*.out", "slurm-*.err", "slurm-*.crashes"),
)


def default_folder(files: Sequence[str], env_id: str, seed: int) -> Path:
    words = [*map(config_name, files), env_id, f"seed{seed}"]
    return Path("runs", re.sub(r"[^\w.]+", "-", "-".join(words).lower()))


def config_name(file: str) -> str:
    parts = Path(file).with_suffix("").parts
    return "-".join(parts[len(parts) - parts[::-1].index("configs") :] if "configs" in parts[:-1] else parts[-1:])


def name_of_configs(files: Sequence[str]) -> str:
    """What to call the runs of these files, or "" if one is a run's own config, whose name says nothing."""
    return "" if any(Path(file).name == CONFIG for file in files) else " ".join(map(config_name, files))


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.lexists(each))


def require_usable_path(folder: Path, flag: str, way_out: str = "Choose another.") -> None:
    """Requires that the folder exists or can be made, and is not among a run's checkpoints, which get pruned.

    `flag` begins the error message.
    """
    for outer in (folder.resolve(), *folder.resolve().parents):
        is_inside = outer.name == CHECKPOINTS and catalog.entries(outer.parent)
        require(not is_inside, f"{flag} lies inside the run {outer.parent}, among its checkpoints. {way_out}")
    existing = nearest_existing(folder)
    require(os.path.isdir(existing), f"{flag}: {existing} is not a folder. Choose another.")


def holds_run(folder: Path) -> bool:
    """False if a new run may start here. Raises UsageError if the folder is not ours to use."""
    if catalog.entries(folder):
        return True
    require_usable_path(folder, f"--base_dir {folder}", "Pass the run to resume it, or fork one of its checkpoints.")
    require(
        not locate.is_checkpoint(folder),
        f"--base_dir {folder} is a single checkpoint, not a run. Start a run from it with fork.",
    )
    if not os.path.lexists(folder):
        return False

    names = _contents(folder)
    saved = _contents(folder / CHECKPOINTS) if (folder / CHECKPOINTS).is_dir() else None
    if saved == []:
        names.remove(CHECKPOINTS)
    # A run commits step 0 before it logs, so our logs without a checkpoint mean damage, not a new run.
    if {CONFIG, METRICS} <= set(names) or any(name.startswith("damaged-") for name in saved or ()):
        return True
    require(
        not names,
        f"--base_dir {folder} holds files that are not a run of ours, so nothing was written. "
        f"Choose a new or empty folder, such as {folder / 'run'}.{locate.nearby(folder) if names else ''}",
    )
    return False


def _contents(folder: Path) -> list[str]:
    try:
        paths = list(folder.iterdir())
    except OSError as error:
        raise UsageError(f"Cannot list {folder}: {error.strerror}.") from None
    return contents_among(path.name for path in paths if not _is_our_output(path))


def contents_among(names: Iterable[str]) -> list[str]:
    return [name for name in names if not any(fnmatch.fnmatch(name, pattern) for pattern in _LITTER)]


def _is_our_output(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return any(os.path.samestat(path.stat(), os.fstat(descriptor)) for descriptor in (1, 2))
    return False


def move_aside(folder: Path) -> Path:
    folder = folder.resolve()
    require(
        not Path.cwd().is_relative_to(folder) and not os.path.ismount(folder),
        f"--fresh cannot move {folder}: it is the working folder or a mount point. Use another --base_dir.",
    )
    target = disk.unused_name(folder.with_name(f"{folder.name}.old"))
    with disk.writing(folder.parent):
        disk.rename(folder, target)
    return target
