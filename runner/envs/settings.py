"""The gin parameters of environments."""

import dataclasses
from collections.abc import Callable
from typing import Any

import gin

from runner.system.errors import require, require_positive
from runner.system.text import parse_duration

_MAX_IN_A_BATCH, MAX_SEPARATE = 2**20, 2**16
MANY_COPIES = 64  # From here on, a run logs less.


@gin.configurable(module="runner")
@dataclasses.dataclass(frozen=True)
class Environment:
    id: str = ""
    count: int = 1
    batched: bool = False  # Picks the vector form of an id that has both.
    frame_stack: int | None = None  # None: 4 for Atari, otherwise 1.
    max_episode_steps: int | None = None  # None: the environment's own limit; 108,000 frames for Atari.
    kwargs: dict[str, Any] | None = None
    wrappers: tuple[Callable[..., Any], ...] = ()
    channels_first: bool | None = None  # None: judged by the shape.
    reseed_after_steps: int | None = None  # None: reseed only where that cannot alter the task.
    # The version of how environments are played and read. A run keeps the one that it began with: see `migration`.
    revision: int = 3
    in_workers: bool = False
    worker_timeout: str = "5m"
    log_info: tuple[str, ...] = ()

    harmless_parameters = ("in_workers", "worker_timeout", "log_info")

    def __post_init__(self) -> None:
        require_positive(self, "count", "frame_stack", "max_episode_steps", "reseed_after_steps")
        require(
            self.count <= _MAX_IN_A_BATCH, f"Environment.count may be at most {_MAX_IN_A_BATCH:,}, not {self.count:,}."
        )
        require(self.revision in (1, 2, 3), f"Environment.revision must be 1, 2 or 3, not {self.revision}.")
        for key in self.log_info:
            require(key.strip(), "Environment.log_info has an empty key. Name a key of the environment's info.")

    @property
    def worker_timeout_seconds(self) -> float:
        return parse_duration(self.worker_timeout, "Environment.worker_timeout")


@gin.configurable(module="runner")
@dataclasses.dataclass(frozen=True)
class Atari:
    """The Atari protocol. The default is the sticky-action protocol of Machado et al. (2018), as Dopamine runs it."""

    sticky_actions: bool = True  # An id with a version suffix overrides this.
    noop_max: int = 0
    fire_on_reset: bool = False
    terminal_on_life_loss: bool = False
    full_action_space: bool = False
    frame_skip: int = 4
    screen_size: int = 84

    def __post_init__(self) -> None:
        require_positive(self, "frame_skip", "screen_size")
        require(self.noop_max >= 0, f"Atari.noop_max must be 0 or more, not {self.noop_max}.")
