"""A group of environments that step together, with their results batched into time steps."""

import dataclasses
import functools
import math
import operator
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from runner.envs.journal import Episode, JournaledEnv, first_seed, saved_steps
from runner.envs.simulator import FIRST_SEED, Family, RestorePoints, Row, Simulator, SimulatorOptions, Statistics
from runner.interface import seeds
from runner.interface.agent import TimeStep
from runner.interface.specs import DiscreteActions, MultiDiscreteActions
from runner.interface.state import State
from runner.system import nest
from runner.system.console import say
from runner.system.errors import BadReturnError, RunnerError, SecondEnvironmentError, WorkerError, require
from runner.system.text import format_duration
from runner.walk.putting_back import Losses

_Result = TypeVar("_Result")

_SECONDS_TO_MEASURE = 0.5

_ONE_AT_A_TIME = (
    "If only one may be open in a process, bind Environment.in_workers = True. "
    "If only one may be open at all, bind Environment.count = 1 and Evaluation.every = None."
)

_REPLAY_FAILED = (
    "The replay of an environment failed, and nothing was changed. If the cause is temporary, the same command resumes "
    "exactly. If the environment has changed, add --accept env.replay to go on with a new episode."
)

_SAVE_IT = "To resume at once, give the environment and each wrapper of your own get_state() and set_state(state). "
REMEDIES = (
    f"{_SAVE_IT}Or, if they keep nothing from one episode to the next, bind Environment.reseed_after_steps = 2000."
)
_LONG_SECONDS = 60
_SECONDS_BEFORE_A_WARNING = 1.0


class EnvGroup:
    """Builds its environments in the constructor. Call `start` or `restore` next.

    Args:
        restore_points: From where a resume replays. By default, the environment's own.
        purpose: What the environments are for, as named in error messages.
        records, frozen: As in `SimulatorOptions`.

    Attributes:
        steps: Summed over the environments.
        seconds: How long this process has spent in `step`.
        evaluated_at: The step at which an evaluation last built and closed other environments.
        gave_up_replay: Whether `restore` ran out of patience.
    """

    def __init__(
        self,
        family: Family,
        count: int,
        seed: int,
        restore_points: RestorePoints | None = None,
        *,
        purpose: str = "training",
        records: bool = False,
        frozen: Statistics | None = None,
    ) -> None:
        self.steps, self.seconds = 0, 0.0
        self.evaluated_at: int | None = None
        self.gave_up_replay = False
        self._family, self._purpose = family, purpose
        own_seeds = [seeds.derive(seed, index) for index in range(count)]
        self._simulators: list[Simulator] = []  # Only the ones that are not closed yet.
        try:
            for index, own in enumerate(own_seeds):
                is_saved = restore_points != FIRST_SEED
                options = SimulatorOptions(first_seed(own), index, records, frozen, is_saved, family.spared_files)
                self._simulators.append(self._make(options))
            first = self._simulators[0]
            stacked = nest.map_leaves(lambda leaf: leaf.stacked(family.frame_stack), first.spec.observation)
            require(
                family.frame_stack == 1 or stacked != first.spec.observation,
                "Environment.frame_stack cannot stack discrete observations. Leave it unset.",
            )
        except Exception:
            self.close()
            raise
        self.spec = dataclasses.replace(first.spec, observation=stacked, envs=count)
        self.restore_points, self.shapes_rewards = restore_points or first.restore_points, first.shapes_rewards
        self.members = [
            JournaledEnv(simulator, self.spec, own, self.restore_points)
            for simulator, own in zip(self._simulators, own_seeds, strict=True)
        ]

    def start(self, statistics: Statistics | None = None) -> None:
        """Starts every environment. Normalizing wrappers begin with `statistics`."""
        for index, member in enumerate(self.members):
            self._call(index, member.start, dict(statistics or {}))

    def waiting(self, indices: Iterable[int] | None = None) -> TimeStep:
        """The rows that need an action: of every environment, or of these."""
        chosen = range(self.spec.envs) if indices is None else indices
        return self._time_step([(index, self.members[index].waiting) for index in chosen])

    def step(
        self, actions: np.ndarray, indices: Sequence[int] | None = None
    ) -> tuple[TimeStep | None, dict[int, Episode]]:
        """Steps every environment, or these. Returns the closing rows, and finished episodes by environment."""
        actions = self._checked(actions)
        chosen = range(self.spec.envs) if indices is None else indices
        began = time.perf_counter()
        for index in chosen:
            self._call(index, self.members[index].send, actions[index])
        closing, episodes = [], {}
        for index in chosen:
            self.steps += 1
            rows, episode = self._call(index, self.members[index].receive)
            closing += [(index, row) for row in rows]
            if episode is not None:
                episodes[index] = episode
        self.seconds += time.perf_counter() - began
        return self._time_step(closing) if closing else None, episodes

    def cut(self, index: int, *, reseed: bool = False) -> None:
        """Abandons an environment's current episode, and begins the next."""
        self._call(index, lambda: self.members[index].cut(reseed=reseed))

    def statistics(self) -> Statistics:
        """The statistics of the first environment's normalizing wrappers."""
        return self._call(0, self._simulators[0].statistics)

    def get_state(self) -> list[State]:
        return [self._call(index, member.get_state) for index, member in enumerate(self.members)]

    def restore(
        self,
        journals: Sequence[State],
        on_step: Callable[[int], object],
        *,
        may_differ: bool = False,
        statistics: Statistics | None = None,
        patience: float = math.inf,
    ) -> list[int]:
        """Replays the journals side by side. Returns the environments that had to start a new episode.

        With `may_differ`, a recorded action may have become illegal, so an exception ends only that one replay.
        An environment that has no journal begins with these `statistics`.
        The replay is given up as soon as it is clear that it will take over `patience` seconds.
        No video is written from here until `set_recording`.
        """
        journals = journals[: self.spec.envs]
        replays = {}
        for index, journal in enumerate(journals):
            self._call(index, self.members[index].rewind, journal)
            replays[index] = self.members[index].replay(journal)
        failed: set[int] | None = set() if may_differ else None
        began, done, steps = time.monotonic(), 0, sum(map(saved_steps, journals))
        while replays := {index: each for index, each in replays.items() if self._advance(index, each, failed)}:
            on_step(len(replays))
            done, seconds = done + len(replays), time.monotonic() - began
            if seconds > _SECONDS_TO_MEASURE and seconds * steps / done > patience:
                self.gave_up_replay = True
                for index, replay in replays.items():
                    replay.close()
                    self._call(index, self.members[index].receive)
                break

        restarted = []
        for index, member in enumerate(self.members):
            if index >= len(journals):
                self._call(index, member.start, dict(statistics or {}))
            elif index in (failed or ()):
                self._call(index, member.start, dict(self._call(index, member.simulator.statistics)))
            elif not member.matches(journals[index]):
                # The replay differed but took as many steps, so the state that lasts across episodes is worth keeping.
                self.cut(index)
            else:
                continue
            restarted.append(index)
        return restarted

    def losses(self) -> Losses:
        """What `restore` could not bring back of the environments that save themselves."""
        return functools.reduce(operator.or_, (each.losses() for each in self._simulators if each.hooks), Losses())

    def set_recording(self, records: bool) -> None:
        for index, simulator in enumerate(self._simulators):
            self._call(index, simulator.set_replaying, not records)

    def close(self) -> None:
        while self._simulators:
            self._simulators.pop(0).close()

    def _advance(self, index: int, replay: Iterator[None], failed: set[int] | None) -> bool:
        """Advances a replay by a step, and returns whether it continues. A failure is added to `failed`, if given."""
        try:
            return self._call(index, next, replay, False) is None
        except Exception as error:
            if isinstance(error, WorkerError) and error.is_lost:
                raise
            if failed is None:
                say(_REPLAY_FAILED)
                raise
            say(f"Replaying environment {index} failed: {str(error).strip() or type(error).__name__}")
            failed.add(index)
            return False

    def _make(self, options: SimulatorOptions) -> Simulator:
        try:
            simulator = self._call(options.number, self._family.make, options)
        except Exception as error:
            is_ours = isinstance(error, RunnerError) and not (isinstance(error, WorkerError) and not error.is_lost)
            if is_ours or not self._family.was_built:
                raise
            cause = str(error).splitlines()[-1] if isinstance(error, WorkerError) else repr(error)
            raise SecondEnvironmentError(
                f"{self._family.facts['id']} was built once, but building a second one, for {self._purpose}, failed: "
                f"{cause}\n{_ONE_AT_A_TIME}"
            ) from None
        self._family.was_built = True
        return simulator

    def _call(self, index: int, method: Callable[..., _Result], *arguments: Any) -> _Result:
        """Calls `method`, and adds the environment's index to any exception."""
        try:
            return method(*arguments)
        except BadReturnError as error:
            where = f"{self._family.facts['id']} (environment {index}), at step {self.steps:,} of {self._purpose}"
            raise BadReturnError(f"{where}: {error.message}") from None
        except WorkerError as error:
            message, summary = (f"Environment {index} failed. {text}" for text in (error.message, error.summary))
            raise WorkerError(message, is_lost=error.is_lost, summary=summary) from None
        except Exception as error:
            error.add_note(f"In environment {index}.")
            if self.evaluated_at is not None and self.steps <= self.evaluated_at + self.spec.envs:
                error.add_note(f"An evaluation has just built and closed a second one. {_ONE_AT_A_TIME}")
            raise

    def _checked(self, actions: np.ndarray) -> np.ndarray:
        spec = self.spec.actions
        actions = np.array(actions, spec.dtype)
        shape = (self.spec.envs, *spec.shape)
        if actions.shape != shape:
            raise RunnerError(f"The agent returned actions of shape {actions.shape}, not {shape}.")
        if isinstance(spec, DiscreteActions) and not all(0 <= each < spec.count for each in actions.tolist()):
            raise RunnerError(f"The agent chose {actions.tolist()}, but actions go from 0 to {spec.count - 1}.")
        if isinstance(spec, MultiDiscreteActions) and not ((actions >= 0) & (actions < spec.counts)).all():
            raise RunnerError(f"The agent chose {actions.tolist()}, but the choices have {spec.counts} options.")
        return actions

    def _time_step(self, placed: list[tuple[int, Row]]) -> TimeStep:
        rows = [row for _, row in placed]
        return TimeStep(
            stream=np.array([index * self.spec.seats + row.seat for index, row in placed]),
            action=np.array([row.action for row in rows]),
            reward=np.array([row.reward for row in rows], np.float32),
            observation=nest.map_leaves(lambda *leaves: np.array(leaves), *(row.observation for row in rows)),
            mask=np.array([row.mask for row in rows]),
            first=np.array([row.first for row in rows]),
            terminated=np.array([row.terminated for row in rows]),
            truncated=np.array([row.truncated for row in rows]),
        )


def remedies_for(envs: EnvGroup) -> str:
    if envs.restore_points == FIRST_SEED:
        return REMEDIES
    return f"{_SAVE_IT}Or end its episodes, with Environment.max_episode_steps."


class ReplayCost:
    """Tells the owner of a slow environment, early, that a resume will have to replay all of its steps.

    `has_time_limit` is whether the environment's episodes are sure to end.
    """

    def __init__(self, envs: EnvGroup, last_step: int, *, has_time_limit: bool = False) -> None:
        self._envs, self._first_step, self._last_step = envs, envs.steps, last_step
        self._first_seconds = envs.seconds
        may_grow = envs.restore_points == FIRST_SEED or (envs.restore_points.kind != "state" and not has_time_limit)
        self._next_look = _SECONDS_BEFORE_A_WARNING if may_grow else float("inf")

    def warn_if_long(self, *, has_ended_an_episode: bool = True) -> None:
        """Cheap enough for every step. It looks whenever the time measured has doubled, and speaks once."""
        envs = self._envs
        if (measured := envs.seconds - self._first_seconds) < self._next_look:
            return
        self._next_look = 2 * measured
        seconds_per_step = measured / (envs.steps - self._first_step)
        lengths = [each.steps_to_replay for each in envs.members]
        # A restore point is set only between two episodes, and there may be only one.
        is_overdue = max(lengths) > (envs.restore_points.every or 0)
        is_endless = is_overdue and (not has_ended_an_episode or seconds_per_step * max(lengths) >= _LONG_SECONDS)
        seconds = seconds_per_step * self._last_step
        if seconds >= _LONG_SECONDS and (envs.restore_points == FIRST_SEED or is_endless):
            self._next_look = float("inf")
            how = "from its first step" if envs.restore_points == FIRST_SEED else "from the start of its episode"
            until = "which" if envs.restore_points == FIRST_SEED else "and if that never ends, the replay"
            say(
                f"A resume replays this environment {how}, {until} by step {self._last_step:,} will take about "
                f"{format_duration(seconds)}.\n{remedies_for(envs)}"
            )
