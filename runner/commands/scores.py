"""What a run's score is, and which task each line of its log was played on. `status` and `report` share this."""

import datetime
import functools
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from runner.fingerprint.tasks import CUT, Task, log_key, task_of

# So that the end of a long log is enough for its score.
MAX_SCORED_EPISODES = 1000
_ATARI_STEPS = 27_000

Line = Mapping[str, Any]


class Score(NamedTuple):
    """`cut` counts the episodes that were cut before their end. None: some may have been, which was not logged."""

    source: str
    value: float
    step: int
    task: Task
    cut: int | None

    def as_json(self) -> dict[str, Any]:
        return {"source": self.source, **self.task.as_json(), "step": self.step, "score": self.value, CUT: self.cut}


def sources_in(line: Line) -> list[str]:
    if line["kind"] != "eval":
        return ["train"]
    return ["eval", *(key.partition("/")[0] for key in line if key.endswith("/return_std"))]


def training_score(points: Sequence[tuple[int, float]], end: int) -> float:
    """The mean of the values in the last tenth of the steps. `points` are steps and values, the oldest first."""
    since = min(0.9 * end, points[-1][0])
    return statistics.fmean(value for step, value in points[-MAX_SCORED_EPISODES:] if step >= since)


def cut_in_words(cut: int | None) -> str:
    return (
        "episodes may have been cut" if cut is None else f"{cut:,} of the episodes {'was' if cut == 1 else 'were'} cut"
    )


class _Stretch:
    """The part of a run from one resume on, or from the start if `resume` is None."""

    def __init__(self, resume: Mapping[str, Any] | None, values: dict[str, Any], customized: set[str]) -> None:
        self._resume, self.values = resume, values
        self.task = functools.cache(lambda source: task_of(source, values, customized))

    def has_begun_by(self, line: Line) -> bool:
        if self._resume is None:
            return True
        if line["step"] != self._resume["step"] or line["kind"] != "eval":
            return bool(line["step"] > self._resume["step"])
        if "was_scored" in self._resume:
            return not self._resume["was_scored"]
        return bool(line.get("time", 0) >= datetime.datetime.fromisoformat(self._resume["time"]).timestamp())


class Timeline:
    """Follows a run's config back through the differences that its resumes noted. The arguments are its record's."""

    def __init__(self, values: dict[str, Any], customized: Sequence[str], history: Sequence[Mapping[str, Any]]) -> None:
        self._newest_first, bound = [], set(customized)
        for event in reversed(history):
            saved = {each["key"]: each["saved"] for each in event.get("differences", ())}
            if event["event"] == "resume" and any(key.startswith(("config.", "env.", "packages.")) for key in saved):
                self._newest_first.append(_Stretch(event, values, bound))
                values, bound = values | saved, bound | saved.keys()
        self._newest_first.append(_Stretch(None, values, bound))

    def task(self, source: str, line: Line) -> Task:
        return self._stretch(line).task(source)

    def cut(self, source: str, line: Line) -> int | None:
        """As in `Score`, for the line of an evaluation."""
        if source != "eval" or CUT in line:
            return line.get(log_key(source, CUT), 0)
        return _cut_unlogged(line.get("length") or 0, self._stretch(line).values)

    def _stretch(self, line: Line) -> _Stretch:
        for stretch in self._newest_first:
            if stretch.has_begun_by(line):
                break
        return stretch


def _cut_unlogged(mean_length: float, values: Mapping[str, Any]) -> int | None:
    """Before version 0.5 there was always a limit, and only the mean length tells whether episodes ran into it."""
    limit, episodes = (values.get(f"config.Evaluation.{name}") for name in ("max_episode_steps", "episodes"))
    if not limit or not episodes or mean_length * episodes < limit:
        return 0
    from runner.fingerprint.verdict import is_from_before  # It loads Gymnasium, which `status` can do without.

    registered = None if values.get("config.Evaluation.id") else values.get("env.time_limit")
    own = values.get("config.Environment.max_episode_steps") or (_ATARI_STEPS if "env.rom" in values else registered)
    if not is_from_before("0.5", values) or (own and own <= limit):
        return 0
    return episodes if mean_length >= limit else None
