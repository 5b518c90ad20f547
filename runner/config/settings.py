"""The runner's own gin parameters. Steps are agent steps, summed over the environments.

A configurable lists in `harmless_parameters` those that cannot influence training, and so may change on resume.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

import gin

from runner.interface.agent import Agent
from runner.interface.specs import EnvSpec
from runner.system.errors import require, require_positive
from runner.system.text import parse_duration

HELD_OUT = ("id", "kwargs", "wrappers")
_KINDS_OF_LINE = ("train", "eval", "episode")


@gin.configurable(module="runner")
@dataclasses.dataclass(frozen=True)
class Run:
    agent: Callable[[EnvSpec, int], Agent] | None = None
    seed: int = 0
    steps: int = 100_000
    log_every: int = 1000
    stop_at_return: float | None = None
    callbacks: tuple[Callable[..., Any], ...] = ()
    name: str | None = None  # For reports and trackers. None: that of the config files.

    harmless_parameters = ("steps", "log_every", "stop_at_return", "callbacks", "name")

    def __post_init__(self) -> None:
        require_positive(self, "log_every")
        require(self.steps >= 0, f"Run.steps (--steps) must be 0 or more, not {self.steps}.")
        require(self.seed >= 0, f"Run.seed (--seed) must be 0 or more, not {self.seed}.")
        require(self.name is None or self.name.strip(), "Run.name is empty. Give a name, or leave it unset.")
        if self.stop_at_return is not None:
            require(math.isfinite(self.stop_at_return), "Run.stop_at_return must be a finite number, or None.")
            require(
                Evaluation().every,
                "Run.stop_at_return looks at evaluations, but there are none. Bind Evaluation.every too.",
            )


@gin.configurable(module="runner")
@dataclasses.dataclass(frozen=True)
class Evaluation:
    every: int | None = None
    episodes: int = 10
    max_episode_steps: int | None = None  # None: whole episodes, with a guard against one that never ends.
    # None: as in training.
    id: str | None = None
    kwargs: dict[str, Any] | None = None
    wrappers: tuple[Callable[..., Any], ...] | None = None

    harmless_parameters = ("every", "episodes", "max_episode_steps", "id", "kwargs", "wrappers")

    def __post_init__(self) -> None:
        require_positive(self, "episodes", "max_episode_steps")
        require((self.every or 0) >= 0, "Evaluation.every must be a number of steps, or None for never.")
        require(self.id != "", "Evaluation.id (--env) is empty. Name an environment, or leave it unset.")

    @property
    def held_out(self) -> dict[str, Any]:
        """The parameters of `Environment` that evaluations replace."""
        return {name: getattr(self, name) for name in HELD_OUT if getattr(self, name) is not None}


def evaluations(bound_keys: Iterable[str]) -> dict[str, Evaluation]:
    """The usual one as "eval", and a named task for each scope, such as "hard" for `hard/Evaluation.id`."""
    found = {"eval": Evaluation()}
    for key in sorted(bound_keys):
        if scoped := re.fullmatch(r"(.+)/Evaluation\.(\w+)", key):
            name, parameter = scoped.groups()
            require(
                "/" not in name and name not in _KINDS_OF_LINE,
                f"{key}: an evaluation task cannot be called {name}. Choose one word, other than train, eval and "
                "episode.",
            )
            require(parameter != "every", f"{key}: all tasks are played together. Bind Evaluation.every.")
            with gin.config_scope(name):
                found[name] = Evaluation()
    return found


@gin.configurable(module="runner")
@dataclasses.dataclass(frozen=True)
class Checkpoints:
    every: int | str = "5m"
    keep: int = 3
    milestone_every: int | None = 1_000_000

    harmless_parameters = ("every", "keep", "milestone_every")

    def __post_init__(self) -> None:
        require_positive(self, "keep", "milestone_every")
        if self.every_seconds is None:
            require_positive(self, "every")

    @property
    def every_steps(self) -> int | None:
        return self.every if isinstance(self.every, int) else None

    @functools.cached_property
    def every_seconds(self) -> float | None:
        if isinstance(self.every, int):
            return None
        return parse_duration(self.every, "Checkpoints.every (--checkpoint_every)")


@gin.configurable(module="runner")
@dataclasses.dataclass(frozen=True)
class Numerics:
    """Choices that change how results are rounded, and so belong to the run and not to the machine."""

    intra_op_threads: int = 1
    onednn: bool = True
    tensor_float_32: bool = False
    portable: bool = False

    def __post_init__(self) -> None:
        require_positive(self, "intra_op_threads")
