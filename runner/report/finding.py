"""The run folders that a person means by some paths."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from runner.checkpoint import catalog, locate
from runner.errors import require

_MOVED_ASIDE = re.compile(r".*\.old(\.\d+)?")


def find_runs(roots: Sequence[Path]) -> list[Path]:
    """Each root is a folder above runs, a run, or anything inside one. No run is listed twice."""
    found: dict[Path, Path] = {}
    for root in roots:
        require(os.path.exists(root), f"There is no {root}.{locate.nearby(root)}")
        around = (Path(os.path.normpath(root / up)) for up in (".", "..", "../..", "../../.."))
        runs = [each for each in around if catalog.entries(each)][:1] or list(_runs_below(root))
        require(runs, f"There is no run at or below {root}. A run is a folder with {catalog.CHECKPOINTS}/ in it.")
        for run in runs:
            found.setdefault(run.resolve(), run)
    return list(found.values())


def _runs_below(root: Path) -> Iterator[Path]:
    seen = set()
    for name, subfolders, _ in os.walk(root, followlinks=True):
        folder = Path(name)
        is_new = folder.resolve() not in seen
        seen.add(folder.resolve())
        is_run = catalog.CHECKPOINTS in subfolders and bool(catalog.entries(folder))
        if is_run and is_new:
            yield folder
        subfolders[:] = sorted(each for each in subfolders if is_new and not is_run and not _is_skipped(folder / each))


def _is_skipped(folder: Path) -> bool:
    """Hidden folders, what --fresh moved aside, and a sweep's copy of the code."""
    is_code = os.path.exists(folder / "runner" / "__main__.py")
    return folder.name.startswith(".") or bool(_MOVED_ASIDE.fullmatch(folder.name)) or is_code
