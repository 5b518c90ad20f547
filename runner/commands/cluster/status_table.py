"""Formats the status of runs as a table or as JSON."""

import collections
from collections.abc import Sequence
from typing import Any

from runner.commands.cluster.status import Status
from runner.fingerprint.tasks import CUT, played_in, title_of
from runner.system.text import aligned, counted, format_duration
from runner.training.logged_scores import Score, cut_in_words


def as_json(status: Status) -> dict[str, Any]:
    scores = [each.as_json() for each in status.scores]
    first = {key: scores[0][key] if scores else None for key in ("score", "source", "task", "kwargs", "wrappers", CUT)}
    return vars(status) | {"path": str(status.path), "scores": scores} | first


def status_table(statuses: Sequence[Status]) -> str:
    header = ("run", "state", "step", "of", "score", "played in", "steps/s", "left", "restarts", "why")
    rows = [
        (
            str(each.path),
            each.state,
            f"{each.step:,}",
            _shown(each.steps, ","),
            *(_score(each.scores[0]) if each.scores else ("-", "-")),
            _shown(each.steps_per_second, ",.0f"),
            "-" if each.seconds_left is None else format_duration(each.seconds_left),
            str(each.restarts),
            _why(each),
        )
        for each in statuses
    ]
    return f"{aligned([header, *rows], numbers=(2, 3, 4, 6, 7, 8))}\n{tally([each.state for each in statuses])}"


def _score(score: Score) -> tuple[str, str]:
    return f"{score.value:,.1f}", played_in(score.source, score.task)


def _why(status: Status) -> str:
    inexact = "" if status.inexact_from is None else f"inexact from step {status.inexact_from:,}"
    resume = f"last resume {status.last_resume}" if status.last_resume in ("verified", "not compared") else ""
    cuts = [f"{title_of(each.source)}: {cut_in_words(each.cut)}" for each in status.scores if each.cut != 0]
    mirror = _mirror(**status.mirror) if status.mirror else ""
    return "; ".join(filter(None, (status.why, *cuts, resume, inexact, mirror)))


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
