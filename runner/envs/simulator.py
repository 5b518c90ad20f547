"""What the runner needs from a family of environments."""

import abc
from typing import Any, NamedTuple

import numpy as np

from runner.nest import Nest
from runner.specs import EnvSpec


class Row(NamedTuple):
    """One row of a TimeStep. A mask of None allows every action."""

    observation: Nest
    reward: float = 0.0
    first: bool = False
    terminated: bool = False
    truncated: bool = False
    mask: np.ndarray | None = None
    seat: int = 0
    action: Any = None


class Outcome(NamedTuple):
    """What one action caused.

    Unless the episode is `over`, the last row waits for an action. Every other row closes its seat's episode,
    which a lost life can do while the game goes on.
    """

    rows: list[Row]
    score: float
    over: bool


class Screen(NamedTuple):
    """What a person would see: RGB pixels [height, width, 3] or lines of text, and the pace of real play."""

    picture: np.ndarray | str
    steps_per_second: float


class Simulator(abc.ABC):
    """One environment, with unstacked frames. `send` and `receive` are apart so that many can step at once."""

    spec: EnvSpec

    @abc.abstractmethod
    def start(self, seed: int) -> Row:
        """Begins an episode that owes nothing to the past: what follows depends on seed and actions alone."""

    @abc.abstractmethod
    def reset(self) -> Row:
        """Begins the next episode."""

    @abc.abstractmethod
    def send(self, action: np.ndarray) -> None: ...

    @abc.abstractmethod
    def receive(self) -> Outcome: ...

    def screen(self) -> Screen | None:
        """None if it cannot draw. Drawing may cost time, so it need only work from the `start` after the first call."""
        return None

    @abc.abstractmethod
    def close(self) -> None: ...


class Family(abc.ABC):
    """An environment id, resolved.

    Attributes:
        protocol: What is played and how, in a line for people.
        facts: What identifies it, for the fingerprint.
        modules: The Python modules that define it, known once one simulator was made.
    """

    protocol: str
    facts: dict[str, Any]
    frame_stack: int
    modules: tuple[str, ...] = ()

    @abc.abstractmethod
    def make(self) -> Simulator: ...
