"""Reads one run's returns and settings from its log and its newest manifest."""

import contextlib
import dataclasses
import math
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from runner.storage.checkpoint import catalog
from runner.storage.checkpoint.manifest import Record
from runner.storage.metrics_reader import read_lines
from runner.storage.run_folder import METRICS
from runner.system.errors import DamageError

Source: TypeAlias = Literal["eval", "train"]

_SOURCE_BY_KIND: dict[str, Source] = {"eval": "eval", "episode": "train"}
_MAX_BINS = 50
_LEAST_EPISODES_PER_BIN = 5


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
    """

    path: Path
    record: Record
    curves: dict[Source, Series]
    scores: dict[Source, float]
    scored_at: dict[Source, int]
    reached: int
    lost_lines: int
    not_finite: int = 0

    @property
    def task(self) -> str:
        return str(self.record.fingerprint.get("env.id"))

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


def read_run(path: Path, until: int | None) -> RunLog:
    """Takes no lock, and ignores what was logged after the step `until`. Raises DamageError if it cannot be read."""
    checkpoints = catalog.readable(path)
    if not checkpoints:
        raise DamageError("it has no checkpoint with an intact manifest")
    record = checkpoints[0].record
    logged, lines, last_step, not_finite = _read_log(path)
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
            scored_at[source] = asked_for(int(steps[-1]), _parameter(record, "Evaluation.every"))
        else:
            curves[source] = _binned(steps, returns)
            scores[source] = float(returns[steps >= min(0.9 * end, steps[-1])].mean())
            scored_at[source] = asked_for(end, until or _parameter(record, "Run.steps"))
    lost_lines = max(0, record.bookkeeping.get("log_lines", 0) - lines)
    return RunLog(path, record, curves, scores, scored_at, reached, lost_lines, not_finite)


def _parameter(record: Record, name: str) -> Any:
    return record.fingerprint.get(f"config.{name}")


def _read_log(run: Path) -> tuple[dict[Source, list[tuple[int, float]]], int, int, int]:
    """The steps and returns of each source, the number of lines, the last step, and how many returns are left out."""
    logged: dict[Source, list[tuple[int, float]]] = {"eval": [], "train": []}
    lines = last_step = not_finite = 0
    try:
        for line in read_lines(run):
            lines, last_step = lines + 1, max(last_step, line["step"])
            # A return that was not finite is null.
            not_finite += line["kind"] in _SOURCE_BY_KIND and line.get("return", 0) is None
            with contextlib.suppress(KeyError, TypeError):
                if math.isfinite(line["return"]):
                    logged[_SOURCE_BY_KIND[line["kind"]]].append((line["step"], line["return"]))
    except OSError as error:
        raise DamageError(f"its {METRICS} cannot be read ({error.strerror})") from None
    return logged, lines, last_step, not_finite


def _binned(steps: np.ndarray, returns: np.ndarray) -> Series:
    """The mean step and return in each bin, where the bins span equal numbers of steps."""
    count = min(_MAX_BINS, max(1, len(steps) // _LEAST_EPISODES_PER_BIN))
    _, bins, sizes = np.unique(
        (steps - steps[0]) * count // (steps[-1] - steps[0] + 1), return_inverse=True, return_counts=True
    )
    return Series(np.bincount(bins, steps) / sizes, np.bincount(bins, returns) / sizes)
