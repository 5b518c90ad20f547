"""Formats the status of runs as a table or as JSON."""

import collections
from collections.abc import Sequence
from typing import Any

from runner.system.text import aligned, counted
from runner.system.units import format_duration
from runner.tools.cluster.status import Status


def as_json(status: Status) -> dict[str, Any]:
    return vars(status) | {"path": str(status.path)}


def status_table(statuses: Sequence[Status]) -> str:
    header = ("run", "state", "step", "of", "score", "steps/s", "left", "restarts", "why")
    rows = [
        (
            str(each.path),
            each.state,
            f"{each.step:,}",
            _shown(each.steps, ","),
            _shown(each.score, ",.1f"),
            _shown(each.steps_per_second, ",.0f"),
            "-" if each.seconds_left is None else format_duration(each.seconds_left),
            str(each.restarts),
            _why(each),
        )
        for each in statuses
    ]
    return f"{aligned([header, *rows], numbers=range(2, 8))}\n{tally([each.state for each in statuses])}"


def _why(status: Status) -> str:
    inexact = "" if status.inexact_from is None else f"inexact from step {status.inexact_from:,}"
    resume = f"last resume {status.last_resume}" if status.last_resume in ("verified", "not compared") else ""
    return "; ".join(filter(None, (status.why, resume, inexact, _mirror(**status.mirror) if status.mirror else "")))


def _mirror(url: str, step: int | None, steps_behind: int, has_last_save: bool, problem: str) -> str:
    if has_last_save:
        return f"mirrored to step {step:,}"
    lag = "the mirror is empty" if step is None else f"the mirror is {steps_behind:,} steps behind"
    return f"{lag} ({problem})" if problem else lag


def tally(labels: Sequence[str]) -> str:
    counts = ", ".join(f"{count:,} {label}" for label, count in collections.Counter(labels).most_common())
    return f"{counted(len(labels), 'run')}: {counts}."


def _shown(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)
