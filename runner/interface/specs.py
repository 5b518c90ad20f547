"""What an environment shows and accepts. Agents are built from these."""

import dataclasses
import itertools
import math
import re
from typing import ClassVar, NamedTuple, TypeAlias

import numpy as np

from runner.system.nest import Nest


@dataclasses.dataclass(frozen=True)
class ArraySpec:
    """One array of one row.

    Attributes:
        categories: If set, each element is an integer below this.
        frames: The last axis joins this many frames, oldest first, with zeros before the episode's start.
        is_flat: It is no image, whatever its shape.
    """

    shape: tuple[int, ...]
    dtype: str
    categories: int | None = None
    frames: int = 1
    is_flat: bool = False

    @property
    def image_shape(self) -> tuple[int, ...] | None:
        """Height, width and channels, or None if it cannot be convolved."""
        if self.categories or self.is_flat or len(self.shape) not in (2, 3):
            return None
        return self.shape if len(self.shape) == 3 else (*self.frame.shape, self.frames)

    @property
    def is_image(self) -> bool:
        """Whether it holds pixels from 0 to 255."""
        return self.dtype == "uint8" and len(self.shape) == 3

    @property
    def nbytes(self) -> int:
        """Its size in bytes."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def frame(self) -> "ArraySpec":
        """The spec of one frame."""
        if self.frames == 1:
            return self
        return dataclasses.replace(self, shape=(*self.shape[:-1], self.shape[-1] // self.frames), frames=1)

    def stacked(self, frames: int) -> "ArraySpec":
        """The spec of a stack of it. Categories are never stacked."""
        if frames == 1 or self.categories:
            return self
        return dataclasses.replace(self, shape=(*self.shape[:-1], self.shape[-1] * frames), frames=frames)

    def __str__(self) -> str:
        categories = f" of {self.categories} categories" if self.categories else ""
        frames = f" in {self.frames} frames" if self.frames > 1 else ""
        return f"{self.dtype}{list(self.shape)}{categories}{frames}"

    @classmethod
    def parse(cls, text: str) -> "ArraySpec":
        """For the runner: from its `str`, which is what a fingerprint holds."""
        found = re.fullmatch(r"(\w+)\[(.*)\](?: of (\d+) categories)?(?: in (\d+) frames)?", text)
        assert found, text
        shape = tuple(map(int, re.findall(r"\d+", found[2])))
        return cls(shape, found[1], int(found[3]) if found[3] else None, int(found[4] or 1))


class Layout(NamedTuple):
    """How an environment gives an array, before the runner brings it to its ArraySpec.

    Attributes:
        axes: The transposition that puts an image's channels last, if it needs one.
        start: The number of the first category, or one for each element.
    """

    shape: tuple[int, ...]
    dtype: str
    axes: tuple[int, ...] | None = None
    start: int | np.ndarray = 0


@dataclasses.dataclass(frozen=True)
class MultiDiscreteActions:
    """Several choices at once. Choice `i` is an integer below `counts[i]`.

    The runner adds `start`, and gives them to the environment in `env_shape`.
    """

    counts: tuple[int, ...]
    start: tuple[int, ...]
    env_shape: tuple[int, ...]
    dtype: ClassVar[str] = "int32"

    @property
    def shape(self) -> tuple[int, ...]:
        """That of one action."""
        return (len(self.counts),)

    @property
    def mask_size(self) -> int:
        """A mask has the options of all choices, in order."""
        return sum(self.counts)

    @property
    def offsets(self) -> np.ndarray:
        """Where each choice begins in a mask."""
        return np.cumsum((0, *self.counts[:-1]), dtype=np.int32)

    def combinations(self) -> np.ndarray:
        """Every action, one in each row. The last choice varies fastest."""
        return np.array(list(itertools.product(*map(range, self.counts))), np.int32)


@dataclasses.dataclass(frozen=True)
class DiscreteActions:
    """An action is an integer below `count`, and `meanings` names each.

    The runner adds `start` for the environment. If `choices` is set, the actions are their combinations.
    """

    meanings: tuple[str, ...]
    start: int = 0
    choices: MultiDiscreteActions | None = None
    shape: ClassVar[tuple[int, ...]] = ()
    dtype: ClassVar[str] = "int32"

    @property
    def count(self) -> int:
        """The number of actions."""
        return len(self.meanings)

    @property
    def mask_size(self) -> int:
        """The length of a mask, which is also `count`."""
        return self.count


@dataclasses.dataclass(frozen=True)
class ContinuousActions:
    """An action is a float32 vector from `low` to `high`.

    For the environment, the runner clips it, gives it `env_shape`, and rounds it if `is_whole`. `observe` gets it
    unchanged.

    >>> actions = runner.ContinuousActions(low=(-2.0,), high=(2.0,))
    >>> np.random.default_rng(0).uniform(actions.low, actions.high, (8, *actions.shape)).shape
    (8, 1)
    """

    low: tuple[float, ...]
    high: tuple[float, ...]
    env_shape: tuple[int, ...] | None = None
    is_whole: bool = False
    dtype: ClassVar[str] = "float32"
    mask_size: ClassVar[int] = 0

    @property
    def shape(self) -> tuple[int, ...]:
        """That of one action."""
        return (len(self.low),)


Actions: TypeAlias = DiscreteActions | MultiDiscreteActions | ContinuousActions


@dataclasses.dataclass(frozen=True)
class EnvSpec:
    """The environments of a run, as an agent sees them.

    Attributes:
        observation: An `ArraySpec`, or dictionaries of them.
        envs: How many environments step together.
        seats: The players in each. Seat `s` of environment `e` is stream `e * seats + s`.
        layouts: For the runner: by the dotted name of an observation's array, how the environment gives it.
    """

    observation: Nest
    actions: Actions
    envs: int = 1
    seats: int = 1
    layouts: dict[str, Layout] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    @property
    def streams(self) -> int:
        """`envs * seats`."""
        return self.envs * self.seats

    @property
    def mask(self) -> ArraySpec:
        """The `ArraySpec` of the legal actions."""
        return ArraySpec((self.actions.mask_size,), "bool")
