"""The run folders that a person means by some paths."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from runner.checkpoint import catalog, locate
from runner.checkpoint.catalog import CHECKPOINTS
from runner.errors import UsageError, require
from runner.folder import CONFIG, METRICS

_MOVED_ASIDE = re.compile(r".*\.old(\.\d+)?")


def find_runs(roots: Sequence[Path]) -> list[Path]:
    """Each root is a folder above runs, a run, or anything inside one. No run is listed twice."""
    found: dict[Path, Path] = {}
    for root in roots:
        if not os.path.exists(root):
            raise UsageError(f"There is no {root}.{locate.nearby(root)}")
        around = (Path(os.path.normpath(root / up)) for up in ("..", "../..", "../../.."))
        runs = list(_runs_below(root)) or list(filter(_is_run, around))[:1]
        require(runs, f"There is no run at or below {root}: looked for {CHECKPOINTS}/ and {METRICS}.")
        for run in runs:
            found.setdefault(run.resolve(), run)
    return list(found.values())


def _runs_below(root: Path) -> Iterator[Path]:
    seen = set()
    for name, subfolders, _ in os.walk(root, followlinks=True):
        folder = Path(name)
        is_new = folder.resolve() not in seen
        seen.add(folder.resolve())
        if is_new and _is_run(folder):
            yield folder
        subfolders[:] = sorted(each for each in subfolders if is_new and not _is_skipped(folder / each))


def _is_run(folder: Path) -> bool:
    """Also one that has lost its checkpoints, which must not go unmentioned."""
    has_logs = all(os.path.exists(folder / name) for name in (CONFIG, METRICS))
    return has_logs or (os.access(folder / CHECKPOINTS, os.R_OK) and bool(catalog.entries(folder)))


def _is_skipped(folder: Path) -> bool:
    """Hidden folders, what --fresh moved aside, and a sweep's copy of the code."""
    is_code = os.path.exists(folder / "runner" / "__main__.py")
    return folder.name.startswith(".") or bool(_MOVED_ASIDE.fullmatch(folder.name)) or is_code
