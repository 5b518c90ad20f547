"""A group of environments that step together, with their results batched into time steps."""

import dataclasses
import functools
import math
import operator
import time
from collections.abc import Callable, Generator, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np

from runner.envs.action_log import ActionLogs, Checksums, saved_steps
from runner.envs.gathering import gatherer_for
from runner.envs.journal import Journal, Shared, first_seed
from runner.envs.settings import MAX_SEPARATE
from runner.envs.simulator import FIRST_SEED, Family, RestorePoints, Row, Simulator, SimulatorOptions, Statistics
from runner.envs.streams import ALL, Copies, Episode, Episodes, Streams, joined
from runner.interface import seeds
from runner.interface.agent import TimeStep
from runner.interface.specs import ContinuousActions, DiscreteActions
from runner.interface.state import State
from runner.system import nest
from runner.system.console import say
from runner.system.errors import BadReturnError, RunnerError, SecondEnvironmentError, WorkerError, require
from runner.walk.putting_back import Losses

_Result = TypeVar("_Result")

_SECONDS_TO_MEASURE = 0.5

_ONE_AT_A_TIME = (
    "If only one may be open in a process, bind Environment.in_workers = True. "
    "If only one may be open at all, bind Environment.count = 1 and Evaluation.every = None."
)

FEWER_ROWS = (
    "This batch spends a step on each reset, so `act` gets no row for a copy that is resetting. Let the agent go by "
    "len(step) and step.stream. Or use separate copies, or a batch whose autoreset_mode is SAME_STEP or DISABLED."
)

_REPLAY_FAILED = (
    "The replay of an environment failed, and nothing was changed. If the cause is temporary, the same command resumes "
    "exactly. If the environment has changed, add --accept env.replay to go on with a new episode."
)

_FEW_ACTIONS = 32  # Up to here, Python finds the lowest and the highest sooner than NumPy does.


class _LocatedError(BadReturnError):
    """Its message names the environment and the step."""


class EnvGroup:
    """Builds its environments in the constructor. Call `start` or `restore` next.

    They are `count` simulators, or one that is a batch and may have a size of its own. An index is a simulator's.

    Args:
        restore_points: From where a resume replays. By default, the environment's own.
        purpose: What the environments are for, as named in error messages.
        records, frozen, tries_resets: As in `SimulatorOptions`.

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
        tries_resets: bool = False,
    ) -> None:
        self.steps, self.seconds = 0, 0.0
        self.evaluated_at: int | None = None
        self.gave_up_replay = self._is_replaying = self.is_batch = False
        self._family, self._purpose = family, purpose
        self.simulators: list[Simulator] = []  # Only the ones that are not closed yet.
        is_saved = restore_points != FIRST_SEED
        options = SimulatorOptions(
            0, 0, records, frozen, is_saved, family.spared_files, copies=count, tries_resets=tries_resets
        )
        try:
            first = self._make(options, seed)
            self.is_batch = first.is_batch
            require(
                self.is_batch or count <= MAX_SEPARATE,
                f"Environment.count may be at most {MAX_SEPARATE:,} for separate copies, not {count:,}. "
                "For more, use a VectorEnv.",
            )
            for index in range(1, 1 if self.is_batch else count):
                self._make(options._replace(number=index), seed)
            stacked = nest.map_leaves(lambda leaf: leaf.stacked(family.frame_stack), first.spec.observation)
            require(
                family.frame_stack == 1 or stacked != first.spec.observation,
                "Environment.frame_stack cannot stack discrete observations. Leave it unset.",
            )
        except Exception:
            self.close()
            raise
        self.spec = dataclasses.replace(
            first.spec, observation=stacked, envs=first.spec.envs if self.is_batch else count
        )
        self.restore_points, self.shapes_rewards = restore_points or first.restore_points, first.shapes_rewards
        self._action_type = np.dtype(self.spec.actions.dtype)
        self.actions = ActionLogs(self.spec, is_batch=self.is_batch)
        self._streams, self._checksums = (
            Streams(self.spec, shapes_rewards=self.shapes_rewards),
            Checksums(self.spec, is_batch=self.is_batch),
        )
        self._reader, self._is_journaled = first.reader, is_saved and self.restore_points.kind != "state"
        shared = Shared(self.restore_points, self._streams, self.actions, self._checksums, self._open_episode)
        self.journals = [
            Journal(simulator, index, seeds.derive(seed, index), shared)
            for index, simulator in enumerate(self.simulators)
        ]
        self._gatherer = gatherer_for(self.simulators, lambda index: self.journals[index].next_episode())

    def start(self, statistics: Statistics | None = None) -> None:
        """Starts every environment. Normalizing wrappers begin with `statistics`."""
        for index, journal in enumerate(self.journals):
            self._call(index, journal.start, dict(statistics or {}))

    def waiting(self, indices: Sequence[int] | None = None) -> TimeStep:
        """The rows that need an action: of every simulator, or of these. A copy that is resetting has none."""
        is_all = indices is None or self.is_batch
        return self._streams.time_step(self._streams.acting if is_all else np.array(indices))

    def step(
        self, actions: np.ndarray, indices: Sequence[int] | None = None
    ) -> tuple[TimeStep | None, Episodes | None]:
        """Takes an action for each row of `waiting()`, and steps every simulator, or these.

        Returns the closing rows and the finished episodes, if there are any.
        """
        acting, began = self._streams.acting, time.perf_counter()
        actions = self._checked(actions, self.spec.envs if isinstance(acting, slice) else len(acting))
        self.steps += len(actions if indices is None else indices)
        if acting is not ALL:
            given, actions = actions, np.zeros((self.spec.envs, *actions.shape[1:]), actions.dtype)
            actions[acting] = given
        result = self._step(actions, indices)
        self.seconds += time.perf_counter() - began
        return result

    @property
    def lengths(self) -> np.ndarray:
        """Of each copy's current episode so far."""
        return self._streams.lengths

    def episode(self, copy: int) -> Episode:
        """Its current one so far, without an info."""
        return self._streams.episodes(np.array([copy]), {}).by_copy()[copy]

    def episodes(self, copies: np.ndarray) -> Episodes:
        """Their current ones so far, with the info of the last step."""
        return self._streams.episodes(copies, self._gatherer.info(copies))

    def cut(self, index: int, *, reseed: bool = False) -> None:
        """Abandons a simulator's current episodes, and begins the next."""
        self._call(index, lambda: self.journals[index].cut(reseed=reseed))

    def statistics(self) -> Statistics:
        """The statistics of the first environment's normalizing wrappers."""
        return self._call(0, self.simulators[0].statistics)

    def get_state(self) -> list[State]:
        return [self._call(index, journal.get_state) for index, journal in enumerate(self.journals)]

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
        saved = journals[: len(self.journals)]
        self._is_replaying = True  # The environment may have got its hooks only now.
        for index, state in enumerate(saved):
            self._call(index, self.journals[index].rewind, state)
        self._streams.find_acting()
        failed = self._replay(saved, on_step, patience, may_differ=may_differ)
        self._is_replaying = False

        restarted = []
        for index, (journal, simulator) in enumerate(zip(self.journals, self.simulators, strict=True)):
            if index >= len(saved):
                self._call(index, journal.start, dict(statistics or {}))
            elif index in failed:
                self._call(index, journal.start, dict(self._call(index, simulator.statistics)))
            elif not journal.matches(saved[index]):
                # The replay differed but took as many steps, so the state that lasts across episodes is worth keeping.
                self.cut(index)
            else:
                continue
            restarted.append(index)
        return restarted

    def losses(self) -> Losses:
        """What `restore` could not bring back of the environments that save themselves."""
        return functools.reduce(operator.or_, (each.losses() for each in self.simulators if each.hooks), Losses())

    def set_recording(self, records: bool) -> None:
        for index, simulator in enumerate(self.simulators):
            self._call(index, simulator.set_replaying, not records)

    def close(self) -> None:
        while self.simulators:
            self.simulators.pop(0).close()

    def _step(self, actions: np.ndarray, chosen: Sequence[int] | None) -> tuple[TimeStep | None, Episodes | None]:
        streams = self._streams
        if self._is_journaled:
            self.actions.add(actions, chosen)
        try:
            given, score, shaped, may_close, over, info, opened = self._gatherer.step(actions, chosen)
        except Exception as error:
            self._raise_for(self._gatherer.calling, error)
        copies, rows = given[0]
        streams.add_step(copies, actions, score, shaped)
        if streams.acting is not ALL:
            streams.take_back_step(rows.first.nonzero()[0])
            streams.acting = ALL
        if not may_close:
            self._take(copies, rows, "step")
            return None, None

        closing, episodes = [], None
        for copies, rows in given:
            self._take(copies, rows, "step")
            if len(closed := (rows.terminated | rows.truncated).nonzero()[0]):
                closing.append(streams.time_step(closed if copies is ALL else streams.numbers[copies][closed]))
        if len(over):
            episodes = streams.episodes(over, info)
            streams.begin_episodes(over)
            for index in () if self.is_batch else over.tolist():
                self.journals[index].settle()
        if opened:
            self._take(*opened, "reset")
        else:
            streams.find_acting()
        return joined(closing, self.spec.seats) if len(closing) > 1 else next(iter(closing), None), episodes

    def _take(self, copies: Copies, rows: Row, call: str) -> None:
        if self._reader:
            try:
                rows = self._reader.convert(rows)
            except BadReturnError as error:
                copy = int(self._streams.numbers[copies][error.row or 0])
                raise self._bad_return(copy, f"{call} returned {error.message}") from None
        if self._is_journaled or self._is_replaying:
            self._checksums.add(copies, rows)
        self._streams.add(copies, rows)

    def _open_episode(self, index: int, row: Row) -> None:
        copies, rows = self._gatherer.of_one(index, row)
        self._take(copies, rows, "reset")
        self._streams.begin_episodes(copies)
        self._streams.acting = ALL

    def _replay(
        self, saved: Sequence[State], on_step: Callable[[int], object], patience: float, *, may_differ: bool
    ) -> set[int]:
        """Returns the simulators whose replay has raised an exception, which only `may_differ` allows."""
        replays = {index: self.journals[index].replay(state) for index, state in enumerate(saved)}
        actions = np.zeros((self.spec.envs, *self.spec.actions.shape), self.spec.actions.dtype)
        began, done, steps, failed = time.monotonic(), 0, sum(map(saved_steps, saved)), set[int]()
        while replays:
            # One at a time, a failure ends only its own replay.
            for together in [[index] for index in replays] if may_differ else [list(replays)]:
                try:
                    self._advance(replays, together, actions)
                except Exception as error:
                    if isinstance(error, WorkerError) and error.is_lost:
                        raise
                    if not may_differ:
                        say(_REPLAY_FAILED)
                        raise
                    say(f"Replaying environment {together[0]} failed: {str(error).strip() or type(error).__name__}")
                    failed.update(together)
                    replays.pop(together[0]).close()
            on_step(taken := len(replays) * self.simulators[0].spec.envs)
            done, seconds = done + taken, time.monotonic() - began
            if replays and seconds > _SECONDS_TO_MEASURE and seconds * steps / done > patience:
                self.gave_up_replay = True
                while replays:
                    replays.popitem()[1].close()
        return failed

    def _advance(
        self, replays: dict[int, Generator[np.ndarray, None, None]], indices: list[int], actions: np.ndarray
    ) -> None:
        """Takes a step of these replays, and drops those that have none left."""
        for index in indices:
            if (action := self._call(index, next, replays[index], None)) is None:
                del replays[index]
            else:
                actions[ALL if self.is_batch else index] = action
        if going_on := [index for index in indices if index in replays]:
            self._step(actions.copy(), None if len(going_on) == len(self.simulators) else going_on)

    def _make(self, options: SimulatorOptions, seed: int) -> Simulator:
        options = options._replace(seed=first_seed(seeds.derive(seed, options.number)))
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
        self.simulators.append(simulator)
        return simulator

    def _call(self, index: int, method: Callable[..., _Result], *arguments: Any) -> _Result:
        try:
            return method(*arguments)
        except Exception as error:
            self._raise_for(index, error)

    def _raise_for(self, index: int, error: Exception) -> NoReturn:
        """Adds the environment's index to any exception."""
        if isinstance(error, _LocatedError):
            raise error
        if isinstance(error, BadReturnError):
            raise self._bad_return(error.row if self.is_batch else index, error.message) from None
        if isinstance(error, WorkerError):
            message, summary = (f"Environment {index} failed. {text}" for text in (error.message, error.summary))
            raise WorkerError(message, is_lost=error.is_lost, summary=summary) from None
        error.add_note("In the batch of environments." if self.is_batch else f"In environment {index}.")
        if self.evaluated_at is not None and self.steps <= self.evaluated_at + self.spec.envs:
            error.add_note(f"An evaluation has just built and closed a second one. {_ONE_AT_A_TIME}")
        raise error

    def _bad_return(self, copy: int | None, message: str) -> BadReturnError:
        which = "the batch" if copy is None else f"environment {copy}"
        where = f"{self._family.facts['id']} ({which}), at step {self.steps:,} of {self._purpose}"
        return _LocatedError(f"{where}: {message}")

    def _checked(self, actions: np.ndarray, rows: int) -> np.ndarray:
        spec = self.spec.actions
        actions, shape = np.array(actions, self._action_type), (rows, *spec.shape)
        if actions.shape != shape:
            more = f" {FEWER_ROWS}" if rows < self.spec.envs else ""
            raise RunnerError(f"The agent returned actions of shape {actions.shape}, not {shape}.{more}")
        if isinstance(spec, DiscreteActions):
            few = actions.tolist() if rows <= _FEW_ACTIONS else (actions.min(), actions.max())
            if min(few) < 0 or max(few) >= len(spec.meanings):
                raise RunnerError(f"The agent chose {_shown(actions)}, but actions go from 0 to {spec.count - 1}.")
        elif not isinstance(spec, ContinuousActions) and not ((actions >= 0) & (actions < spec.counts)).all():
            raise RunnerError(f"The agent chose {_shown(actions)}, but the choices have {spec.counts} options.")
        return actions


def _shown(actions: np.ndarray) -> object:
    return actions.tolist() if actions.size <= _FEW_ACTIONS else f"actions from {actions.min()} to {actions.max()}"
