"""Reads one run's returns and settings from its log and its newest manifest."""

import collections
import dataclasses
import functools
import math
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from runner.fingerprint.verdict import is_from_before, is_own_source
from runner.storage import code_archive
from runner.storage.checkpoint import catalog
from runner.storage.checkpoint.bookkeeping import Bookkeeping, Goal
from runner.storage.checkpoint.manifest import Record, name_of_run
from runner.storage.metrics_reader import read_lines
from runner.storage.run_folder import METRICS
from runner.system.errors import DamageError
from runner.system.source_hash import digest_of_source

Source: TypeAlias = Literal["eval", "train"]

_KINDS = ("eval", "episode", "train")
_MAX_BINS = 50
_LEAST_EPISODES_PER_BIN = 5


class Metric(NamedTuple):
    """The logged value that a report is about, and the kinds of line that it is taken from."""

    key: str = "return"
    kinds: tuple[str, ...] = ("eval", "episode")
    zero_in: tuple[str, ...] = ()  # The kinds of line in which it counts as 0 where it is missing.

    @classmethod
    def parse(cls, text: str) -> "Metric":
        """From a key, or from a tag as TensorBoard shows it, such as "train/loss"."""
        kind, _, key = text.partition("/")
        return cls(key, (kind,)) if kind in _KINDS and key else cls() if text == cls().key else cls(text, _KINDS)


class Series(NamedTuple):
    steps: np.ndarray
    returns: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class RunLog:
    """One run's results. The dictionaries have no entry for a source that logged nothing.

    Attributes:
        curves: The evaluations, and the training episodes in bins.
        scores: The last evaluation, and the mean of the training episodes in the last tenth of the steps.
        scored_at: The step of each score.
        reached: The run's last step, even if the report ends earlier.
        lost_lines: How many log lines the checkpoint counted that the log lacks.
        keys: All that it has logged, such as "eval/return".
    """

    path: Path
    record: Record
    curves: dict[Source, Series]
    scores: dict[Source, float]
    scored_at: dict[Source, int]
    reached: int
    lost_lines: int
    not_finite: int
    keys: set[str]

    @functools.cached_property
    def started_with(self) -> dict[str, Any]:
        """The run's fingerprint, without the changes that were accepted since."""
        values = dict(self.record.fingerprint)
        for event in reversed(self.record.history):
            accepted = event.get("accepted", ())
            values |= {each["key"]: each["saved"] for each in event.get("differences", ()) if each["key"] in accepted}
        values = {key: value for key, value in values.items() if value is not None or not key.startswith("source.")}
        return values | _rehashed(self.path, values) if is_from_before("0.4", values) else values

    @property
    def task(self) -> str:
        return str(self.record.fingerprint.get("env.id"))

    @property
    def name(self) -> str:
        return name_of_run(self.record)

    @property
    def held_out_task(self) -> str | None:
        return _parameter(self.record, "Evaluation.id")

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
    def seed(self) -> int:
        return self.record.fingerprint.get("seed", 0)

    @property
    def budget(self) -> int:
        return _parameter(self.record, "Run.steps") or 0


def read_run(path: Path, until: int | None, metric: Metric) -> RunLog:
    """Takes no lock, and ignores what was logged after the step `until`. Raises DamageError if it cannot be read."""
    checkpoints = catalog.readable(path)
    if not checkpoints:
        raise DamageError("it has no checkpoint with an intact manifest")
    record = checkpoints[0].record
    logged, keys, lines, last_step, not_finite = _read_log(path, metric)
    reached = max(record.step, last_step)
    # Environments that step together overshoot the step that was asked for by less than their number.
    overshoot = (_parameter(record, "Environment.count") or 1) - 1
    end = reached if until is None else min(reached, until + overshoot)

    def asked_for(step: int, period: int | None) -> int:
        return step - step % period if period and step >= period and step % period <= overshoot else step

    curves: dict[Source, Series] = {}
    scores: dict[Source, float] = {}
    scored_at: dict[Source, int] = {}
    for source, points in logged.items():
        steps, returns = np.array(sorted(point for point in points if point[0] <= end)).reshape(-1, 2).T
        if not len(steps):
            continue
        if source == "eval":
            curves[source], scores[source] = Series(steps, returns), float(returns[-1])
            is_last = steps[-1] >= (budget := _parameter(record, "Run.steps") or math.inf) > steps[-1] - overshoot - 1
            scored_at[source] = (
                int(budget) if is_last else asked_for(int(steps[-1]), _parameter(record, "Evaluation.every"))
            )
        else:
            curves[source] = _binned(steps, returns)
            scores[source] = float(returns[steps >= min(0.9 * end, steps[-1])].mean())
            scored_at[source] = asked_for(end, until or _parameter(record, "Run.steps"))
    lost_lines = max(0, record.bookkeeping.get("log_lines", 0) - lines)
    return RunLog(path, record, curves, scores, scored_at, reached, lost_lines, not_finite, keys)


def _rehashed(run: Path, fingerprint: dict[str, Any]) -> dict[str, str]:
    """The hashes that this version takes of the user's modules, where the run has kept their text."""
    keys = [key for key in fingerprint if key.startswith("source.") and not is_own_source(key, fingerprint)]
    texts = code_archive.read(run) if keys else {}
    return {
        key: digest_of_source(text, is_package=any(other.startswith(f"{key}.") for other in keys))
        for key in keys
        if (text := texts.get(code_archive.source_name(key.removeprefix("source."), fingerprint[key]))) is not None
    }


def _parameter(record: Record, name: str) -> Any:
    return record.fingerprint.get(f"config.{name}")


class _Logged(NamedTuple):
    points: dict[Source, list[tuple[int, float]]]
    keys: set[str]
    lines: int
    last_step: int
    not_finite: int


def _read_log(run: Path, metric: Metric) -> _Logged:
    points: dict[Source, list[tuple[int, float]]] = {"eval": [], "train": []}
    keys_by_kind: dict[str, set[str]] = collections.defaultdict(set)
    lines = last_step = not_finite = 0
    try:
        for line in read_lines(run):
            lines, last_step, kind = lines + 1, max(last_step, line["step"]), line["kind"]
            keys_by_kind[kind].update(line)
            if kind in metric.kinds and (metric.key in line or kind in metric.zero_in):
                value = line.get(metric.key, 0)
                not_finite += value is None  # JSON has no NaN.
                if isinstance(value, int | float) and math.isfinite(value):
                    points["eval" if kind == "eval" else "train"].append((line["step"], value))
    except OSError as error:
        raise DamageError(f"its {METRICS} cannot be read ({error.strerror})") from None
    keys = {
        f"{kind}/{key}" for kind, found in keys_by_kind.items() for key in found - {"step", "kind", "time", "final"}
    }
    if {f"episode/{metric.key}", f"train/{metric.key}"} <= keys and metric.kinds == _KINDS:
        return _read_log(run, metric._replace(kinds=("eval", "episode")))  # The agent logs another value by that name.
    return _Logged(points, keys, lines, last_step, not_finite)


def _binned(steps: np.ndarray, returns: np.ndarray) -> Series:
    """The mean step and return in each bin, where the bins span equal numbers of steps."""
    count = min(_MAX_BINS, max(1, len(steps) // _LEAST_EPISODES_PER_BIN))
    _, bins, sizes = np.unique(
        (steps - steps[0]) * count // (steps[-1] - steps[0] + 1), return_inverse=True, return_counts=True
    )
    return Series(np.bincount(bins, steps) / sizes, np.bincount(bins, returns) / sizes)
