"""Environments that step together, seen as time steps."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from runner import nest, seeds
from runner.agent import TimeStep
from runner.console import say
from runner.envs.journal import Episode, JournaledEnv
from runner.envs.simulator import Family, Row
from runner.errors import RunnerError, WorkerError, require
from runner.specs import DiscreteActions
from runner.state import State

_Result = TypeVar("_Result")


def _call(index: int, method: Callable[..., _Result], *arguments: Any) -> _Result:
    """Makes a failure say which environment it was."""
    try:
        return method(*arguments)
    except WorkerError as error:
        raise WorkerError(f"Environment {index} failed. {error.message}", is_lost=error.is_lost) from None
    except Exception as error:
        error.add_note(f"In environment {index}.")
        raise


class EnvGroup:
    def __init__(self, family: Family, count: int, seed: int, reseed_after_steps: int) -> None:
        simulators = [_call(index, family.make) for index in range(count)]
        single = simulators[0].spec
        stacked = nest.map_leaves(lambda leaf: leaf.stacked(family.frame_stack), single.observation)
        require(
            family.frame_stack == 1 or stacked != single.observation,
            "Environment.frame_stack cannot stack discrete observations. Leave it unset.",
        )
        self.spec = dataclasses.replace(single, observation=stacked, envs=count)
        self.members = [
            JournaledEnv(simulator, self.spec, seeds.derive(seed, index), reseed_after_steps)
            for index, simulator in enumerate(simulators)
        ]

    def start(self) -> None:
        for index, member in enumerate(self.members):
            _call(index, member.anchor)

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
        for index in chosen:
            _call(index, self.members[index].send, actions[index])
        closing, episodes = [], {}
        for index in chosen:
            rows, episode = _call(index, self.members[index].receive)
            closing += [(index, row) for row in rows]
            if episode is not None:
                episodes[index] = episode
        return self._time_step(closing) if closing else None, episodes

    def get_state(self) -> list[State]:
        return [member.get_state() for member in self.members]

    def restore(self, journals: Sequence[State], on_step: Callable[[int], object]) -> list[int]:
        """Replays the journals side by side. Returns the environments that had to start a new episode."""
        journals = journals[: self.spec.envs]
        for index, journal in enumerate(journals):
            _call(index, self.members[index].rewind, journal)
        diverged = set(range(len(journals), self.spec.envs))
        for position in range(max((len(journal["actions"]) for journal in journals), default=0)):
            behind = [index for index, journal in enumerate(journals) if position < len(journal["actions"])]
            for index in behind:
                self._replay(index, diverged, self.members[index].send, journals[index]["actions"][position])
            for index in behind:
                self._replay(index, diverged, functools.partial(self.members[index].receive, may_anchor=False))
            on_step(len(behind))

        diverged |= {index for index, journal in enumerate(journals) if not self.members[index].matches(journal)}
        for index in sorted(diverged):
            _call(index, self.members[index].anchor)
        return sorted(diverged)

    @staticmethod
    def _replay(index: int, diverged: set[int], method: Callable[..., object], *arguments: Any) -> None:
        """An environment that has taken another course may reject an action that was legal the first time."""
        try:
            if index not in diverged:
                _call(index, method, *arguments)
        except Exception as error:
            if isinstance(error, WorkerError) and error.is_lost:
                raise
            say(f"Replaying environment {index} failed: {str(error).strip() or type(error).__name__}")
            diverged.add(index)

    def close(self) -> None:
        for member in self.members:
            member.close()

    def _checked(self, actions: np.ndarray) -> np.ndarray:
        spec = self.spec.actions
        actions = np.array(actions, spec.dtype)
        shape = (self.spec.envs, *spec.shape)
        if actions.shape != shape:
            raise RunnerError(f"The agent returned actions of shape {actions.shape}, not {shape}.")
        if isinstance(spec, DiscreteActions) and not all(0 <= each < spec.count for each in actions.tolist()):
            raise RunnerError(f"The agent chose {actions.tolist()}, but actions go from 0 to {spec.count - 1}.")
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
