"""The whole report as one HTML file, which loads nothing and runs no script."""

import html
from collections.abc import Iterable

from runner.commands.report import figures, tables
from runner.commands.report.figures import Painter
from runner.commands.report.selection import split
from runner.commands.report.summary import Summary
from runner.commands.report.tables import Score, Table
from runner.system.text import counted, printable

_STYLE = """
body { margin: 0 auto; padding: 1.5rem 1.25rem 4rem; max-width: 80rem; color: #1f2430; background: #fff;
  font: 15px/1.5 system-ui, sans-serif; }
h1 { margin: 0; font-size: 1.6rem; }
h2 { margin: 2.2rem 0 .5rem; font-size: 1.15rem; scroll-margin-top: 4rem; }
p { margin: .3rem 0 .8rem; color: #555e6d; }
p, li, label { overflow-wrap: anywhere; }
nav { position: sticky; top: 0; z-index: 1; display: flex; flex-wrap: wrap; gap: .2rem 1.4rem; max-height: 25vh;
  overflow-y: auto; padding: .6rem 0; background: #fff; border-bottom: 1px solid #dfe3e8; }
nav label { cursor: pointer; }
nav input { margin: 0 .4rem 0 0; vertical-align: -1px; }
nav i { display: inline-block; width: 1.5rem; margin-right: .4rem; vertical-align: 4px; }
.warnings { margin: 1rem 0; padding: .6rem 1rem; list-style: none; background: #fff8e6;
  border-left: 4px solid #e69f00; }
.warnings li + li { margin-top: .3rem; }
figure { margin: 0 0 .8rem; break-inside: avoid; }
svg { display: block; width: 100%; height: auto; }
.wide { overflow-x: auto; }
.wide > svg { min-width: 44rem; }
table { width: 100%; border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums; }
th, td { padding: .3rem .6rem; text-align: left; vertical-align: baseline; }
thead { border-bottom: 1px solid #1f2430; }
tbody { border-bottom: 1px solid #dfe3e8; }
tr + tr > td:first-child { opacity: 0; }
tbody tr:hover { background: #f5f7fa; }
.number { text-align: right; white-space: nowrap; }
.score { text-align: center; }
.interval { padding-left: 0; color: #6b7280; font-size: .78rem; white-space: nowrap; }
summary { margin-top: 2.2rem; cursor: pointer; }
summary h2 { display: inline; }
"""
_OPEN_ROWS = 30


def as_html(summary: Summary) -> bytes:
    painter = Painter(summary)
    runs, tasks = sum(len(group.runs) for group in summary.groups), {cell.place.trained_on for cell in summary.cells}
    scope = f"{counted(runs, 'run')} in {counted(len(summary.groups), 'group')}"
    scope += f", trained on {min(tasks) if len(tasks) == 1 else counted(len(tasks), 'task')}"
    hiding = (
        f'body:has(#show{index}:not(:checked)) [id^="group{index}-"] {{ display: none; }}'
        for index in range(len(summary.groups))
    )
    parts = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
        _element("title", [_text(f"Report: {scope}")]),
        _element("style", [_STYLE, *hiding]),
        _element("h1", [_text(scope)]),
    ]
    if kinds := summary.caveat_kinds:
        parts.append(f'<p>Before you quote it, read <a href="#warnings">the warnings</a>: {kinds}.</p>')
    parts += [
        _legend(summary, painter),
        "<h2>Learning curves</h2>",
        _curves(painter),
        "<p>Thin lines are seeds. The thick line is their mean with its interval, up to the shortest run's end.</p>",
    ]
    if summary.aggregates:
        table = tables.aggregate_table(summary)
        drawn = (_element("figure", [figures.as_svg(panel)], "wide") for panel in painter.aggregate_panels())
        parts += [_element("h2", [_text(table.title)]), *drawn, _table(table)]
    parts += map(
        _section, (tables.task_table(summary), tables.side_by_side_table(summary), tables.comparison_table(summary))
    )
    if summary.caveats:
        items = (f"<li><b>{kind.capitalize()}.</b> {_text(text)}</li>" for kind, text in summary.caveats)
        parts += ['<h2 id="warnings">Warnings</h2>', _element("ul", items, "warnings")]
    parts += [
        *map(_section, (tables.settings_table(summary), tables.run_table(summary))),
        "<h2>Method</h2>",
        _element("p", [_text(summary.method)]),
    ]
    return "\n".join([*parts, "</html>\n"]).encode()


def _legend(summary: Summary, painter: Painter) -> str:
    labels = []
    for index, group in enumerate(summary.groups):
        colour, dashes = painter.look(group).values()
        box = f'<input type="checkbox" id="show{index}" style="accent-color: {colour}" checked>'
        line = f'<i style="border-top: 3px {dashes.replace("dashdot", "double")} {colour}"></i>'
        labels.append(f'<label title="Show or hide">{box}{line}{_text(group.name)}</label>')
    return _element("nav", labels)


def _curves(painter: Painter) -> str:
    rows = (figures.as_svg(painter.task_panel([row]), width=max(10, 3.4 * painter.columns)) for row in painter.rows)
    return "\n".join(_element("figure", [each], "wide") for each in rows)


def _section(table: Table) -> str:
    if not table.rows:
        return ""
    opened = " open" if len(table.rows) <= _OPEN_ROWS else ""
    return f"<details{opened}><summary><h2>{_text(table.title)}</h2></summary>{_table(table)}</details>"


def _table(table: Table) -> str:
    """The table as HTML. A score takes two columns, value and interval, so that the values line up."""
    classes = ["number" if index in table.numbers else "" for index in range(len(table.header))]
    header = (
        f'<th colspan="2" class="score">{_text(name)}</th>'
        if isinstance(cell, Score)
        else _element("th", [_text(name)], css)
        for name, cell, css in zip(table.header, table.rows[0], classes, strict=True)
    )
    blocks = split(table.rows, lambda row: row[0]).values()
    bodies = (_element("tbody", (_element("tr", map(_cell, row, classes)) for row in rows)) for rows in blocks)
    return _element("div", [_element("table", [_element("thead", [_element("tr", header)]), *bodies])], "wide")


def _cell(cell: str | Score, css_class: str) -> str:
    if isinstance(cell, Score):
        return _element("td", [cell.value], css_class) + _element("td", [cell.interval], "interval")
    return _element("td", [_text(cell)], css_class)


def _element(tag: str, children: Iterable[str], css_class: str = "") -> str:
    """An HTML element. `children` are HTML already, and are not escaped."""
    opening = f'{tag} class="{css_class}"' if css_class else tag
    return f"<{opening}>" + "\n".join(children) + f"</{tag}>"


def _text(text: str) -> str:
    return html.escape(printable(text))
