"""Draws a report. Only this module loads Matplotlib, and it needs no display."""

import contextlib
import io
import math
import textwrap
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure, FigureBase
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from runner.commands.report.selection import Group, split
from runner.commands.report.summary import TITLES, Cell, Curve, Summary, in_words
from runner.commands.report.tables import aggregate_title
from runner.system.errors import UsageError, require
from runner.system.text import printable

# Okabe and Ito's palette, which people with colour blindness can tell apart, without its yellow.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333")
_DASHES = ("solid", "dashed", "dotted", "dashdot")
_GREY = "#6b7280"
_WIDTH = 10.0
_LETTERS_PER_INCH = 12.5
_MAX_PIXELS = 16_000
_LEAST_PLOT_HEIGHT = 1.3  # In inches, with its title and labels.
_MAX_SHRINKING = 2.5
_NO_FIT = "The plots do not fit the figure. Raise --size, or give only a width such as 10, and the height will follow."
_STYLE = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceef1",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "text.parse_math": False,  # A dollar sign in a name must not start math mode.
    "svg.fonttype": "none",
    "svg.hashsalt": "report",
    "pdf.fonttype": 42,  # Conferences refuse the default, Type 3.
}


class Panel(NamedTuple):
    """A horizontal strip of a figure. `height` is in inches, and it can be squeezed down to `least`."""

    height: float
    draw: Callable[[FigureBase], object]
    least: float = _LEAST_PLOT_HEIGHT


class Painter:
    """`rows` has the plots of the learning curves, and a plot is a list of cells."""

    def __init__(self, summary: Summary, width: float = _WIDTH) -> None:
        self._summary, self._width = summary, width
        self._marks = 0
        plots = list(split(summary.all_cells, lambda cell: (cell.place, cell.source)).values())
        by_task = list(split(plots, lambda cells: cells[0].place.trained_on).values())
        most = min(4, max(map(len, by_task)))
        if most == 1:
            self.columns = len(plots) if len(plots) <= 3 else 2 if len(plots) == 4 else 3 + (len(plots) > 9)
        else:
            self.columns = 4 if most == 2 and len(by_task) > 3 else most
        # A task's training and evaluations are side by side, so they begin a new row unless they fit into the last.
        self.rows: list[list[list[Cell]]] = [[]]
        for alike in by_task:
            for index, plot in enumerate(alike):
                if self.rows[-1] and len(self.rows[-1]) + (1 if index else len(alike)) > self.columns:
                    self.rows.append([])
                self.rows[-1].append(plot)

    def look(self, group: Group) -> dict[str, Any]:
        dashes, colour = divmod(self._summary.groups.index(group), len(_COLOURS))
        return {"color": _COLOURS[colour], "linestyle": _DASHES[dashes % len(_DASHES)]}

    def aggregate_panels(self) -> list[Panel]:
        if not self._summary.aggregates:
            return []
        bars = len(self._summary.aggregates)
        return [Panel(0.8 + 0.32 * bars, self._intervals, 0.8 + 0.16 * bars), Panel(3.1, self._aggregate_curves)]

    def task_panel(self, rows: list[list[list[Cell]]]) -> Panel:
        def draw(figure: FigureBase) -> None:
            grid = figure.add_gridspec(len(rows), self.columns)
            for row, plots in enumerate(rows):
                for column, cells in enumerate(plots):
                    self._task(figure.add_subplot(grid[row, column]), cells)

        height = min(0.45 * self._width, max(2.2, 0.75 * self._width / self.columns + 0.3))
        return Panel(len(rows) * height, draw, len(rows) * min(height, _LEAST_PLOT_HEIGHT))

    def panels(self) -> list[Panel]:
        return [*self.aggregate_panels(), self.task_panel(self.rows)]

    def pages(self, height: float | None) -> Iterator[list[Panel]]:
        """The aggregates, if there are any, and then the tasks. What is too high for one page gets one for each row."""
        aggregates, rows = self.aggregate_panels(), [self.task_panel([row]) for row in self.rows]
        for whole, parts in ((aggregates, aggregates), ([self.task_panel(self.rows)], rows)):
            if height and self.least_height(whole) > height:
                yield from ([each] for each in parts)
            elif whole:
                yield whole

    def least_height(self, panels: list[Panel]) -> float:
        return sum(each.least for each in panels) + sum(each.height for each in self._frame())

    def framed(self, panels: list[Panel], height: float | None) -> Figure:
        """Adds the frame. The panels share what it leaves of `height`."""
        frame = self._frame()
        if height:
            share = (height - self.least_height(panels)) / sum(each.height for each in panels)
            panels = [each._replace(height=max(0.1, each.least + each.height * share)) for each in panels]
        return _stacked([frame[0], *panels, *frame[1:]], self._width)

    def _frame(self) -> list[Panel]:
        """The legend, and a line that names the warnings."""
        groups, letters = self._summary.groups, int(_LETTERS_PER_INCH * self._width)
        names = [textwrap.fill(printable(group.name), letters - 10) for group in groups]
        columns = max(1, min(len(names), letters // (max(map(len, names)) + 8)))
        lines = math.ceil(sum(name.count("\n") + 1 for name in names) / columns)
        handles = [Line2D([], [], linewidth=2.5, **self.look(group)) for group in groups]
        frame = [Panel(0.15 + 0.2 * lines, lambda figure: figure.legend(handles, names, loc="center", ncols=columns))]
        smoothing, kinds = self._summary.smoothing, self._summary.caveat_kinds
        note = (f"Smoothed over {smoothing} points. " if smoothing > 1 else "") + (kinds and f"Warnings: {kinds}.")
        if note := textwrap.fill(note, letters + 10):
            style: dict[str, Any] = {"color": _GREY, "fontsize": 8, "va": "center"}
            frame.append(Panel(0.22 + 0.14 * note.count("\n"), lambda figure: figure.text(0.01, 0.5, note, **style)))
        return frame

    def _intervals(self, figure: FigureBase) -> None:
        aggregates = self._summary.aggregates
        row = np.ravel(figure.subplots(1, len(TITLES), sharey=True, gridspec_kw={"wspace": 0.08}))
        for axes, (name, title) in zip(row, TITLES.items(), strict=True):
            for place, each in enumerate(aggregates):
                value, low, high = each.statistics[name]
                colour = self.look(each.group)["color"]
                if not math.isnan(low):
                    axes.barh(place, high - low, 0.6, low, color=colour, alpha=0.55, gid=self._mark(each.group))
                axes.vlines(value, place - 0.3, place + 0.3, colour, linewidth=2, gid=self._mark(each.group))
            axes.use_sticky_edges = False
            axes.margins(x=0.08)
            axes.set_title(title)
            axes.grid(False, axis="y")
            axes.tick_params(axis="y", length=0)
            axes.spines["left"].set_visible(False)
            axes.xaxis.set_major_locator(MaxNLocator(3))
        row[0].set_yticks(
            range(len(aggregates)), [textwrap.fill(printable(each.group.name), 40) for each in aggregates]
        )
        row[0].set_ylim(len(aggregates) - 0.5, -0.5)
        figure.supxlabel(aggregate_title(self._summary), fontsize="medium")

    def _aggregate_curves(self, figure: FigureBase) -> None:
        over_time, profiles = np.ravel(figure.subplots(1, 2))
        scores = np.concatenate([scores for each in self._summary.aggregates for scores in each.scores])
        # A few games are played at dozens of times the human score, which would squeeze all the rest.
        thresholds = np.linspace(min(0, np.quantile(scores, 0.02)), max(1.05, np.quantile(scores, 0.95)), 80)
        for each in self._summary.aggregates:
            self._band(over_time, each.curve, each.group)
            self._band(profiles, each.profile(thresholds), each.group)
        _over_steps(over_time, "Sample efficiency", f"IQM of\n{self._summary.normalized} scores")
        profiles.axvline(1, color=_GREY, linewidth=0.8, linestyle="dotted")
        score = f"{self._summary.normalized.capitalize()} score"
        profiles.set(title="Performance profile", xlabel=score, ylabel="Share of runs\nabove it")
        profiles.set(xlim=thresholds[[0, -1]], ylim=(-0.02, 1.02))

    def _task(self, axes: Axes, cells: list[Cell]) -> None:
        for cell in cells:
            colour = self.look(cell.group)["color"]
            for series in cell.series if len(cell.runs) > 1 else ():
                marker = "." if len(series.steps) == 1 else ""
                axes.plot(*series, color=colour, linewidth=0.6, alpha=0.35, marker=marker, gid=self._mark(cell.group))
            self._band(axes, cell.curve, cell.group)
        title, (trained_on, played) = in_words([task for cell in cells for task in cell.tasks]), cells[0].place
        title = printable(title if played == trained_on else f"{title}, trained on {trained_on}")
        letters = max(12, int(_LETTERS_PER_INCH * (self._width / self.columns - 0.5)))
        points = 10 if len(title) <= letters else 7.5
        title = textwrap.fill(title.replace("(", " ("), int(letters * 10 / points), max_lines=5, break_on_hyphens=False)
        label = textwrap.fill(printable(self._summary.label(cells[0].source)), 20, break_long_words=False)
        _over_steps(axes, title, label)
        axes.title.set_fontsize(points)
        low, high = axes.get_ylim()
        if cells[0].baseline and low < (level := cells[0].baseline.human) < high:
            name = "reference" if self._summary.references else "human"
            axes.axhline(level, color=_GREY, linewidth=0.8, linestyle="dotted")
            axes.text(0.02, level, name, color=_GREY, fontsize=7, va="bottom", transform=axes.get_yaxis_transform())

    def _band(self, axes: Axes, curve: Curve, group: Group) -> None:
        look = self.look(group)
        marker = "o" if len(curve.x) <= 5 else ""
        axes.fill_between(curve.x, *curve.y[1:], color=look["color"], alpha=0.16, linewidth=0, gid=self._mark(group))
        axes.plot(curve.x, curve.y.value, linewidth=1.7, marker=marker, markersize=4, gid=self._mark(group), **look)

    def _mark(self, group: Group) -> str:
        """A new SVG element id, by which the HTML page shows and hides a group."""
        self._marks += 1
        return f"group{self._summary.groups.index(group)}-{self._marks}"


def _over_steps(axes: Axes, title: str, label: str) -> None:
    axes.set(title=title, xlabel="Agent steps", ylabel=label)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=(1, 2, 2.5, 5, 10)))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if max(map(abs, axes.get_ylim())) >= 10_000:
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))


@contextlib.contextmanager
def _styled() -> Iterator[None]:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        warnings.filterwarnings("error", "constrained_layout not applied")
        try:
            yield
        except UserWarning:
            raise UsageError(_NO_FIT) from None


def _stacked(panels: list[Panel], width: float = _WIDTH) -> Figure:
    heights = [panel.height for panel in panels]
    figure = Figure((width, sum(heights)))
    for panel, part in zip(
        panels, figure.subfigures(len(panels), squeeze=False, height_ratios=heights).flat, strict=True
    ):
        panel.draw(part)
    return figure


def as_svg(panel: Panel, width: float = _WIDTH) -> str:
    """The panel as an <svg> element to embed in an HTML page."""
    text = io.StringIO()
    with _styled():
        _stacked([panel], width).savefig(
            text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    return "<svg" + text.getvalue().partition("<svg")[2]


def as_png(summary: Summary, width: float = _WIDTH, height: float | None = None) -> bytes:
    """The size is in inches. Without a height, each part gets what it needs. With too little, all is drawn smaller."""
    painter, data = Painter(summary, width), io.BytesIO()
    shrinking = max(1, painter.least_height(painter.panels()) / height) if height else 1
    require(shrinking <= _MAX_SHRINKING, _NO_FIT)
    painter = Painter(summary, width * shrinking)
    with _styled():
        figure = painter.framed(painter.panels(), height and height * shrinking)
        dpi = min(200 / shrinking, _MAX_PIXELS / max(figure.get_size_inches()))
        figure.set_size_inches(figure.get_size_inches() + 0.01 / dpi)  # Or rounding may cost a pixel.
        figure.savefig(data, format="png", dpi=dpi)
    return data.getvalue()


def as_pdf(summary: Summary, width: float = _WIDTH, height: float | None = None) -> bytes:
    """Each page has that size, and LaTeX can include it on its own."""
    painter, data = Painter(summary, width), io.BytesIO()
    with _styled(), PdfPages(data, metadata={"CreationDate": None}) as pages:
        for panels in painter.pages(height):
            pages.savefig(painter.framed(panels, height))
    return data.getvalue()
