"""The numbers of a report, which every format then shows. Intervals are the stratified bootstrap of Agarwal et al.

A stratum holds the runs of one task along its last axis. Any axes before that, such as time, are kept.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from runner.commands.report.caveats import Caveat, find_caveats
from runner.commands.report.logs import Result, RunLog, Series
from runner.commands.report.references import ATARI_57, ATARI_SOURCE, Baseline, References
from runner.commands.report.selection import Group, Selection, split
from runner.fingerprint.tasks import MAX_SCORED_EPISODES, Task, title_of
from runner.system.text import listing

_RESAMPLES_FOR_CURVES = 2000
_RESAMPLES_FOR_PAIRS = 2000
_MAX_POINTS = 100
_OTHER_RULES = ("mode", "difficulty")  # Of an Atari game. The human played neither.
_MAX_GROUPS_FOR_ALL_PAIRS = 5

Strata: TypeAlias = Sequence[np.ndarray]
Statistic: TypeAlias = Callable[[Strata], np.ndarray]

_RESAMPLES = 10_000
_PERCENTILES = (2.5, 97.5)
_VALUES_AT_ONCE = 2_000_000


class Estimate(NamedTuple):
    """`low` and `high` bound the 95% interval. They are NaN if no task has a second run."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def iqm(strata: Strata) -> np.ndarray:
    """The interquartile mean: the mean of the middle half of all runs."""
    ordered = np.sort(np.concatenate(strata, axis=-1))
    cut = ordered.shape[-1] // 4
    return ordered[..., cut : ordered.shape[-1] - cut].mean(axis=-1)


def median(strata: Strata) -> np.ndarray:
    """The median of the tasks' means."""
    return np.median([runs.mean(axis=-1) for runs in strata], axis=0)


def mean(strata: Strata) -> np.ndarray:
    """The mean of the tasks' means."""
    return np.mean([runs.mean(axis=-1) for runs in strata], axis=0)


def optimality_gap(strata: Strata) -> np.ndarray:
    """How far runs fall short of 1 on average. Those above it count as 1."""
    return 1 - np.minimum(np.concatenate(strata, axis=-1), 1).mean(axis=-1)


AGGREGATES: dict[str, Statistic] = {
    "iqm": iqm,
    "median": median,
    "mean": mean,
    "optimality_gap": optimality_gap,
}
TITLES = {"iqm": "IQM", "median": "Median", "mean": "Mean", "optimality_gap": "Optimality gap"}


def probability_of_improvement(strata: Strata) -> np.ndarray:
    """The chance that a run of one group beats a run of another on the same task, with ties as half, over the tasks.

    The strata are those of the first group, and then those of the second in the same order.
    """
    tasks = len(strata) // 2
    signs = (
        np.sign(ours[..., :, None] - theirs[..., None, :])
        for ours, theirs in zip(strata[:tasks], strata[tasks:], strict=True)
    )
    return np.mean([each.mean(axis=(-2, -1)) for each in signs], axis=0) / 2 + 0.5


def estimate(statistic: Statistic, strata: Strata, resamples: int = _RESAMPLES) -> Estimate:
    """Bootstraps the statistic, resampling each task's runs separately. The same scores give the same interval."""
    value = statistic(strata)
    if all(runs.shape[-1] == 1 for runs in strata):
        return Estimate(value, value * np.nan, value * np.nan)
    rng = np.random.default_rng(0)
    at_once = max(1, _VALUES_AT_ONCE // max(1, sum(runs.size for runs in strata)))
    batches = []
    for done in range(0, resamples, at_once):
        count = min(at_once, resamples - done)
        drawn = [runs[..., rng.integers(runs.shape[-1], size=(count, runs.shape[-1]))] for runs in strata]
        batches.append(statistic(drawn))
    low, high = np.percentile(np.concatenate(batches, axis=-1), _PERCENTILES, axis=-1)
    return Estimate(value, low, high)


class Curve(NamedTuple):
    x: np.ndarray
    y: Estimate


class Place(NamedTuple):
    """The ids of the task that was trained on and of that which was played."""

    trained_on: str
    played: str


@dataclasses.dataclass(frozen=True, eq=False)
class Cell:
    """The runs of one group on one task. Its curves are averaged over `smoothing` points."""

    group: Group
    runs: list[RunLog]
    source: str
    baseline: Baseline | None
    smoothing: int

    @property
    def results(self) -> list[Result]:
        return [run.results[self.source] for run in self.runs]

    @property
    def tasks(self) -> list[Task]:
        """One, unless --ignore has pooled several."""
        return list(dict.fromkeys(each.score.task for each in self.results))

    @property
    def trained_on(self) -> list[Task]:
        return list(dict.fromkeys(each.trained_on for each in self.results))

    @property
    def place(self) -> Place:
        return _place(self.results[0])

    @property
    def scores(self) -> np.ndarray:
        return np.array([each.score.value for each in self.results])

    @property
    def steps(self) -> list[int]:
        return [each.score.step for each in self.results]

    @property
    def cut(self) -> int | None:
        """How many episodes of the scores were cut, or None if an old log does not tell."""
        counts = [each.score.cut for each in self.results]
        return None if None in counts else sum(filter(None, counts))

    @property
    def series(self) -> list[Series]:
        return [each.curve.smoothed(self.smoothing) for each in self.results]

    def normalized(self, scores: np.ndarray) -> np.ndarray:
        assert self.baseline
        return self.baseline.normalize(scores)

    @functools.cached_property
    def mean(self) -> Estimate:
        return estimate(mean, [self.scores])

    @functools.cached_property
    def iqm(self) -> Estimate:
        return estimate(iqm, [self.scores])

    @property
    def normalized_mean(self) -> Estimate:
        # Where lower is better, the bounds change places.
        return Estimate(self.normalized(self.mean.value), *np.sort(self.normalized(np.array(self.mean[1:]))))

    @functools.cached_property
    def curve(self) -> Curve:
        steps = _shared_steps(self.series)
        return Curve(steps, estimate(mean, [_returns_at(steps, self.series)], _RESAMPLES_FOR_CURVES))


@dataclasses.dataclass(frozen=True)
class Aggregate:
    """One group's normalized scores, over the tasks that every group with such scores has played."""

    group: Group
    cells: list[Cell]

    @property
    def steps(self) -> list[int]:
        return [step for cell in self.cells for step in cell.steps]

    @property
    def scores(self) -> list[np.ndarray]:
        return [cell.normalized(cell.scores) for cell in self.cells]

    @functools.cached_property
    def statistics(self) -> dict[str, Estimate]:
        return {name: estimate(statistic, self.scores) for name, statistic in AGGREGATES.items()}

    @functools.cached_property
    def curve(self) -> Curve:
        steps = _shared_steps([series for cell in self.cells for series in cell.series])
        strata = [cell.normalized(_returns_at(steps, cell.series)) for cell in self.cells]
        return Curve(steps, estimate(iqm, strata, _RESAMPLES_FOR_CURVES))

    def profile(self, thresholds: np.ndarray) -> Curve:
        """The share of runs that score above each threshold."""
        above = [scores > thresholds[:, None] for scores in self.scores]
        return Curve(thresholds, estimate(mean, above, _RESAMPLES_FOR_CURVES))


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
        return float(probability_of_improvement(self.strata))

    @functools.cached_property
    def estimate(self) -> Estimate:
        return estimate(probability_of_improvement, self.strata, _RESAMPLES_FOR_PAIRS)


class Summary:
    """`cells` are those of `source`, by which the groups are compared, and `all_cells` those of all `sources`."""

    def __init__(self, selection: Selection, references: References | None, smoothing: int) -> None:
        self.groups, self.source, self.sources = selection.groups, selection.source, selection.sources
        self.metric, self.references, self.smoothing = selection.metric, references, smoothing
        self._selection = selection
        cells = [
            self._cell(group, runs, source)
            for source in self.sources
            for group in self.groups
            for runs in self._alike(group, [source])
            if source in runs[0].results
        ]
        self.all_cells = sorted(cells, key=lambda cell: cell.place.trained_on.lower())
        self.cells = [cell for cell in self.all_cells if cell.source == self.source]
        if references:
            references.require_any(task for cell in self.cells for task in cell.tasks)

        self._compared_on = self._tasks_to_compare()
        self.aggregates = self._aggregates()
        aggregated = [cell for each in self.aggregates for cell in each.cells]
        self.games = sorted({cell.place.played for cell in aggregated})
        self.caveats = sorted([*find_caveats(selection), *self._not_aggregated(aggregated)], key=lambda each: each.kind)

    @functools.cached_property
    def side_by_side(self) -> list[dict[str, Cell]]:
        """Rows with a cell for each source that their runs have. The cells of a row are of the same runs."""
        rows = [
            {source: self._cell(group, runs, source) for source in self.sources if source in runs[0].results}
            for group in self.groups
            for runs in self._alike(group, self.sources)
        ]
        return sorted(rows, key=lambda row: row[self.source].place.trained_on.lower())

    @functools.cached_property
    def comparisons(self) -> list[Comparison]:
        """Each pair of groups with the likelier winner first. Among many rivals, only the pairs of the strongest."""
        by_task = {
            group: {self._compared_on[cell]: cell for cell in self.cells if cell.group is group}
            for group in self.groups
        }
        found = {}
        for one, other in itertools.permutations(self.groups, 2):
            if tasks := [task for task in by_task[one] if task in by_task[other]]:
                found[one, other] = Comparison(*([by_task[group][task] for task in tasks] for group in (one, other)))
        chances = {pair: each.probability for pair, each in found.items()}
        rivals = {one: [each for each in self.groups if each is one or (one, each) in found] for one in self.groups}
        lead = {one: sum(chances.get((one, other), 0.5) for other in self.groups) for one in self.groups}
        leaders = {max(some, key=lead.__getitem__) for some in rivals.values()}
        shown = []
        for pair in filter(found.__contains__, itertools.combinations(self.groups, 2)):
            if all(len(rivals[group]) <= _MAX_GROUPS_FOR_ALL_PAIRS for group in pair):
                shown.append(found[pair if chances[pair] >= 0.5 else pair[::-1]])
            elif leaders.intersection(pair):
                shown.append(found[pair if pair[0] in leaders else pair[::-1]])
        return shown

    def label(self, source: str) -> str:
        return f"{title_of(source)} {self.metric.key}"

    @property
    def normalized(self) -> str:
        """What its normalized scores are called."""
        return "normalized" if self.references else "human-normalized"

    @property
    def caveat_kinds(self) -> str:
        return ", ".join(dict.fromkeys(caveat.kind for caveat in self.caveats))

    @property
    def method(self) -> str:
        """How the numbers were computed, worded for a caption."""
        up_to = f" up to step {until:,}" if (until := self._selection.until) else ""
        of_what = "of its training episodes " if self.metric.key == "return" else "in training, "
        of_training = (
            f"the mean {self.metric.key} {of_what}in the last tenth of its steps{up_to} "
            f"(at most the last {MAX_SCORED_EPISODES:,})"
        )
        of_evaluation = f"the mean {self.metric.key} of its last evaluation{up_to}"
        if self.source == "train":
            text = f"A run's score is {of_training}."
            text += f" An evaluation score is {of_evaluation}." if len(self.sources) > 1 else ""
        else:
            text = f"A run's score is {of_evaluation}."
            text += f" Its training score is {of_training}." if "train" in self.sources else ""
        if self.smoothing > 1:
            text += f" Each run's curve is a centred mean of {self.smoothing} points; the scores are not smoothed."
        text += (
            " Intervals are 95% percentile intervals of a bootstrap over seeds, stratified by task, with "
            f"{_RESAMPLES:,} resamples (Agarwal et al., 2021)."
        )
        if self.comparisons:
            text += (
                " The probability of improvement is the chance that a run of one group scores higher than a run of the "
                f"other on the same task, averaged over the tasks, with {_RESAMPLES_FOR_PAIRS:,} resamples."
            )
        if self.references:
            text += f" Normalized scores put the random score in {self.references.name} at 0 and the reference at 1."
        if any(cell.baseline is ATARI_57.get(cell.place.trained_on, ()) for cell in self.cells):
            text += f" Human-normalized scores put random play at 0 and a human at 1, as listed in {ATARI_SOURCE}."
        return text

    def _alike(self, group: Group, sources: Sequence[str]) -> list[list[RunLog]]:
        """Parts the group's runs by the tasks that they played, since only scores on one task may be averaged."""

        def tasks(result: Result | None) -> Hashable:
            return result and (_place(result) if self._selection.ignore else (result.trained_on, result.score.task))

        return list(split(group.in_order, lambda run: tuple(tasks(run.results.get(each)) for each in sources)).values())

    def _cell(self, group: Group, runs: list[RunLog], source: str) -> Cell:
        result = runs[0].results[source]
        baseline = self.references.baseline(result.score.task) if self.references else None
        is_usual_game = _is_one_game(_place(result)) and not any(map(result.score.task.kwargs.get, _OTHER_RULES))
        if not baseline and runs[0].is_atari and self.metric.key == "return" and is_usual_game:
            baseline = ATARI_57.get(result.trained_on.id)
        return Cell(group, runs, source, baseline, self.smoothing)

    def _tasks_to_compare(self) -> dict[Cell, Hashable]:
        """Equal for cells whose scores may be compared. A wrapper that a run trains with is a method, not a task."""
        methods = {wrapper for cell in self.cells for task in cell.trained_on for wrapper in task.wrappers}
        any_kwargs, any_wrappers = map(self._selection.ignores, ("kwargs", "wrappers"))

        def bare(task: Task) -> Task:
            wrappers = () if any_wrappers else tuple(each for each in task.wrappers if each not in methods)
            return Task(task.id, {} if any_kwargs else task.kwargs, wrappers)

        return {cell: (cell.place, frozenset(map(bare, cell.tasks))) for cell in self.cells}

    def _aggregates(self) -> list[Aggregate]:
        played = split((cell for cell in self.cells if cell.baseline), lambda cell: cell.group)
        tasks = [{self._compared_on[cell] for cell in some} for some in played.values()]
        shared = set.intersection(*tasks) if tasks else set()
        return [
            Aggregate(group, [cell for cell in played[group] if self._compared_on[cell] in shared])
            for group in self.groups
            if shared and group in played
        ]

    def _not_aggregated(self, aggregated: Sequence[Cell]) -> Iterator[Caveat]:
        def reason(cell: Cell) -> tuple[str, str]:
            if cell.baseline:
                return "Not every group has played", in_words(cell.tasks)
            if self.references:
                return "No reference scores are given for", cell.place.played
            if _is_one_game(cell.place):
                return "No human score is known for", cell.place.played
            return "Another game is used to evaluate", cell.place.trained_on

        reasons = [
            reason(cell)
            for cell in self.cells
            if (self.references or (cell.runs[0].is_atari and self.metric.key == "return")) and cell not in aggregated
        ]
        for text, some in split(reasons, lambda each: each[0]).items():
            yield Caveat("not aggregated", f"{text} {listing(task for _, task in some)}.")


def in_words(tasks: Sequence[Task]) -> str:
    tasks = list(dict.fromkeys(tasks))
    return " or ".join(map(str, tasks)) if len(tasks) <= 2 else f"{tasks[0].id} in {len(tasks)} variants"


def _place(result: Result) -> Place:
    return Place(result.trained_on.id, result.score.task.id)


def _is_one_game(place: Place) -> bool:
    """A held-out id is as it was typed, such as "ALE/Pong-v5"."""
    return place.trained_on.lower() in place.played.lower().replace("_", "")


def _shared_steps(series: Sequence[Series]) -> np.ndarray:
    """The steps to plot, within the range where every run has data: a mean over a changing set of seeds would jump."""
    first, last = max(each.steps[0] for each in series), min(each.steps[-1] for each in series)
    logged = np.unique(np.concatenate([each.steps for each in series]))
    logged = logged[(first <= logged) & (logged <= last)]
    return logged if len(logged) <= _MAX_POINTS else np.linspace(first, last, _MAX_POINTS)


def _returns_at(steps: np.ndarray, series: Sequence[Series]) -> np.ndarray:
    """Each run's return, interpolated at `steps`, as [steps, runs]."""
    return np.stack([np.interp(steps, *each) for each in series], axis=-1)
