"""What an environment shows and accepts. Agents are built from these."""

import dataclasses
import math
from typing import ClassVar

import numpy as np

from runner.nest import Nest


@dataclasses.dataclass(frozen=True)
class ArraySpec:
    """One array of one row.

    Attributes:
        categories: If set, each element is an integer from 0 up to this, exclusive.
        frames: The last axis joins this many successive frames, oldest first, with zeros where the episode
            had not begun.
    """

    shape: tuple[int, ...]
    dtype: str
    categories: int | None = None
    frames: int = 1

    @property
    def is_image(self) -> bool:
        return self.dtype == "uint8" and len(self.shape) == 3

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def frame(self) -> "ArraySpec":
        """The spec of one frame of the stack."""
        if self.frames == 1:
            return self
        return ArraySpec((*self.shape[:-1], self.shape[-1] // self.frames), self.dtype)

    def stacked(self, frames: int) -> "ArraySpec":
        """This spec with `frames` frames. Categories are not stacked, since 0 is no padding for them."""
        if frames == 1 or self.categories:
            return self
        return ArraySpec((*self.shape[:-1], self.shape[-1] * frames), self.dtype, frames=frames)

    def __str__(self) -> str:
        categories = f" of {self.categories} categories" if self.categories else ""
        frames = f" in {self.frames} frames" if self.frames > 1 else ""
        return f"{self.dtype}{list(self.shape)}{categories}{frames}"


@dataclasses.dataclass(frozen=True)
class DiscreteActions:
    """One of `count` actions. Where the environment gives no meanings, they are "0", "1" and so on."""

    meanings: tuple[str, ...]
    shape: ClassVar[tuple[int, ...]] = ()
    dtype: ClassVar[str] = "int32"

    @property
    def count(self) -> int:
        return len(self.meanings)


@dataclasses.dataclass(frozen=True)
class ContinuousActions:
    """A vector. It is clipped to the bounds on its way to the environment; agents see it unclipped."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    dtype: ClassVar[str] = "float32"

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.low),)


@dataclasses.dataclass(frozen=True)
class EnvSpec:
    """The environments of a run, as an agent sees them.

    Attributes:
        observation: An ArraySpec, or dictionaries of them.
        envs: The environments that step together, and so the rows in each call of `Agent.act`.
        seats: The players in each environment. Seat `s` of environment `e` is stream `e * seats + s`.
    """

    observation: Nest
    actions: DiscreteActions | ContinuousActions
    envs: int = 1
    seats: int = 1

    @property
    def streams(self) -> int:
        return self.envs * self.seats

    @property
    def mask(self) -> ArraySpec:
        """The legal-action mask, which is empty for continuous actions."""
        return ArraySpec((self.actions.count if isinstance(self.actions, DiscreteActions) else 0,), "bool")
