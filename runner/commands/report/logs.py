"""Reads one run's returns and settings from its log and its newest manifest."""

import collections
import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from runner.fingerprint.tasks import Score, Task, Timeline, log_key, sources_in, training_score
from runner.fingerprint.verdict import is_from_before, is_own_source
from runner.interface.callback import LABELS
from runner.storage.layout import METRICS, archived_source
from runner.storage.record import Bookkeeping, Goal, Record, name_of_run
from runner.storage.saved_run import SavedRun
from runner.system.errors import DamageError
from runner.system.source_hash import digest_of_source

_KINDS = ("eval", "episode", "train")
_MAX_BINS = 50
_LEAST_EPISODES_PER_BIN = 5


class Metric(NamedTuple):
    """The logged value that a report is about, and the kinds of line that it is taken from."""

    key: str = "return"
    kinds: tuple[str, ...] = ("eval", "episode")
    zero_in: frozenset[tuple[str, str]] = frozenset()  # The sources and task ids on which it is 0 if it is missing.

    @classmethod
    def parse(cls, text: str) -> "Metric":
        """From a key, or from a tag as TensorBoard shows it, such as "train/loss"."""
        kind, _, key = text.partition("/")
        return cls(key, (kind,)) if kind in _KINDS and key else cls() if text == cls().key else cls(text, _KINDS)


class Series(NamedTuple):
    steps: np.ndarray
    returns: np.ndarray

    def smoothed(self, points: int) -> "Series":
        """Each value as the mean of so many around it, or of fewer near the ends."""
        places = np.arange(len(self.steps))
        first, last = np.maximum(places - points // 2, 0), np.minimum(places + (points + 1) // 2, len(places))
        sums = np.concatenate([[0], np.cumsum(self.returns)])
        return self._replace(returns=(sums[last] - sums[first]) / (last - first)) if points > 1 else self


class Result(NamedTuple):
    """What a run logged in training, in its evaluations or on one named task.

    Attributes:
        curve: The evaluations, or the training episodes in bins. It has only those on the score's task.
        earlier_tasks: Those that were played before, and are left out.
        cut_evaluations: How many points of the curve have an episode that was cut, or may have.
    """

    score: Score
    trained_on: Task
    curve: Series
    earlier_tasks: list[Task]
    cut_evaluations: int


@dataclasses.dataclass(frozen=True, eq=False)
class RunLog:
    """One run's results.

    Attributes:
        results: For each source that has logged the metric.
        reached: The run's last step, even if the report ends earlier.
        lost_lines: How many log lines the checkpoint counted that the log lacks.
        keys: All that it has logged, such as "eval/return".
        logged_on: The sources and task ids on which an episode has given the metric, at any step.
    """

    saved: SavedRun
    record: Record
    results: dict[str, Result]
    reached: int
    lost_lines: int
    not_finite: int
    keys: set[str]
    logged_on: set[tuple[str, str]]

    @functools.cached_property
    def started_with(self) -> dict[str, Any]:
        """The run's fingerprint, without the changes that were accepted since."""
        values = dict(self.record.fingerprint)
        for event in reversed(self.record.history):
            values |= {each["key"]: each["saved"] for each in accepted_in(event)}
        values = {key: value for key, value in values.items() if value is not None or not key.startswith("source.")}
        return values | _rehashed(self.saved, values) if is_from_before("0.4", values) else values

    @property
    def task(self) -> str:
        return str(self.record.fingerprint.get("env.id"))

    @property
    def name(self) -> str:
        return name_of_run(self.record)

    @property
    def logs_info(self) -> bool:
        """False for runs from before version 0.3."""
        return "config.Environment.log_info" in self.record.fingerprint

    @property
    def has_ended_early(self) -> bool:
        bookkeeping = Bookkeeping.read(self.record.bookkeeping)
        return self.reached < self.budget and bool(bookkeeping.early_end(Goal.of(self.record.fingerprint)))

    @property
    def is_atari(self) -> bool:
        return "env.rom" in self.record.fingerprint

    @property
    def suite(self) -> str:
        """Scores within a suite get compared or aggregated, so they should share their budget and protocol."""
        return "Atari" if self.is_atari else self.task

    @property
    def seed(self) -> int | None:
        """None for a script that has no variable of that name."""
        return self.record.fingerprint.get("seed", 0)

    @property
    def budget(self) -> int:
        return _parameter(self.record, "Run.steps") or 0


class _Point(NamedTuple):
    step: int
    value: float
    task: Task
    cut: int | None


class _Logged(NamedTuple):
    points: dict[str, list[_Point]]
    keys: set[str]
    logged_on: set[tuple[str, str]]
    lines: int
    last_step: int
    not_finite: int


def read_run(run: SavedRun, until: int | None, metric: Metric) -> RunLog:
    """Takes no lock, and ignores what was logged after the step `until`. Raises DamageError if it cannot be read."""
    checkpoints = run.checkpoints()
    if not checkpoints:
        raise DamageError("it has no checkpoint with an intact manifest")
    record = checkpoints[0].record
    timeline = Timeline(record.fingerprint, record.customized, record.history)
    logged = _read_log(run, metric, timeline)
    reached = max(record.step, logged.last_step)
    end = reached if until is None else min(reached, until + _overshoot(record))
    results = {}
    for source, points in logged.points.items():
        if so_far := sorted((each for each in points if each.step <= end), key=lambda each: each.step):
            results[source] = _result(source, so_far, record, timeline, end, until)
    lost_lines = max(0, record.bookkeeping.get("log_lines", 0) - logged.lines)
    return RunLog(run, record, results, reached, lost_lines, logged.not_finite, logged.keys, logged.logged_on)


def _read_log(run: SavedRun, metric: Metric, timeline: Timeline) -> _Logged:
    points: dict[str, list[_Point]] = collections.defaultdict(list)
    keys_by_kind: dict[str, set[str]] = collections.defaultdict(set)
    logged_on = set()
    lines = last_step = not_finite = 0
    try:
        for line in run.lines():
            lines, last_step, kind = lines + 1, max(last_step, line["step"]), line["kind"]
            keys_by_kind[kind].update(line)
            for source in sources_in(line) if kind in metric.kinds else ():
                key, task = log_key(source, metric.key), timeline.task(source, line)
                if key in line and kind != "train":
                    logged_on.add((source, task.id))
                elif key not in line and (kind == "train" or (source, task.id) not in metric.zero_in):
                    continue
                value = line.get(key, 0)
                not_finite += value is None  # JSON has no NaN.
                if isinstance(value, int | float) and math.isfinite(value):
                    cut = timeline.cut(source, line) if kind == "eval" else 0
                    points[source].append(_Point(line["step"], value, task, cut))
    except OSError as error:
        raise DamageError(f"its {METRICS} cannot be read ({error.strerror})") from None
    keys = {f"{kind}/{key}" for kind, found in keys_by_kind.items() for key in found - set(LABELS)}
    if {f"episode/{metric.key}", f"train/{metric.key}"} <= keys and metric.kinds == _KINDS:
        # The agent logs another value by that name.
        return _read_log(run, metric._replace(kinds=("eval", "episode")), timeline)
    return _Logged(points, keys, logged_on, lines, last_step, not_finite)


def _result(
    source: str, points: list[_Point], record: Record, timeline: Timeline, end: int, until: int | None
) -> Result:
    """`points` are in order, up to the step `end`."""
    last, budget = points[-1], _parameter(record, "Run.steps")
    kept = [each for each in points if each.task is last.task or each.task == last.task]
    values = [(each.step, each.value) for each in kept]
    curve = Series(*np.array(values, float).T)
    if source == "train":
        value, curve = training_score(values, end), _binned(*curve)
        step = _as_asked_for(end, until or budget, record)
    elif budget and 0 <= last.step - budget <= _overshoot(record):
        value, step = float(last.value), int(budget)
    else:
        value, step = float(last.value), _as_asked_for(last.step, _parameter(record, "Evaluation.every"), record)
    earlier = [each.task for each in points if each.task != last.task] if len(kept) < len(points) else []
    return Result(
        Score(source, value, step, last.task, last.cut),
        timeline.task("train", {"step": last.step, "kind": "episode"}),
        curve,
        list(dict.fromkeys(earlier)),
        sum(each.cut != 0 for each in kept),
    )


def _overshoot(record: Record) -> int:
    """Environments that step together pass the step that was asked for by less than their number."""
    return (_parameter(record, "Environment.count") or 1) - 1


def _as_asked_for(step: int, period: int | None, record: Record) -> int:
    """The multiple of `period` that `step` overshoots, or else `step` itself."""
    return step - step % period if period and step >= period and step % period <= _overshoot(record) else step


def _binned(steps: np.ndarray, returns: np.ndarray) -> Series:
    """The mean step and return in each bin, where the bins span equal numbers of steps."""
    count = min(_MAX_BINS, max(1, len(steps) // _LEAST_EPISODES_PER_BIN))
    _, bins, sizes = np.unique(
        (steps - steps[0]) * count // (steps[-1] - steps[0] + 1), return_inverse=True, return_counts=True
    )
    return Series(np.bincount(bins, steps) / sizes, np.bincount(bins, returns) / sizes)


def accepted_in(event: dict[str, Any]) -> list[dict[str, Any]]:
    """The differences that --accept let pass, at one event of a run's history."""
    return [each for each in event.get("differences", ()) if each["key"] in event.get("accepted", ())]


def _rehashed(run: SavedRun, fingerprint: dict[str, Any]) -> dict[str, str]:
    """The hashes that this version takes of the user's modules, where the run has kept their text."""
    keys = [key for key in fingerprint if key.startswith("source.") and not is_own_source(key, fingerprint)]
    texts = run.code() if keys else {}
    return {
        key: digest_of_source(text, is_package=any(other.startswith(f"{key}.") for other in keys))
        for key in keys
        if (text := texts.get(archived_source(key.removeprefix("source."), fingerprint[key]))) is not None
    }


def _parameter(record: Record, name: str) -> Any:
    return record.fingerprint.get(f"config.{name}")
