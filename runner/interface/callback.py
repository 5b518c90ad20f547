"""What those who watch a run see: the interface of a callback, and the names in the log's lines."""

import dataclasses
import re
from collections.abc import Container
from pathlib import Path
from typing import Any, Literal, TypeAlias

Outcome: TypeAlias = Literal["finished", "stopped", "crashed"]

# They say what a line is, and are no measurements.
LABELS = ("step", "kind", "time", "final")
SPEED = "time_steps_per_second"


@dataclasses.dataclass(frozen=True)
class RunInfo:
    """A run's folder, log file, name and parameters, as it starts from `step`.

    `id` stays the same through resumes and moves. Runs that differ only in their seed share a `name`.
    """

    path: Path
    log: Path
    id: str
    name: str
    step: int
    config: dict[str, Any]


class Callback:
    """Watches a run. A plain function serves as `on_line`."""

    def on_start(self, run: RunInfo) -> None:
        """Gets a `RunInfo` at each start or resume."""

    def on_line(self, line: dict[str, Any]) -> bool | None:
        """Gets each new line of the log. Return True to finish the run."""
        return None

    def on_end(self, outcome: Outcome) -> None:
        """Gets "finished", "stopped" or "crashed", after the last save."""


def logged_name(name: str, owner: str, ours: Container[str]) -> str:
    """A user's name as it is, but "OWNER.NAME" if it is one of `ours` or a label. No two names give the same."""
    bare = re.sub(rf"^({owner}\.)*", "", name)
    return f"{owner}.{name}" if bare in LABELS or bare in ours else name
