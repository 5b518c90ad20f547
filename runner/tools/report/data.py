"""The report's numbers for other programs, unrounded: as CSV, and as the value of --json."""

import csv
import io
import math
from typing import Any

from runner.system.text import printable
from runner.tools.report.estimates import Estimate
from runner.tools.report.summary import Aggregate, Cell, Summary

_COLUMNS = ("group", "task", "statistic", "value", "low", "high", "runs", "step", "seed", "run", "note")
_ALL_GAMES = "Atari"


def as_json(summary: Summary) -> dict[str, Any]:
    return {
        "score": summary.source,
        "metric": summary.metric.key,
        "method": summary.method,
        "groups": [{"name": group.name, "settings": group.settings} for group in summary.groups],
        "games": summary.games,
        "aggregates": [
            {"group": each.group.name, **{name: _numbers(one) for name, one in each.statistics.items()}}
            for each in summary.aggregates
        ],
        "tasks": [
            {
                "group": cell.group.name,
                "task": cell.task,
                **{name: _numbers(one) for name, one in cell.statistics.items()},
            }
            for cell in summary.cells
        ],
        "improvements": [
            {"group": each.ours[0].group.name, "over": each.theirs[0].group.name, **_numbers(each.estimate)}
            | {"tasks": [cell.task for cell in each.ours]}
            for each in summary.comparisons
        ],
        "runs": _runs(summary),
        "flags": [caveat._asdict() for caveat in summary.caveats],
    }


def as_csv(summary: Summary) -> bytes:
    """The report as CSV, with one statistic in each row."""
    parts: list[tuple[Aggregate | Cell, str, str]] = [
        *((each, _ALL_GAMES, "human_normalized_") for each in summary.aggregates),
        *((cell, cell.task, "") for cell in summary.cells),
    ]
    rows: list[dict[str, Any]] = [
        {"group": part.group.name, "task": task, "statistic": prefix + name, **_numbers(estimate)}
        | {"runs": len(part.steps), "step": min(part.steps) if len(set(part.steps)) == 1 else None}
        for part, task, prefix in parts
        for name, estimate in part.statistics.items()
    ]
    rows += [
        {"group": each.ours[0].group.name, "statistic": "probability_of_improvement", **_numbers(each.estimate)}
        | {"note": f"over {each.theirs[0].group.name}"}
        for each in summary.comparisons
    ]
    rows += [{"statistic": "score", "value": run.pop("score"), **run} for run in _runs(summary)]
    rows += [{"statistic": "flag", "note": f"{kind}: {text}"} for kind, text in summary.caveats]
    rows.append({"statistic": "method", "note": summary.method})
    text = io.StringIO()
    writer = csv.DictWriter(text, _COLUMNS)
    writer.writeheader()
    writer.writerows({column: _escape_formula(value) for column, value in row.items()} for row in rows)
    return text.getvalue().encode()


def _runs(summary: Summary) -> list[dict[str, Any]]:
    return [
        {
            "run": str(run.path),
            "group": cell.group.name,
            "task": cell.task,
            "seed": run.seed,
            "step": step,
            "score": score,
        }
        for cell in summary.cells
        for run, step, score in zip(cell.runs, cell.steps, cell.scores.tolist(), strict=True)
    ]


def _numbers(estimate: Estimate) -> dict[str, float | None]:
    return {name: None if math.isnan(value) else float(value) for name, value in estimate._asdict().items()}


def _escape_formula(value: Any) -> Any:
    """Escapes text that a spreadsheet would run as a formula."""
    if not isinstance(value, str):
        return value
    is_formula = value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{printable(value)}" if is_formula else printable(value)
