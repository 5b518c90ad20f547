"""Names the task that a score was played on, from the values of a fingerprint.

A score's source is "train", "eval", or the name of one of the run's named evaluation tasks.
"""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from runner.config.settings import HELD_OUT
from runner.system import secrets

# In the log, how many of an evaluation's episodes were cut before their end. It is left out where none was.
CUT = "cut_episodes"
SUCCESS = "is_success"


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
