"""Tells from fingerprints which task each line of a log was played on, and what a run has scored there.

The source of a score is "train", "eval", or the name of one of the named evaluation tasks.
"""

import dataclasses
import datetime
import functools
import statistics
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from runner.config.settings import HELD_OUT
from runner.system import secrets


@dataclasses.dataclass(frozen=True)
class Task:
    """Each wrapper has the arguments that were bound for it, as in "Noise(scale=0.3)"."""

    id: str
    kwargs: dict[str, Any] = dataclasses.field(hash=False)
    wrappers: tuple[str, ...]

    def __str__(self) -> str:
        return _call(self.id, self.kwargs) + (f" with {', '.join(self.wrappers)}" if self.wrappers else "")

    def as_json(self) -> dict[str, Any]:
        return {"task": self.id, "kwargs": self.kwargs, "wrappers": list(self.wrappers)}


# In the log, how many of an evaluation's episodes were cut before their end. It is left out where none was.
CUT = "cut_episodes"
SUCCESS = "is_success"

# So that the end of a long log is enough for its score.
MAX_SCORED_EPISODES = 1000
_ATARI_STEPS = 27_000

Line = Mapping[str, Any]


def task_of(source: str, values: Mapping[str, Any], customized: Collection[str]) -> Task:
    """`values` and `customized` are those of a fingerprint."""
    scope = "" if source == "eval" else f"{source}/"
    training = (values.get("env.id"), *(values.get(f"config.Environment.{name}") for name in HELD_OUT[1:]))
    own = (None if source == "train" else values.get(f"config.{scope}Evaluation.{name}") for name in HELD_OUT)
    env_id, kwargs, wrappers = (usual if each is None else each for each, usual in zip(own, training, strict=True))

    # Either may be a call that makes them, as in `Environment.kwargs = @make_kwargs()`.
    kwargs = {"kwargs": kwargs} if isinstance(kwargs, str) else kwargs
    wrappers = [wrappers] if isinstance(wrappers, str) else wrappers

    def with_arguments(reference: str) -> str:
        prefix = f"config.{reference.removeprefix('@').removesuffix('()')}."
        bound = {key.removeprefix(prefix): values.get(key) for key in customized if key.startswith(prefix)}
        name = prefix.removesuffix(".").rpartition(".")[2].rpartition("/")[2]
        return _call(name, secrets.hidden({key: value for key, value in bound.items() if value is not None}))

    kwargs = secrets.hidden(kwargs or {})  # The fingerprint of a run from before version 0.5 may hold secrets.
    return Task(str(env_id).rpartition(":")[2], kwargs, tuple(map(with_arguments, wrappers or ())))


def title_of(source: str) -> str:
    return {"train": "Training", "eval": "Evaluation"}.get(source, f"Evaluation '{source}'")


def played_in(source: str, task: Task) -> str:
    title = title_of(source)
    return f"{title[0].lower()}{title[1:]} on {task}"


def log_key(source: str, key: str) -> str:
    """A named task's values share the line of their evaluation, under keys such as "hard/return".

    Its bindings are spelt in the same way.
    """
    return key if source in ("train", "eval") else f"{source}/{key}"


def _call(name: str, arguments: Mapping[str, Any]) -> str:
    listed = ", ".join(f"{key}={arguments[key]!r}" for key in sorted(arguments))
    return f"{name}({listed})" if listed else name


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
