"""Remembers the runs that a grid spans, so that a repeated command need not import its frameworks to find them."""

import contextlib
import dataclasses
import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path

from runner.commands.cluster.grid import Grid, Point
from runner.config.values import Config
from runner.storage.checkpoint.bookkeeping import Goal
from runner.storage.run_folder import SWEEP
from runner.system import disk

# What an included file or a constant stands for is not frozen, and may have changed.
_REFERS_OUTSIDE = re.compile(r"^\s*include\b|%\w", re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class _KnownPoint(Point):
    """It has no config, so it can tell that its run needs nothing, but cannot start it."""

    digest: str = ""

    def is_saved_as(self, saved_config: str) -> bool:
        return _digest(saved_config) == self.digest


class KnownGrid:
    """Of one grid under one `generation` of frozen code. It only saves time, so a failure to use it is ignored."""

    def __init__(self, root: Path, generation: int, grid: Grid) -> None:
        self._file = root / SWEEP / "grids" / f"{generation}-{_digest(repr(grid))}.json"
        texts = [*grid.common, *grid.variants.values(), *(text for axis in grid.bindings.values() for text in axis)]
        self._is_fixed = not any(_REFERS_OUTSIDE.search(text.gin) for text in texts)

    def points(self) -> list[Point]:
        with contextlib.suppress(OSError, ValueError, TypeError):
            rows = json.loads(self._file.read_bytes())
            return [_KnownPoint(name, Config({}, {}), {}, Goal(*goal), digest=digest) for name, goal, digest in rows]
        return []

    def remember(self, runs: Iterable[tuple[Point, str]]) -> None:
        """Each point comes with the config that its run has saved, or will save."""
        if self._is_fixed:
            rows = [(point.name, point.goal, "" if point.problem else _digest(config)) for point, config in runs]
            with contextlib.suppress(OSError):
                self._file.parent.mkdir(exist_ok=True)
                disk.replace_file(self._file, json.dumps(rows).encode())


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]
