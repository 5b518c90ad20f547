"""The numbers of a report, which every format then shows."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from runner.system.text import listing
from runner.tools.report import baselines, estimates
from runner.tools.report.baselines import ATARI_57
from runner.tools.report.caveats import Caveat, find_caveats
from runner.tools.report.estimates import Estimate, Statistic, estimate
from runner.tools.report.grouping import Group
from runner.tools.report.logs import Metric, RunLog, Series, Source
from runner.tools.report.selection import Selection

AGGREGATES: dict[str, Statistic] = {
    "iqm": estimates.iqm,
    "median": estimates.median,
    "mean": estimates.mean,
    "optimality_gap": estimates.optimality_gap,
}
TITLES = {"iqm": "IQM", "median": "Median", "mean": "Mean", "optimality_gap": "Optimality gap"}

_RESAMPLES_FOR_CURVES = 2000
_RESAMPLES_FOR_PAIRS = 2000
_MAX_POINTS = 100
_MAX_GROUPS_FOR_ALL_PAIRS = 5


class Curve(NamedTuple):
    x: np.ndarray
    y: Estimate


@dataclasses.dataclass(frozen=True)
class Cell:
    """The runs of one group on one task."""

    group: Group
    runs: list[RunLog]
    source: Source
    metric: Metric

    @property
    def task(self) -> str:
        return self.runs[0].task

    @property
    def baseline(self) -> baselines.Baseline | None:
        is_other_game = self.held_out_task and self.task.lower() not in self.held_out_task.lower()
        is_game_score = self.runs[0].is_atari and self.metric.key == "return" and not is_other_game
        return ATARI_57.get(self.task) if is_game_score else None

    @property
    def held_out_task(self) -> str | None:
        return self.runs[0].held_out_task if self.source == "eval" else None

    @property
    def scores(self) -> np.ndarray:
        return np.array([run.scores[self.source] for run in self.runs])

    @property
    def steps(self) -> list[int]:
        return [run.scored_at[self.source] for run in self.runs]

    @property
    def series(self) -> list[Series]:
        return [run.curves[self.source] for run in self.runs]

    @functools.cached_property
    def statistics(self) -> dict[str, Estimate]:
        found = {name: estimate(AGGREGATES[name], [self.scores]) for name in ("mean", "iqm")}
        if self.baseline:
            found["human_normalized_mean"] = Estimate(*map(self.baseline.normalize, found["mean"]))
        return found

    @functools.cached_property
    def curve(self) -> Curve:
        steps = _shared_steps(self.series)
        return Curve(steps, estimate(estimates.mean, [_returns_at(steps, self.series)], _RESAMPLES_FOR_CURVES))


@dataclasses.dataclass(frozen=True)
class Aggregate:
    """One group's human-normalized scores over the games that every Atari group has played."""

    group: Group
    cells: list[Cell]

    @property
    def steps(self) -> list[int]:
        return [step for cell in self.cells for step in cell.steps]

    @property
    def scores(self) -> list[np.ndarray]:
        return [ATARI_57[cell.task].normalize(cell.scores) for cell in self.cells]

    @functools.cached_property
    def statistics(self) -> dict[str, Estimate]:
        return {name: estimate(statistic, self.scores) for name, statistic in AGGREGATES.items()}

    @functools.cached_property
    def curve(self) -> Curve:
        steps = _shared_steps([series for cell in self.cells for series in cell.series])
        strata = [ATARI_57[cell.task].normalize(_returns_at(steps, cell.series)) for cell in self.cells]
        return Curve(steps, estimate(estimates.iqm, strata, _RESAMPLES_FOR_CURVES))

    def profile(self, thresholds: np.ndarray) -> Curve:
        """The share of runs that score above each threshold."""
        above = [scores > thresholds[:, None] for scores in self.scores]
        return Curve(thresholds, estimate(estimates.mean, above, _RESAMPLES_FOR_CURVES))


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Two groups, on the tasks that both have played. Each list has one cell for each task."""

    ours: list[Cell]
    theirs: list[Cell]

    @property
    def strata(self) -> list[np.ndarray]:
        return [cell.scores for cell in (*self.ours, *self.theirs)]

    @property
    def probability(self) -> float:
        return float(estimates.probability_of_improvement(self.strata))

    @functools.cached_property
    def estimate(self) -> Estimate:
        return estimate(estimates.probability_of_improvement, self.strata, _RESAMPLES_FOR_PAIRS)


class Summary:
    def __init__(self, selection: Selection, until: int | None) -> None:
        self.groups, self.source, self._until = selection.groups, selection.source, until
        self.metric = selection.metric
        cells = [
            Cell(group, runs, self.source, self.metric) for group in self.groups for runs in group.by_task().values()
        ]
        self.cells = sorted(cells, key=lambda cell: cell.task.lower())
        self.caveats = [*find_caveats(self.groups, self.source, until), *selection.left_out]

        played = {
            group: {cell.task for cell in cells if cell.group is group and cell.baseline} for group in self.groups
        }
        played = {group: games for group, games in played.items() if games}
        self.games = sorted(set.intersection(*played.values())) if played else []
        self.aggregates = [
            Aggregate(group, [cell for cell in cells if cell.group is group and cell.task in self.games])
            for group in played
            if self.games
        ]
        atari = [cell for cell in self.cells if cell.runs[0].is_atari and cell.task not in self.games]
        atari = atari if self.metric.key == "return" else []
        for reason, games in (
            ("not every group has played", [cell.task for cell in atari if cell.baseline]),
            ("no human score is known for", [cell.task for cell in atari if cell.task not in ATARI_57]),
            (
                "another game is used to evaluate",
                [cell.task for cell in atari if cell.task in ATARI_57 and not cell.baseline],
            ),
        ):
            if games:
                self.caveats.append(Caveat("not aggregated", f"{reason.capitalize()} {listing(games)}."))
        self.caveats.sort(key=lambda caveat: caveat.kind)

    @functools.cached_property
    def comparisons(self) -> list[Comparison]:
        """Each pair of groups with the likelier winner first. Among many groups, only the pairs of the strongest."""
        by_task = {group: {cell.task: cell for cell in self.cells if cell.group is group} for group in self.groups}
        found = {}
        for one, other in itertools.permutations(self.groups, 2):
            if tasks := [task for task in by_task[one] if task in by_task[other]]:
                found[one, other] = Comparison(*([by_task[group][task] for task in tasks] for group in (one, other)))
        chances = {pair: each.probability for pair, each in found.items()}
        if len(self.groups) > _MAX_GROUPS_FOR_ALL_PAIRS:
            lead = {group: sum(chances.get((group, other), 0.5) for other in self.groups) for group in self.groups}
            return [each for (one, _), each in found.items() if one is max(lead, key=lead.__getitem__)]
        pairs = (pair for pair in itertools.combinations(self.groups, 2) if pair in found)
        return [found[pair if chances[pair] >= 0.5 else pair[::-1]] for pair in pairs]

    @property
    def label(self) -> str:
        """What the curves show."""
        return f"{'Evaluation' if self.source == 'eval' else 'Training'} {self.metric.key}"

    @property
    def caveat_kinds(self) -> str:
        return ", ".join(dict.fromkeys(caveat.kind for caveat in self.caveats))

    @property
    def has_baselines(self) -> bool:
        return any(cell.baseline for cell in self.cells)

    @property
    def method(self) -> str:
        """How the numbers were computed, worded for a caption."""
        up_to = f" up to step {self._until:,}" if self._until else ""
        of_what = "of its training episodes " if self.metric.key == "return" else "in training, "
        score = {
            "eval": f"the mean {self.metric.key} of its last evaluation{up_to}",
            "train": f"the mean {self.metric.key} {of_what}in the last tenth of its steps{up_to}",
        }[self.source]
        text = (
            f"A run's score is {score}. Intervals are 95% percentile intervals of a bootstrap over seeds, stratified "
            f"by task, with {estimates.RESAMPLES:,} resamples (Agarwal et al., 2021)."
        )
        if self.comparisons:
            text += (
                " The probability of improvement is the chance that a run of one group scores higher than a run of the "
                f"other on the same task, averaged over the tasks, with {_RESAMPLES_FOR_PAIRS:,} resamples."
            )
        cited = f" Human-normalized scores put random play at 0 and a human at 1, as listed in {baselines.SOURCE}."
        return text + cited if self.has_baselines else text


def _shared_steps(series: Sequence[Series]) -> np.ndarray:
    """The steps to plot, within the range where every run has data: a mean over a changing set of seeds would jump."""
    first, last = max(each.steps[0] for each in series), min(each.steps[-1] for each in series)
    logged = np.unique(np.concatenate([each.steps for each in series]))
    logged = logged[(first <= logged) & (logged <= last)]
    return logged if len(logged) <= _MAX_POINTS else np.linspace(first, last, _MAX_POINTS)


def _returns_at(steps: np.ndarray, series: Sequence[Series]) -> np.ndarray:
    """Each run's return, interpolated at `steps`, as [steps, runs]."""
    return np.stack([np.interp(steps, *each) for each in series], axis=-1)
