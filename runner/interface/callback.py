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
    """A run, as it starts or resumes.

    Attributes:
        path: Its folder.
        log: Its metrics.jsonl.
        id: Stays the same through kills and moves. A fork has its own.
        name: `Run.name`, or that of its config files. Its other seeds share it.
        step: The step from which it trains now. The log holds all lines up to there.
        config: Every parameter in effect, as JSON values.
    """

    path: Path
    log: Path
    id: str
    name: str
    step: int
    config: dict[str, Any]


class Callback:
    """Watches a run, and may end it. A plain function serves as `on_line` alone."""

    def on_start(self, run: RunInfo) -> None:
        """Called each time the run starts or resumes."""

    def on_line(self, line: dict[str, Any]) -> bool | None:
        """Called with each new line of the log. Returning True finishes the run."""
        return None

    def on_end(self, outcome: Outcome) -> None:
        """Called after the last save, unless the process is killed."""


def logged_name(name: str, owner: str, ours: Container[str]) -> str:
    """A user's name as it is, but "OWNER.NAME" if it is one of `ours` or a label. No two names give the same."""
    bare = re.sub(rf"^({owner}\.)*", "", name)
    return f"{owner}.{name}" if bare in LABELS or bare in ours else name
