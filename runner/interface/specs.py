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
        categories: If set, each element is an integer from 0 up to this, exclusive.
        frames: The last axis joins this many successive frames, oldest first, with zeros where the episode
            had not begun.
        is_flat: It is no image, whatever its shape.
    """

    shape: tuple[int, ...]
    dtype: str
    categories: int | None = None
    frames: int = 1
    is_flat: bool = False

    @property
    def image_shape(self) -> tuple[int, ...] | None:
        """Height, width and channels, if it can be convolved. With two axes, each frame is one channel."""
        if self.categories or self.is_flat or len(self.shape) not in (2, 3):
            return None
        return self.shape if len(self.shape) == 3 else (*self.frame.shape, self.frames)

    @property
    def is_image(self) -> bool:
        """Whether it holds pixels from 0 to 255."""
        return self.dtype == "uint8" and len(self.shape) == 3

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def frame(self) -> "ArraySpec":
        """The spec of one frame of the stack."""
        if self.frames == 1:
            return self
        return dataclasses.replace(self, shape=(*self.shape[:-1], self.shape[-1] // self.frames), frames=1)

    def stacked(self, frames: int) -> "ArraySpec":
        """This spec with `frames` frames. Categories are not stacked, since 0 is no padding for them."""
        if frames == 1 or self.categories:
            return self
        return dataclasses.replace(self, shape=(*self.shape[:-1], self.shape[-1] * frames), frames=frames)

    def __str__(self) -> str:
        categories = f" of {self.categories} categories" if self.categories else ""
        frames = f" in {self.frames} frames" if self.frames > 1 else ""
        return f"{self.dtype}{list(self.shape)}{categories}{frames}"

    @classmethod
    def parse(cls, text: str) -> "ArraySpec":
        """From its `str`, which is what a fingerprint holds."""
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
    """Several choices at once: choice `i` goes from 0 up to `counts[i]`, exclusive.

    The environment takes them in `env_shape`, and numbers each from its entry in `start`.
    """

    counts: tuple[int, ...]
    start: tuple[int, ...]
    env_shape: tuple[int, ...]
    dtype: ClassVar[str] = "int32"

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.counts),)

    @property
    def mask_size(self) -> int:
        """A mask holds the options of the first choice, then those of the second, and so on."""
        return sum(self.counts)

    @property
    def offsets(self) -> np.ndarray:
        """Where each choice begins in a mask."""
        return np.cumsum((0, *self.counts[:-1]), dtype=np.int32)

    def combinations(self) -> np.ndarray:
        """Every action, as [combination, choice]. The last choice varies fastest."""
        return np.array(list(itertools.product(*map(range, self.counts))), np.int32)


@dataclasses.dataclass(frozen=True)
class DiscreteActions:
    """One of `count` actions. Where the environment gives no meanings, they are "0", "1" and so on.

    Attributes:
        start: The environment's number for action 0.
        choices: If set, the actions are the combinations of these, which are what the environment takes.
    """

    meanings: tuple[str, ...]
    start: int = 0
    choices: MultiDiscreteActions | None = None
    shape: ClassVar[tuple[int, ...]] = ()
    dtype: ClassVar[str] = "int32"

    @property
    def count(self) -> int:
        return len(self.meanings)

    @property
    def mask_size(self) -> int:
        return self.count


@dataclasses.dataclass(frozen=True)
class ContinuousActions:
    """A vector. It is clipped to the bounds on its way to the environment; agents see it unclipped.

    Attributes:
        env_shape: The shape in which the environment takes it, if that is no vector.
        is_whole: The environment takes whole numbers, so the vector is rounded on its way too.
    """

    low: tuple[float, ...]
    high: tuple[float, ...]
    env_shape: tuple[int, ...] | None = None
    is_whole: bool = False
    dtype: ClassVar[str] = "float32"
    mask_size: ClassVar[int] = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.low),)


Actions: TypeAlias = DiscreteActions | MultiDiscreteActions | ContinuousActions


@dataclasses.dataclass(frozen=True)
class EnvSpec:
    """The environments of a run, as an agent sees them.

    Attributes:
        observation: An ArraySpec, or dictionaries of them.
        envs: The environments that step together, and so the rows in each call of `Agent.act`.
        seats: The players in each environment. Seat `s` of environment `e` is stream `e * seats + s`.
        layouts: For the runner: by the dotted name of an observation's array, how the environment gives it.
    """

    observation: Nest
    actions: Actions
    envs: int = 1
    seats: int = 1
    layouts: dict[str, Layout] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    @property
    def streams(self) -> int:
        return self.envs * self.seats

    @property
    def mask(self) -> ArraySpec:
        """The legal-action mask, which is empty for continuous actions."""
        return ArraySpec((self.actions.mask_size,), "bool")
