"""The interface between the runner and a learning algorithm, and the means to time its learning."""

import abc
import dataclasses
import weakref
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from runner.interface.state import State, snapshot
from runner.system.nest import Nest

# An array of the agent's own framework.
Tensor: TypeAlias = Any


@dataclasses.dataclass(frozen=True)
class TimeStep:
    """NumPy arrays of rows. In each row, `action` earned `reward` and led to `observation`.

    `stream` numbers the environment or player, and `mask` has the legal actions. An episode's `first` row has zero
    action and reward. Its `terminated` or `truncated` row has the true last observation. If that row never comes, the
    episode was truncated.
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
    """The actions, the next recurrent state, and a dictionary of values for videos."""

    action: Tensor
    carry: Nest
    diagnostics: Mapping[str, Tensor]


class Policy(abc.ABC):
    """The part of an agent that plays in evaluations and exports.

    Attributes:
        variables: A dictionary, list or pytree of all weights that it reads. They are restored in place. With JAX, this
            attribute is replaced.
        per_action: Dotted names of variables whose last axis (in PyTorch, the first) has an equal block for each
            action. A fork matches those to another game's actions.
    """

    variables: Any
    per_action: Collection[str] = ()

    def initial_carry(self, rows: int) -> Nest:
        """Returns the recurrent state at an episode's start, as NumPy arrays of `rows` rows."""
        return {}

    @abc.abstractmethod
    def __call__(self, observation: Nest, mask: Tensor, carry: Nest, seed: Any) -> Decision:
        """Returns a `Decision` for a batch, and changes nothing. `seed` suits your framework's random functions."""


class Agent(abc.ABC):
    """Subclass it, and name your class in `Run.agent`. The runner builds it as `cls(spec, seed)`.

    Each step calls `act`, `observe` and `learn`. Between steps, the runner saves whatever has changed.

    Attributes:
        policy: Its `Policy`.
        backend: "tensorflow" (the default), "keras", "pytorch", "jax" or "numpy".
        takes_multi_discrete_actions: If False, each combination of choices is one discrete action.
        unsaved_attributes: Names of attributes that cannot influence training, and need no saving.
    """

    policy: Policy
    backend: ClassVar[str] = "tensorflow"
    takes_multi_discrete_actions = False
    unsaved_attributes: ClassVar[tuple[str, ...]] = ()

    @abc.abstractmethod
    def act(self, step: TimeStep) -> np.ndarray:
        """Returns an action for each row. Each environment has one, unless it is in a batch and is resetting."""

    @abc.abstractmethod
    def observe(self, step: TimeStep) -> None:
        """Gets each new row once: first those that end episodes, then the others."""

    @abc.abstractmethod
    def learn(self) -> Mapping[str, float]:
        """Does any learning that is due, and returns named values to log."""

    def get_state(self) -> State:
        """Returns a `State` with what the runner cannot save by itself. It must change nothing."""
        return {}

    def set_state(self, state: State) -> None:  # noqa: B027
        """Takes that back. TensorFlow and Keras variables come as arrays."""

    def describe(self) -> str:
        """Returns a line to print at each start."""
        return ""

    def adopt_policy(self) -> None:  # noqa: B027
        """Called after `fork --weights_only`, to update copies of the weights."""

    def check_steps(self, steps: int) -> None:  # noqa: B027
        """Raise `UsageError` here if a run of this length cannot work."""


def crossed(period: int | None, before: int, after: int) -> bool:
    """Whether a multiple of `period` lies in (before, after]. None and 0 mean never.

    >>> runner.crossed(100, before=96, after=104)
    True
    """
    return bool(period and after // period > before // period)


class Overlap:
    """Runs one job at a time on a second thread, without changing a bit.

    Start and collect it at fixed steps. In between, leave alone what the job reads or writes.
    """

    # Under --debug, jobs run at once on the caller's thread.
    runs_inline = False
    _all: ClassVar["weakref.WeakSet[Overlap]"] = weakref.WeakSet()

    def __init__(self) -> None:
        Overlap._all.add(self)
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="learner")
        self._running: Future[State] | None = None
        self._result: State | None = None
        self._reading: Future[State] | None = None

    @staticmethod
    def wait_for_all() -> None:
        """For the runner, before it reads what a job may be writing. No result is handed over."""
        wait([job for each in Overlap._all for job in (each._running, each._reading) if job])

    def start(self, job: Callable[..., State], *arguments: Any) -> None:
        """Starts `job`, which returns a `State`."""
        if self._running is not None or self._result is not None:
            raise RuntimeError("Collect the last job before starting the next.")
        if self.runs_inline:
            self._result = job(*arguments)
        else:
            self._running = self._thread.submit(job, *arguments)

    def collect(self) -> State | None:
        """Waits for the job, and returns its result or None."""
        if self._reading is not None:
            self._reading.result()
        result = self.get_state()["result"]
        self._running = self._result = self._reading = None
        return result

    def get_state(self) -> State:
        """Waits for the job, and returns a `State` with its result. `collect` still gets that."""
        return {"result": self._result if self._running is None else self._running.result()}

    def set_state(self, state: State) -> None:
        """Takes that back."""
        self.collect()
        self._result = state["result"]

    def when_done(self, get_state: Callable[[], State]) -> State | Future[State]:
        """For your `get_state`: what the function will return after the job, so a save need not wait."""
        if self._running is None:
            return get_state()
        self._reading = self._thread.submit(lambda: snapshot(get_state()))
        return self._reading
