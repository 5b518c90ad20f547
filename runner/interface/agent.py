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


def crossed(period: int | None, before: int, after: int) -> bool:
    """Whether a multiple of `period` lies in (before, after]. None and 0 mean never."""
    return bool(period and after // period > before // period)


class Overlap:
    """Runs one job at a time on a second thread.

    The caller decides in steps when to `start` and when to `collect`, and in between leaves alone whatever
    the job reads or writes. How fast either thread runs then changes no bit.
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
        """Starts `job`, which returns a state tree."""
        if self._running is not None or self._result is not None:
            raise RuntimeError("Collect the last job before starting the next.")
        if self.runs_inline:
            self._result = job(*arguments)
        else:
            self._running = self._thread.submit(job, *arguments)

    def collect(self) -> State | None:
        """Waits for the job and hands over its result, or None if there is no job."""
        if self._reading is not None:
            self._reading.result()
        result = self.get_state()["result"]
        self._running = self._result = self._reading = None
        return result

    def get_state(self) -> State:
        """Waits for the job. Its result stays here until `collect`, so saving publishes nothing early."""
        return {"result": self._result if self._running is None else self._running.result()}

    def set_state(self, state: State) -> None:
        self.collect()
        self._result = state["result"]

    def when_done(self, get_state: Callable[[], State]) -> State | Future[State]:
        """For a state tree: what `get_state` will give once the job is done. A save then need not wait for it."""
        if self._running is None:
            return get_state()
        self._reading = self._thread.submit(lambda: snapshot(get_state()))
        return self._reading
