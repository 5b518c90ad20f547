"""Writes the table and the curves of docs/scores.md from the records in docs/scores/.

Usage: scripts/python scripts/score_page.py
"""

import math
import re
from collections.abc import Iterable

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from scripts.support.published import BENCHMARKS, DOCS, Benchmark

PAGE = DOCS / "scores.md"
_COLUMNS = 4
_HEADINGS = ("config", "environment", "steps", "protocol", "by seed", "here", "published (spread)", "reached")


def write() -> None:
    PAGE.write_text(re.sub(r"(?m)(^\|.*\n)+", lambda _: f"{table(BENCHMARKS)}\n", PAGE.read_text(), count=1))
    recorded = [benchmark for benchmark in BENCHMARKS if benchmark.results()]
    lines = math.ceil(len(recorded) / _COLUMNS)
    figure = Figure(figsize=(3 * _COLUMNS, 2.75 * lines), layout="constrained")
    for place, benchmark in enumerate(recorded, 1):
        _draw(benchmark, figure.add_subplot(lines, _COLUMNS, place))
    figure.supxlabel("agent steps")
    figure.supylabel("training return")
    figure.savefig(DOCS / "images" / "scores.png", dpi=90)


def table(benchmarks: Iterable[Benchmark]) -> str:
    rows = [_HEADINGS, ("---",) * len(_HEADINGS), *map(_row, benchmarks)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _row(benchmark: Benchmark) -> tuple[str, ...]:
    published = "none" if benchmark.published is None else _number(benchmark.published)
    if benchmark.spread and len(set(benchmark.spread)) > 1:
        published += f" ({' to '.join(map(_number, benchmark.spread))})"
    task = (f"`{benchmark.config}.gin`", benchmark.env, f"{benchmark.steps:,}", _protocol(benchmark))
    if not benchmark.results():
        return (*task, "", "not run", published, "")
    seeds = ", ".join(_number(result["score"]) for result in benchmark.results())
    reached = "" if benchmark.published is None else "yes" if benchmark.is_reached() else "**no**"
    return (*task, seeds, f"**{_number(benchmark.score())}**", published, reached)


def _protocol(benchmark: Benchmark) -> str:
    if benchmark.episodes:
        return f"evaluation, {benchmark.episodes} episodes"
    if benchmark.last_steps:
        return f"training, last {benchmark.last_steps:,} steps"
    return f"training, last {benchmark.last_games} games"


def _number(value: float) -> str:
    return f"{value:,.{1 if abs(value) < 1000 else 0}f}".replace("-", "\N{MINUS SIGN}")


def _draw(benchmark: Benchmark, axes: Axes) -> None:
    if benchmark.published is not None:
        axes.axhline(benchmark.published, color="black", linestyle="--", linewidth=1)
    if benchmark.spread:
        axes.axhspan(*benchmark.spread, color="black", alpha=0.08)
    for seed, result in enumerate(benchmark.results()):
        axes.plot(list(map(int, result["curve"])), list(result["curve"].values()), color=f"C{seed}")
        axes.plot(benchmark.steps, result["score"], "o", color=f"C{seed}", clip_on=False)
        for step in result["resumed_at"]:
            axes.axvline(step, ymax=0.06, color=f"C{seed}")
    axes.set_title(f"{benchmark.config}\n{benchmark.env}", fontsize=10)
    axes.set_xlim(0, benchmark.steps)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


if __name__ == "__main__":
    write()
