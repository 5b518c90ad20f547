"""The score tables for a paper. They need the packages booktabs and graphicx."""

from runner.commands.report import tables
from runner.commands.report.summary import Summary
from runner.commands.report.tables import Score, Table
from runner.system.text import printable

# A longer table would run off the page.
_MAX_ROWS = 32
_ESCAPES = str.maketrans(
    {each: f"\\{each}" for each in "#$%&_{}"}
    # After a LaTeX line break, a bracket or a star would be read as the line break's argument.
    | {each: f"{{{each}}}" for each in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}"}
)


def as_latex(summary: Summary) -> bytes:
    notes = f"{summary.method} Warnings: {summary.caveat_kinds}." if summary.caveats else summary.method
    lines = [r"% Needs \usepackage{booktabs,graphicx}."]
    lines += [f"% {kind}: {_text(text)}" for kind, text in summary.caveats]
    for table in tables.score_tables(summary):
        for start in range(0, len(table.rows), _MAX_ROWS):
            caption = f"{table.title}, continued." if start else f"{table.title}. {notes}"
            lines += ["", *_float(table._replace(rows=table.rows[start : start + _MAX_ROWS]), caption)]
    return "\n".join([*lines, ""]).encode()


def _float(table: Table, caption: str) -> list[str]:
    columns = "".join("r" if index in table.numbers else "l" for index in range(len(table.header)))
    return [
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{_text(caption)}}}",
        # Shrinks a table that is too wide, and leaves any other alone.
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{columns}}}",
        r"\toprule",
        " & ".join(map(_text, table.header)) + r" \\",
        r"\midrule",
        *(" & ".join(map(_cell, row)) + r" \\" for row in table.rows),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
    ]


def _cell(cell: str | Score) -> str:
    if not isinstance(cell, Score):
        return _text(cell)
    value, interval = (part.replace("-", "$-$") for part in cell)
    return rf"{value} {{\scriptsize {interval}}}" if interval else value


def _text(text: str) -> str:
    return printable(text).translate(_ESCAPES)
