"""What the runner needs from a family of environments, and which families need a package of their own."""

import abc
import sys
from collections.abc import Callable, Container, Mapping
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np

from runner.interface.specs import EnvSpec
from runner.interface.state import State
from runner.system.errors import UsageError, missing_module, needs_package
from runner.system.nest import Nest
from runner.system.project import owner_of_module
from runner.walk.held import Held
from runner.walk.putting_back import Losses

# Reseeding Atari costs as much as 200 steps, and a resume replays every step since the last restore point.
STEPS_BETWEEN_RESTORE_POINTS = 2000

# The runner is tested with these, and a version number stands for their code.
_KNOWN_PACKAGES = ("gymnasium", "gym", "ale_py", "envpool", "vizdoom", "pyspiel", "open_spiel")

RestorePointKind: TypeAlias = Literal["seed", "reset", "state"]
ShortcutKind: TypeAlias = Literal["at_resets", "in_mid_episode"]
BuiltBy: TypeAlias = Literal["plain", "arguments", "user"]
Statistics: TypeAlias = Mapping[str, np.ndarray]  # The running statistics of normalizing wrappers, by name.


class Row(NamedTuple):
    """One row of a TimeStep, or with a leading axis in each part, many. A mask of None allows every action."""

    observation: Nest
    reward: Any = 0.0
    first: Any = False
    terminated: Any = False
    truncated: Any = False
    mask: np.ndarray | None = None
    seat: Any = 0


class Outcome(NamedTuple):
    """What one action caused, or in a batch one for each copy.

    A row that is terminated or truncated closes its seat's episode, which a lost life can do while the game goes on.
    Unless the game is `over`, a single environment's last row waits for an action. `score` is the environment's raw
    reward, and `shaped` the reward after its wrappers.
    """

    rows: list[Row]
    score: Any
    over: Any
    shaped: Any


class Reader(Protocol):
    def convert(self, rows: Row) -> Row:
        """Checks the values in many rows, and brings them to the agent's forms."""


class Screen(NamedTuple):
    """What a person would see: RGB pixels [height, width, 3] or lines of text, and the pace of real play."""

    picture: np.ndarray | str
    steps_per_second: float


class RestorePoints(NamedTuple):
    """From where a resume replays an environment.

    Attributes:
        kind: "seed": from a newly built and seeded environment. "reset": from its state before a reset, which leaves
            its episodes as they are. "state": from its state at the save, so nothing is replayed.
        every: A new restore point is set at the first episode end after this many steps. None: never.
    """

    kind: RestorePointKind
    every: int | None = None

    @property
    def reseed_after_steps(self) -> int | None:
        return self.every if self.kind == "seed" else None


FIRST_SEED = RestorePoints("seed")


class SimulatorOptions(NamedTuple):
    """What one simulator is built for.

    Attributes:
        seed: The seed of its first `start`.
        number: Its index among the environments that step together.
        records: Whether wrappers may write their videos.
        frozen: The statistics that normalizing wrappers use and never update, as in an evaluation.
        is_saved: False if its state will never be asked for.
        has_own_process: Then the globals of the user's modules are its to save.
        spared_files: As in `Family`.
        copies: How many a batch should have.
        tries_resets: Whether a batch gets no `reset_mask`, and random actions for copies that are only resetting.
    """

    seed: int = 0
    number: int = 0
    records: bool = False
    frozen: Statistics | None = None
    is_saved: bool = False
    spared_files: frozenset[str] | None = None
    has_own_process: bool = False
    copies: int = 1
    tries_resets: bool = False


class Simulator(abc.ABC):
    """One environment or a batch, with unstacked frames. `send` and `receive` are apart so that many can step at once.

    Attributes:
        is_batch: Then it has `spec.envs` copies, and takes and gives arrays with a row for each.
        resets_to_try: Of a batch: "assumed" if it declares no autoreset mode, or "by mask" if it may ignore the mask.
        bare_step: Gymnasium's own `step`, if all is known of the environment and it needs no watching.
        reader: For its rows, unless they are in the agent's forms already.
        shapes_rewards: Whether a wrapper may change the rewards.
        hooks: The classes whose own `get_state` and `set_state` it uses.
        shortcuts: Where `get_shortcut` gives all of its state, if anywhere.
        draws_when_built: Whether it had made its `np_random` before its first reset.
        writes_when_closed: Whether closing it wrote a file. This is seen only outside training, and not in a worker.
    """

    spec: EnvSpec
    restore_points: RestorePoints
    is_batch = shapes_rewards = False
    resets_to_try: Literal["assumed", "by mask"] | None = None
    reader: Reader | None = None
    bare_step: Callable[[Any], Any] | None = None
    hooks: tuple[str, ...] = ()
    shortcuts: ShortcutKind | None = None
    draws_when_built = writes_when_closed = False

    @abc.abstractmethod
    def start(self, seed: int, carried: State | None = None) -> Row:
        """Begins an episode that depends only on `seed` and on the wrappers' `carried` state."""

    @abc.abstractmethod
    def reset(self, seed: int | None = None) -> Row:
        """Begins the next episode."""

    @abc.abstractmethod
    def send(self, action: np.ndarray) -> None: ...

    @abc.abstractmethod
    def receive(self) -> Outcome: ...

    def bare_actions(self, actions: np.ndarray) -> Any:
        """For the `bare_step` of as many such simulators."""
        return actions

    def reopen(self) -> Row | None:
        """For a batch: the first rows of the copies that the last step closed, or None if the next gives them."""
        return None

    def get_state(self, kind: RestorePointKind) -> State | None:
        """The state that a restore point of this kind needs besides its seed, or None if none can be set here."""
        return {}

    def set_state(self, state: State) -> bool:
        """Loads a restore point's state, and returns whether it matched this environment's layers exactly."""
        return False

    def get_shortcut(self) -> State:
        """The state from which a resume can go on without replaying what came before."""
        return {}

    def set_shortcut(self, state: State) -> bool:
        """Like `set_state`."""
        return False

    def info(self) -> dict[str, Any]:
        """The numbers in the `info` of the last step, as in `Episodes`. A batch has an array under each key."""
        return {}

    def statistics(self) -> Statistics:
        return {}

    def held(self) -> Held:
        """The numbers and arrays in the layers that the user wrote."""
        return {}

    def losses(self) -> Losses:
        """What the last `set_state` could not bring back."""
        return Losses()

    def set_replaying(self, is_replaying: bool) -> None:  # noqa: B027
        """Turns replay mode on or off. A replay must not write files, such as videos, a second time."""

    def keep_files(self, earlier_as: str | None) -> None:  # noqa: B027
        """`spared_files.keep`, for a worker."""

    def discard_writes(self, logs: Container[str]) -> None:  # noqa: B027
        """In a worker: undoes what it does to files from now on, also to these if they are open."""

    def screen(self) -> Screen | None:
        """The current screen, or None if the environment cannot render.

        Rendering can be slow, so a simulator may leave it off until the first `start` after this is first called.
        """
        return None

    @abc.abstractmethod
    def close(self) -> None: ...


class Family(abc.ABC):
    """A resolved environment id, which makes simulators of that environment.

    Attributes:
        protocol: What is played and how, in one human-readable line.
        facts: What identifies it, for the fingerprint.
        modules: The Python modules that define it, known once one simulator was made.
        enumerates_actions: Whether a multi-discrete action is shown to the agent as one choice among all combinations.
        uses_hooks: False once the probe has found that its `get_state` and `set_state` do not work.
        seeds_every_reset: True once the probe has found that only a seed makes a reset repeatable.
        takes_tensors: Whether a batch that gives tensors needs its actions as tensors. None until that is tried.
        built_by: "plain": by Gymnasium's own code, with no arguments. "arguments": by that code, with
            arguments. "user": partly by the user's code, which may make each environment different.
        was_built: Whether any of its environments has been built yet.
        spared_files: The files of training, where it is for evaluations and may have others of its own. None: all.
    """

    protocol: str
    facts: dict[str, Any]
    frame_stack: int
    modules: tuple[str, ...] = ()
    enumerates_actions = True
    uses_hooks = True
    seeds_every_reset = False
    takes_tensors: bool | None = None
    built_by: BuiltBy = "plain"
    was_built = False
    spared_files: frozenset[str] | None = None

    @property
    def users_modules(self) -> list[str]:
        """Those of `modules` that are the user's choice of code, whether it is installed or not."""

        def is_known(name: str) -> bool:
            package, owner = name.partition(".")[0], owner_of_module(name)
            return owner == "ours" or (owner == "library" and package in (*_KNOWN_PACKAGES, *sys.stdlib_module_names))

        return [name for name in self.modules if not is_known(name)]

    @abc.abstractmethod
    def make(self, options: SimulatorOptions) -> Simulator: ...


# For the module of each optional simulator, the package whose version decides the physics.
_ENGINES = {
    "ale_py": "ale-py",
    "box2d": "box2d",
    "envpool": "envpool",
    "gym": "gym",
    "mujoco": "mujoco",
    "pyspiel": "open-spiel",
    "vizdoom": "vizdoom",
}


def _simulator_behind(module: str) -> str:
    return module.removeprefix("gymnasium.envs.").partition(".")[0]


def engine_of(module: str) -> str | None:
    return _ENGINES.get(_simulator_behind(module))


def not_installed(env_id: str, module: str, error: Exception) -> UsageError:
    """The error to raise for an environment whose `module` cannot be imported."""
    if isinstance(error, UsageError):
        return error
    if missing := missing_module(error) or (engine_of(module) and _simulator_behind(module)):
        return needs_package(env_id, missing)
    return UsageError(f"{env_id}: cannot import {module} ({error}). Install what is missing, or add it to PYTHONPATH.")
