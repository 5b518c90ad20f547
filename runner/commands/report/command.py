"""`report`: curves and aggregate scores, from the logs alone.

`logs` reads each run, `selection` groups them, and `summary` computes the numbers and collects the `caveats`.
`tables`, `data`, `figures` and `page` then show that summary.
"""

import argparse
import os
import re
from pathlib import Path

from runner.commands.flags import REPEATED, Parser, path, path_or_url, whole_number
from runner.commands.output import Output
from runner.commands.report import data, tables
from runner.commands.report.logs import Metric
from runner.commands.report.references import References
from runner.commands.report.selection import relabel, select
from runner.commands.report.summary import Summary
from runner.mirror import view
from runner.storage.finding import find_runs
from runner.storage.layout import METRICS
from runner.system import disk
from runner.system.console import say
from runner.system.errors import DiskError, require

_SUFFIXES = (".html", ".png", ".pdf", ".csv", ".tex")
_SIZED = (".png", ".pdf")

READS = (METRICS,)


def add_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("folders", metavar="DIR", nargs="+", type=path_or_url, help="a run, or a folder with runs below it")
    formats = f"a file to write, ending in {', '.join(_SUFFIXES)}; may be repeated"
    add("--out", metavar="FILE", type=path, help=formats, **REPEATED)
    add("--metric", metavar="KEY", default="return", help="any logged value, such as is_success or train/loss")
    which = "show only these scores (default: all, compared by eval if every group has it)"
    add("--score", metavar="eval|train|NAME", help=which)
    add("--reference", metavar="FILE", type=path, help="a CSV with the columns task, random and reference")
    add("--size", metavar="WxH", type=_size, default=(), help="of a PNG or a PDF's page in inches, or only its width")
    add("--smooth", metavar="N", type=whole_number, default=1, help="average each curve over this many points")
    add("--step", metavar="N", type=whole_number, help="compare the runs at this step, and not at their ends")
    merging = "group runs together although they differ in this key; may be repeated or hold *"
    add("--ignore", metavar="KEY", help=merging, **REPEATED)
    naming = "a name for the group of the runs at DIR; may be repeated"
    add("--label", nargs=2, metavar=("DIR", "NAME"), help=naming, **REPEATED)


def run(flags: argparse.Namespace) -> Output:
    _require_sensible(flags)
    references = flags.reference and References(flags.reference)
    selection = select(find_runs(flags.folders), flags.score, flags.step, flags.ignore, Metric.parse(flags.metric))
    relabel(
        selection.groups,
        [(find_runs([view.as_opened(folder, flags.folders)]), name) for folder, name in flags.label],
    )
    summary = Summary(selection, references, flags.smooth)
    # All are made first, so that a refusal leaves no file behind.
    contents = {file: _rendered(summary, file.suffix.lower(), flags.size) for file in flags.out}
    for file, content in contents.items():
        _write(file, content)
    return Output(data.as_json(summary), tables.as_text(summary))


def _require_sensible(flags: argparse.Namespace) -> None:
    require(flags.step != 0, "--step must be above 0.")
    for file in flags.out:
        require(not os.path.isdir(file), f"--out {file} is a folder. Name a file, such as {file / 'report.html'}.")
        require(file.suffix.lower() in _SUFFIXES, f"--out {file}: the name must end in one of {', '.join(_SUFFIXES)}.")
    is_drawn = any(file.suffix.lower() in _SIZED for file in flags.out)
    require(is_drawn or not flags.size, "--size is that of a figure. Add --out with a .png or .pdf file.")


def _rendered(summary: Summary, suffix: str, size: tuple[float, ...]) -> bytes:
    if suffix == ".csv":
        return data.as_csv(summary)
    if suffix == ".tex":
        return tables.as_latex(summary)

    from runner.commands.report import figures, page  # They load Matplotlib.

    if suffix == ".html":
        return page.as_html(summary)
    return figures.as_png(summary, *size) if suffix == ".png" else figures.as_pdf(summary, *size)


def _write(file: Path, content: bytes) -> None:
    verb = "Replaced" if os.path.lexists(file) else "Wrote"
    try:
        disk.make_folder(file.parent)
        disk.replace_file(file, content)
    except OSError as error:
        raise DiskError(f"Cannot write {file}: {error.strerror}. Choose another --out.") from None
    say(f"{verb} {file}.")


def _size(text: str) -> tuple[float, ...]:
    sides = re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:[x\N{MULTIPLICATION SIGN}]\s*(\d+\.?\d*)\s*)?(?:in)?", text.lower())
    inches = tuple(map(float, filter(None, sides.groups()))) if sides else ()
    if not inches or not all(1 <= each <= 100 for each in inches):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size like 6.75x3, with sides of 1 to 100 inches.")
    return inches
