"""The report's tables as text in cells, and their layout for the terminal and for LaTeX."""

import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from runner.commands.report.summary import TITLES, Cell, Estimate, Summary, in_words
from runner.fingerprint.tasks import Task, title_of
from runner.system.text import aligned, printable

# A longer table would run off the page.
_MAX_LATEX_ROWS = 32
_LATEX_ESCAPES = str.maketrans(
    {each: f"\\{each}" for each in "#$%&_{}"}
    # After a LaTeX line break, a bracket or a star would be read as the line break's argument.
    | {each: f"{{{each}}}" for each in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}"}
)


class Score(NamedTuple):
    """A formatted value and its confidence interval, which is empty for a single seed."""

    value: str
    interval: str

    def __str__(self) -> str:
        return f"{self.value} {self.interval}".strip()


_NO_SCORE = Score("", "")


class Table(NamedTuple):
    """The first `labels` columns hold names, and the others numbers, or the task "on" which one was scored."""

    title: str
    labels: int
    header: list[str]
    rows: list[list[str | Score]]

    @property
    def numbers(self) -> list[int]:
        """The columns that are aligned to the right."""
        return [index for index, name in enumerate(self.header) if index >= self.labels and name != "on"]


def _score_tables(summary: Summary) -> list[Table]:
    makers = (aggregate_table, task_table, side_by_side_table, comparison_table)
    return [table for make in makers if (table := make(summary)).rows]


def aggregate_title(summary: Summary) -> str:
    games = f"{len(summary.games)} {'tasks' if summary.references else 'Atari games'}"
    tasks = [task for each in summary.aggregates for cell in each.cells for task in cell.tasks]
    where = in_words(tasks) if len(summary.games) == 1 else games
    return f"{title_of(summary.source)}: {summary.normalized} scores on {where}"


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
    rows: list[dict[str, str | Score]] = [
        {
            "Task": in_words(cell.tasks),
            "Trained on": _if_other(cell.trained_on, cell.tasks),
            "Group": cell.group.name,
            "Seeds": str(len(cell.runs)),
            "Steps": _span(cell.steps),
            "Mean": _score(cell.mean, decimals := _decimals_in(cell, summary.cells)),
            "IQM": _score(cell.iqm, decimals),
            summary.normalized.capitalize(): _score(cell.normalized_mean, 3) if cell.baseline else _NO_SCORE,
            "Cut episodes": _cut(cell.cut),
        }
        for cell in summary.cells
    ]
    return _table(f"{summary.label(summary.source)} by task", "Seeds", rows)


def side_by_side_table(summary: Summary) -> Table:
    rows = []
    for cells in summary.side_by_side if len(summary.sources) > 1 else ():
        first = cells[summary.source]
        row: dict[str, str | Score] = {"Trained on": in_words(first.trained_on), "Group": first.group.name}
        row["Seeds"] = str(len(first.runs))
        for source in summary.sources:
            cell = cells.get(source)
            title = title_of(source)
            row[title] = _score(cell.mean, _decimals_in(cell, summary.all_cells)) if cell else _NO_SCORE
            row[f"{title} on"] = _if_other(cell.tasks, first.trained_on) if cell else ""
            row[f"{title} cut"] = _cut(cell.cut) if cell else ""
        rows.append(row)
    table = _table(f"Mean {summary.metric.key} in training and evaluation", "Seeds", rows)
    # Each of these columns follows the score that it is about.
    header = [re.sub(r"^(Training|Evaluation( '.*')?) (on|cut)$", r"\3", name) for name in table.header]
    return table._replace(header=header)


def comparison_table(summary: Summary) -> Table:
    rows: list[list[str | Score]] = [
        [each.ours[0].group.name, each.theirs[0].group.name, str(len(each.ours)), _score(each.estimate, 2)]
        for each in summary.comparisons
    ]
    title = f"{summary.label(summary.source)}: probability of improvement"
    return Table(title, 2, ["Group", "Scores higher than", "Tasks", "Probability"], rows)


def settings_table(summary: Summary) -> Table:
    keys = sorted({key for group in summary.groups for key in group.settings}, key=lambda key: (key != "agent", key))
    rows: list[list[str | Score]] = [[key, *(group.settings.get(key, "") for group in summary.groups)] for key in keys]
    header = ["Key", *(group.name for group in summary.groups)]
    return Table("How the groups differ", len(header), header, rows)


def run_table(summary: Summary) -> Table:
    rows = [
        {
            "Run": str(run.saved),
            "Group": cell.group.name,
            "Score of": title_of(cell.source),
            "Task": str(score.task),
            "Seed": "none" if run.seed is None else str(run.seed),
            "Step": f"{score.step:,}",
            "Score": f"{score.value:,.{max(2, _decimals(abs(score.value)))}f}",
            "Cut episodes": _cut(score.cut),
        }
        for cell in summary.all_cells
        for run, (score, *_) in zip(cell.runs, cell.results, strict=True)
    ]
    return _table("Runs", "Seed", rows)


def _table(title: str, first_number: str, rows: Sequence[Mapping[str, str | Score]]) -> Table:
    """Leaves out the columns that are empty."""
    header = [name for name in (rows[0] if rows else ()) if any(str(row[name]) for row in rows)]
    labels = header.index(first_number) if rows else 0
    return Table(title, labels, header, [[row[name] for name in header] for row in rows])


def _if_other(tasks: Sequence[Task], others: Sequence[Task]) -> str:
    return "" if tasks == others else in_words(tasks)


def _cut(count: int | None) -> str:
    return "maybe" if count is None else f"{count:,}" if count else ""


def _decimals_in(cell: Cell, among: Sequence[Cell]) -> int:
    return _decimals(max(abs(each.scores).max() for each in among if each.place.played == cell.place.played))


def _decimals(largest: float) -> int:
    if 0 < largest < 0.1:  # As for a loss.
        return min(12, 2 - math.floor(math.log10(largest)))
    return 0 if largest >= 1000 else 1 if largest >= 10 else 2


def _score(estimate: Estimate, decimals: int) -> Score:
    value, low, high = (f"{float(each):z,.{decimals}f}" for each in estimate)
    return Score(value, "" if math.isnan(estimate.low) else f"[{low}, {high}]")


def _span(steps: Sequence[int]) -> str:
    return f"{min(steps):,} to {max(steps):,}" if max(steps) > min(steps) else f"{min(steps):,}"


def as_text(summary: Summary) -> str:
    lines = []
    for table in _score_tables(summary):
        columns = aligned([table.header, *table.rows], numbers=table.numbers)
        lines += [table.title, textwrap.indent(columns, "  "), ""]
    lines.append(summary.method)
    if summary.caveats:
        lines += ["", "Warnings", *(f"  {kind}: {printable(text)}" for kind, text in summary.caveats)]
    return "\n".join(lines)


def as_latex(summary: Summary) -> bytes:
    """The score tables for a paper. They need the packages booktabs and graphicx."""
    notes = f"{summary.method} Warnings: {summary.caveat_kinds}." if summary.caveats else summary.method
    lines = [r"% Needs \usepackage{booktabs,graphicx}."]
    lines += [f"% {kind}: {_latex_text(text)}" for kind, text in summary.caveats]
    for table in _score_tables(summary):
        for start in range(0, len(table.rows), _MAX_LATEX_ROWS):
            caption = f"{table.title}, continued." if start else f"{table.title}. {notes}"
            lines += ["", *_latex_float(table._replace(rows=table.rows[start : start + _MAX_LATEX_ROWS]), caption)]
    return "\n".join([*lines, ""]).encode()


def _latex_float(table: Table, caption: str) -> list[str]:
    columns = "".join("r" if index in table.numbers else "l" for index in range(len(table.header)))
    return [
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{_latex_text(caption)}}}",
        # Shrinks a table that is too wide, and leaves any other alone.
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{columns}}}",
        r"\toprule",
        " & ".join(map(_latex_text, table.header)) + r" \\",
        r"\midrule",
        *(" & ".join(map(_latex_cell, row)) + r" \\" for row in table.rows),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
    ]


def _latex_cell(cell: str | Score) -> str:
    if not isinstance(cell, Score):
        return _latex_text(cell)
    value, interval = (part.replace("-", "$-$") for part in cell)
    return rf"{value} {{\scriptsize {interval}}}" if interval else value


def _latex_text(text: str) -> str:
    return printable(text).translate(_LATEX_ESCAPES)
