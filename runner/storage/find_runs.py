"""Finds the run folders that paths given by the user refer to."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from runner.storage.checkpoint import catalog, locate
from runner.storage.checkpoint.catalog import CHECKPOINTS
from runner.storage.run_folder import CONFIG, METRICS, SWEEP
from runner.system.console import say
from runner.system.errors import UsageError, require

_HIDDEN_OR_MOVED_ASIDE = re.compile(r"\..*|.*\.old(\.\d+)?", re.DOTALL)


def find_runs(roots: Sequence[Path]) -> list[Path]:
    """Each root is a folder above runs, a run, or anything inside one. No run is listed twice."""
    found: dict[Path, Path] = {}
    for root in roots:
        locate.require_exists(root)
        around = (Path(os.path.normpath(root / up)) for up in ("..", "../..", "../../.."))
        runs = (list(runs_below(root)) if root.is_dir() else []) or list(filter(_is_run, around))[:1]
        require(runs, f"There is no run at or below {root}: looked for {CHECKPOINTS}/ and {METRICS}.")
        for run in runs:
            found.setdefault(run.resolve(), run)
    return list(found.values())


def runs_below(root: Path, ordered_in: Callable[[Path], Collection[str]] = lambda _: ()) -> Iterator[Path]:
    """The runs at or below `root`. `ordered_in` names the runs that a sweep's folder lists, started or not."""
    seen: set[tuple[int, int]] = set()

    def walk(folder: Path) -> Iterator[Path]:
        try:
            found = folder.stat()
            with os.scandir(folder) as entries:
                is_folder = {each.name: os.path.isdir(each) if each.is_symlink() else each.is_dir() for each in entries}
            is_run = (CHECKPOINTS in is_folder or METRICS in is_folder) and _is_run(folder)
        except (OSError, UsageError):
            say(f"Skipped {folder}, which cannot be listed.")
            return
        if (found.st_dev, found.st_ino) in seen:  # A link leads here a second time.
            return
        seen.add((found.st_dev, found.st_ino))
        if is_run:
            yield folder
            is_folder.pop(CHECKPOINTS, None)
        ordered = ordered_in(folder) if SWEEP in is_folder else ()
        inner = (name for name in is_folder if is_folder[name] and not _HIDDEN_OR_MOVED_ASIDE.fullmatch(name))
        for name in sorted({*ordered, *inner}):
            yield from [folder / name] if name in ordered else walk(folder / name)

    return walk(root)


def _is_run(folder: Path) -> bool:
    """Whether the folder is a run, even one that has lost its checkpoints: the user must hear about those."""
    has_logs = all(os.path.exists(folder / name) for name in (CONFIG, METRICS))
    return has_logs or (os.access(folder / CHECKPOINTS, os.R_OK) and bool(catalog.entries(folder)))
