"""The report's numbers for other programs, unrounded: as CSV, and as the value of --json."""

import csv
import io
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

from runner.commands.report.summary import Aggregate, Cell, Curve, Estimate, Summary, in_words
from runner.fingerprint.tasks import CUT, Task
from runner.system.text import printable

_COLUMNS = (
    *("group", "task", "statistic", "value", "low", "high", "runs", "step", "seed", "run", "note"),
    *("source", "kwargs", "wrappers", "trained_on", CUT),
)


def as_json(summary: Summary) -> dict[str, Any]:
    others = [cell for cell in summary.all_cells if cell.source != summary.source]
    return {
        "score": summary.source,
        "metric": summary.metric.key,
        "method": summary.method,
        "groups": [{"name": group.name, "settings": group.settings} for group in summary.groups],
        "games": summary.games,
        "aggregates": [
            {"group": each.group.name, "source": summary.source}
            | {name: _numbers(one) for name, one in each.statistics.items()}
            for each in summary.aggregates
        ],
        "tasks": [_about(cell) | _statistics(cell, summary) for cell in summary.cells],
        "other_tasks": [_about(cell) | _statistics(cell, summary) for cell in others],
        "improvements": [
            {"group": each.ours[0].group.name, "over": each.theirs[0].group.name, **_numbers(each.estimate)}
            | {"source": summary.source, "tasks": [cell.place.played for cell in each.ours]}
            for each in summary.comparisons
        ],
        "runs": [run for cell in summary.cells for run in _runs(cell)],
        "other_runs": [run for cell in others for run in _runs(cell)],
        "curves": [about | {"points": _points(curve)} for about, curve in _curves(summary)],
        "flags": [caveat._asdict() for caveat in summary.caveats],
    }


def as_csv(summary: Summary) -> bytes:
    """The report as CSV, with one number and its interval in each row."""
    rows: list[dict[str, Any]] = [
        _about_aggregate(each, summary)
        | _extent(each.steps)
        | {"statistic": _normalized(name, summary), **_numbers(one)}
        for each in summary.aggregates
        for name, one in each.statistics.items()
    ]
    for cell in summary.all_cells:
        # So a statistic's plain name always means the score by which the groups are compared.
        prefix = "" if cell.source == summary.source else f"{cell.source}_"
        rows += [
            _about(cell) | _extent(cell.steps) | {"statistic": prefix + name, **numbers}
            for name, numbers in _statistics(cell, summary).items()
        ]
        rows += [{"statistic": f"{prefix}score", "value": run.pop("score"), **run} for run in _runs(cell)]
    rows += [
        {"group": each.ours[0].group.name, "statistic": "probability_of_improvement", **_numbers(each.estimate)}
        | {"source": summary.source, "note": f"over {each.theirs[0].group.name}"}
        for each in summary.comparisons
    ]
    rows += [about | point for about, curve in _curves(summary) for point in _points(curve)]
    rows += [{"statistic": "flag", "note": f"{kind}: {text}"} for kind, text in summary.caveats]
    rows.append({"statistic": "method", "note": summary.method})
    text = io.StringIO()
    writer = csv.DictWriter(text, _COLUMNS)
    writer.writeheader()
    writer.writerows({column: _as_cell(value) for column, value in row.items()} for row in rows)
    return text.getvalue().encode()


def _about(cell: Cell) -> dict[str, Any]:
    named = {"group": cell.group.name, "source": cell.source, **_task(cell.tasks)}
    return named | {"trained_on": in_words(cell.trained_on), CUT: cell.cut}


def _about_aggregate(aggregate: Aggregate, summary: Summary) -> dict[str, Any]:
    tasks = ", ".join(summary.games) if summary.references else "Atari"
    return {"group": aggregate.group.name, "source": summary.source, "task": tasks}


def _task(tasks: Sequence[Task]) -> dict[str, Any]:
    """Where tasks were pooled, what they do not share is None."""
    first, *others = (task.as_json() for task in tasks)
    return {key: value if all(each[key] == value for each in others) else None for key, value in first.items()}


def _statistics(cell: Cell, summary: Summary) -> dict[str, Any]:
    normalized = {_normalized("mean", summary): cell.normalized_mean} if cell.baseline else {}
    return {name: _numbers(one) for name, one in ({"mean": cell.mean, "iqm": cell.iqm} | normalized).items()}


def _normalized(name: str, summary: Summary) -> str:
    return f"{summary.normalized.replace('-', '_')}_{name}"


def _extent(steps: Sequence[int]) -> dict[str, int | None]:
    return {"runs": len(steps), "step": steps[0] if len(set(steps)) == 1 else None}


def _runs(cell: Cell) -> list[dict[str, Any]]:
    return [
        {"run": str(run.saved), "group": cell.group.name, "seed": run.seed}
        | result.score.as_json()
        | {"trained_on": str(result.trained_on)}
        for run, result in zip(cell.runs, cell.results, strict=True)
    ]


def _curves(summary: Summary) -> Iterator[tuple[dict[str, Any], Curve]]:
    for each in summary.aggregates:
        statistic = _normalized("iqm_curve", summary)
        yield _about_aggregate(each, summary) | {"statistic": statistic, "runs": len(each.steps)}, each.curve
    for cell in summary.all_cells:
        about = {key: value for key, value in _about(cell).items() if key != CUT}  # That counts the last point's.
        yield about | {"statistic": "curve", "runs": len(cell.runs)}, cell.curve


def _points(curve: Curve) -> list[dict[str, float | None]]:
    return [
        {"step": int(step) if step.is_integer() else step, **_numbers(Estimate(*numbers))}
        for step, *numbers in zip(curve.x.tolist(), *curve.y, strict=True)
    ]


def _numbers(estimate: Estimate) -> dict[str, float | None]:
    return {name: None if math.isnan(value) else float(value) for name, value in estimate._asdict().items()}


def _as_cell(value: Any) -> Any:
    """Writes kwargs and wrappers as JSON, and escapes text that a spreadsheet would run as a formula."""
    if isinstance(value, dict | list):
        return json.dumps(value) if value else ""
    if not isinstance(value, str):
        return value
    is_formula = value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{printable(value)}" if is_formula else printable(value)
