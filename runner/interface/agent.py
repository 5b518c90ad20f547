"""The interface between the runner and a learning algorithm."""

import abc
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from runner.interface.state import State
from runner.system.nest import Nest

# An array of the agent's own framework.
Tensor: TypeAlias = Any


@dataclasses.dataclass(frozen=True)
class TimeStep:
    """A batch of rows, at most one for each stream. The first axis of every array is the row.

    A row says how its stream arrived somewhere: `action` earned `reward` and led to `observation`. An episode
    opens with a `first` row, whose action and reward are zero, and closes with a `terminated` or `truncated`
    row that holds its true last observation. A first row with no closing row before it means that the
    previous episode was truncated.
    """

    stream: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    observation: Nest
    mask: np.ndarray
    first: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray

    def __len__(self) -> int:
        return len(self.stream)


class Decision(NamedTuple):
    """What a policy returns, one row for each row that it was given."""

    action: Tensor
    carry: Nest
    diagnostics: Mapping[str, Tensor]


class Policy(abc.ABC):
    """The part of an agent that plays. The runner saves and restores its variables, apart from the rest.

    Attributes:
        variables: Every weight and normalizer that `__call__` reads: a dictionary, a list or a pytree of them.
            They are restored in place, but for JAX's arrays, for which this attribute is set to a new tree.
        per_action: The dotted names of the variables whose last axis (in PyTorch, the first) is one equal block for
            each discrete action. `fork --weights_only` moves these blocks by the meaning of their action.
    """

    variables: Any
    per_action: Collection[str] = ()

    def initial_carry(self, rows: int) -> Nest:
        """The recurrent state at the start of an episode, as NumPy arrays of `rows` rows."""
        return {}

    @abc.abstractmethod
    def __call__(self, observation: Nest, mask: Tensor, carry: Nest, seed: Any) -> Decision:
        """Changes nothing. In TensorFlow it is traced and compiled by XLA, and in other frameworks called as it is.

        `seed` is what the framework's random functions take: two integers for `tf.random.stateless_*`, a JAX key,
        a Keras `SeedGenerator`, or a PyTorch or NumPy `Generator`.
        """


class Agent(abc.ABC):
    """A learning algorithm. `Run.agent` names the class, and the runner calls it as `cls(spec, seed)`.

    For each step of the environments the runner calls `act`, then `observe` with the rows that close episodes
    if there are any, `observe` with the rows that wait for an action, and `learn`. It saves only between such
    steps, and finds by itself what has changed in the agent, in the objects that it holds and in the user's modules.

    Attributes:
        backend: The framework that it is written in: "tensorflow", "keras", "pytorch", "jax" or "numpy".
        takes_multi_discrete_actions: If not, it sees several choices at once as one choice among their combinations.
        unsaved_attributes: The names of those that need no saving, since they cannot influence training.
    """

    policy: Policy
    backend: ClassVar[str] = "tensorflow"
    takes_multi_discrete_actions = False
    unsaved_attributes: ClassVar[tuple[str, ...]] = ()

    @abc.abstractmethod
    def act(self, step: TimeStep) -> np.ndarray:
        """Chooses an action for each of the rows last observed, of which every environment has one."""

    @abc.abstractmethod
    def observe(self, step: TimeStep) -> None:
        """Takes in new rows. Every row is observed exactly once."""

    @abc.abstractmethod
    def learn(self) -> Mapping[str, float]:
        """Does whatever learning is due, and returns named values to log."""

    def get_state(self) -> State:
        """Only for state that the runner cannot save by itself, such as a native library's. It must change nothing."""
        return {}

    def set_state(self, state: State) -> None:  # noqa: B027
        """Takes back what `get_state` gave, with NumPy arrays in place of TensorFlow's and Keras's variables."""

    def describe(self) -> str:
        """A line to print at each start, such as what the network makes of the observation."""
        return ""

    def adopt_policy(self) -> None:  # noqa: B027
        """Called when a new run's policy was given another run's weights. Update any copies of them here."""

    def check_steps(self, steps: int) -> None:  # noqa: B027
        """Raises UsageError if a run of this length would outlast one of the agent's schedules, or outgrow memory."""
