"""The report's tables as text in cells, which the terminal, the page and LaTeX each lay out."""

import math
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from runner.system.text import aligned, printable
from runner.tools.report.estimates import Estimate
from runner.tools.report.summary import TITLES, Summary


class Score(NamedTuple):
    """A formatted value and its confidence interval, which is empty for a single seed."""

    value: str
    interval: str

    def __str__(self) -> str:
        return f"{self.value} {self.interval}".strip()


class Table(NamedTuple):
    """The first `labels` columns hold names, and the others numbers."""

    title: str
    labels: int
    header: list[str]
    rows: list[list[str | Score]]


def aggregate_title(summary: Summary) -> str:
    games = summary.games[0] if len(summary.games) == 1 else f"{len(summary.games)} Atari games"
    return f"Human-normalized scores on {games}"


def aggregate_table(summary: Summary) -> Table:
    rows: list[list[str | Score]] = [
        [
            each.group.name,
            str(len(each.steps)),
            _span(each.steps),
            *(_score(one, 3) for one in each.statistics.values()),
        ]
        for each in summary.aggregates
    ]
    return Table(aggregate_title(summary), 1, ["Group", "Runs", "Steps", *TITLES.values()], rows)


def task_table(summary: Summary) -> Table:
    rows: list[list[str | Score]] = []
    for cell in summary.cells:
        decimals = _decimals(max(abs(each.scores).max() for each in summary.cells if each.task == cell.task))
        row: list[str | Score] = [cell.task, cell.group.name, str(len(cell.runs)), _span(cell.steps)]
        row += [_score(cell.statistics[name], decimals) for name in ("mean", "iqm")]
        if summary.has_baselines:
            row.append(_score(cell.statistics["human_normalized_mean"], 3) if cell.baseline else Score("", ""))
        rows.append(row)
    header = ["Task", "Group", "Seeds", "Steps", "Mean", "IQM"]
    if summary.has_baselines:
        header.append("Human-normalized")
    return Table(f"{'Returns' if summary.metric.key == 'return' else summary.metric.key} by task", 2, header, rows)


def comparison_table(summary: Summary) -> Table:
    rows: list[list[str | Score]] = [
        [each.ours[0].group.name, each.theirs[0].group.name, str(len(each.ours)), _score(each.estimate, 2)]
        for each in summary.comparisons
    ]
    return Table("Probability of improvement", 2, ["Group", "Scores higher than", "Tasks", "Probability"], rows)


def score_tables(summary: Summary) -> list[Table]:
    return [table for table in (aggregate_table(summary), task_table(summary), comparison_table(summary)) if table.rows]


def settings_table(summary: Summary) -> Table:
    keys = sorted({key for group in summary.groups for key in group.settings}, key=lambda key: (key != "agent", key))
    rows: list[list[str | Score]] = [[key, *(group.settings.get(key, "") for group in summary.groups)] for key in keys]
    header = ["Key", *(group.name for group in summary.groups)]
    return Table("How the groups differ", len(header), header, rows)


def run_table(summary: Summary) -> Table:
    rows: list[list[str | Score]] = [
        [
            str(run.path),
            cell.group.name,
            cell.task,
            str(run.seed),
            f"{step:,}",
            f"{score:,.{max(2, _decimals(abs(score)))}f}",
        ]
        for cell in summary.cells
        for run, step, score in zip(cell.runs, cell.steps, cell.scores, strict=True)
    ]
    return Table("Runs", 3, ["Run", "Group", "Task", "Seed", "Step", "Score"], rows)


def as_text(summary: Summary) -> str:
    lines = []
    for table in score_tables(summary):
        columns = aligned([table.header, *table.rows], numbers=range(table.labels, len(table.header)))
        lines += [table.title, textwrap.indent(columns, "  "), ""]
    lines.append(summary.method)
    if summary.caveats:
        lines += ["", "Warnings", *(f"  {kind}: {printable(text)}" for kind, text in summary.caveats)]
    return "\n".join(lines)


def _decimals(largest: float) -> int:
    if 0 < largest < 0.1:  # As for a loss.
        return min(12, 2 - math.floor(math.log10(largest)))
    return 0 if largest >= 1000 else 1 if largest >= 10 else 2


def _score(estimate: Estimate, decimals: int) -> Score:
    value, low, high = (f"{float(each):z,.{decimals}f}" for each in estimate)
    return Score(value, "" if math.isnan(estimate.low) else f"[{low}, {high}]")


def _span(steps: Sequence[int]) -> str:
    return f"{min(steps):,} to {max(steps):,}" if max(steps) > min(steps) else f"{min(steps):,}"
