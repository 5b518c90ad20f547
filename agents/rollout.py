"""The steps between two updates, and the advantages that follow from them."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from runner import ArraySpec, EnvSpec, State, TimeStep, nest


@dataclasses.dataclass
class Rollout:
    """Arrays of [time, streams, ...].

    `observation`, `mask` and `first` have one extra time step, for the rows that still need an action.

    Attributes:
        carry: The recurrent state before the first step.
        acted: Which steps have been taken. A copy in a batch skips the one in which it resets.
        ended: Whether the step was its episode's last.
        end_value: The value of the last observation where an episode was truncated, and otherwise 0.
    """

    observation: nest.Nest
    mask: np.ndarray
    first: np.ndarray
    carry: nest.Nest
    acted: np.ndarray
    action: np.ndarray
    value: np.ndarray
    reward: np.ndarray
    ended: np.ndarray
    end_value: np.ndarray

    @classmethod
    def empty(cls, spec: EnvSpec, steps: int, carry: nest.Nest) -> "Rollout":
        def for_rows(leaf: ArraySpec) -> np.ndarray:
            return np.zeros((steps + 1, spec.streams, *leaf.shape), leaf.dtype)

        def for_steps(dtype: Any, *shape: int) -> np.ndarray:
            return np.zeros((steps, spec.streams, *shape), dtype)

        return cls(
            observation=nest.map_leaves(for_rows, spec.observation),
            mask=for_rows(spec.mask),
            first=for_rows(ArraySpec((), "bool")),
            carry=carry,
            acted=for_steps(bool),
            action=for_steps(spec.actions.dtype, *spec.actions.shape),
            value=for_steps(np.float32),
            reward=for_steps(np.float32),
            ended=for_steps(bool),
            end_value=for_steps(np.float32),
        )

    @property
    def time(self) -> int:
        """The number of steps taken."""
        return int(np.count_nonzero(self.acted.any(axis=1)))

    @property
    def is_full(self) -> bool:
        return bool(self.acted[-1].any())

    def latest(self) -> tuple[nest.Nest, np.ndarray]:
        """The observation and mask of each stream's latest row."""
        time = self.time
        return nest.map_leaves(lambda leaf: leaf[time], self.observation), self.mask[time]

    def set_latest(self, step: TimeStep) -> None:
        at = (self.time, step.stream)
        nest.map_leaves(lambda leaf, rows: leaf.__setitem__(at, rows), self.observation, step.observation)
        self.mask[at], self.first[at] = step.mask, step.first

    def begin_step(self, step: TimeStep) -> np.ndarray:
        """Takes the rows that need an action. Returns for each stream whether its episode begins."""
        time = self.time
        self.mask[time], self.first[time] = True, False  # An episode's last mask may allow nothing.
        self.set_latest(step)
        return self.first[time]

    def add_step(self, streams: np.ndarray, action: np.ndarray, value: np.ndarray) -> None:
        """`action` and `value` have a row for each stream, and only these `streams` act."""
        time = self.time
        self.acted[time, streams], self.action[time], self.value[time] = True, action, value
        skips = ~self.acted[time]
        self.ended[time], self.end_value[time], self.reward[time, skips] = skips, 0, 0

    def observe(self, step: TimeStep, latest_values: Callable[[], np.ndarray]) -> None:
        """`latest_values` gives the value of each stream's latest row. It is called where an episode is truncated."""
        last = self.time - 1
        if last < 0:
            return  # No step has been taken in this rollout yet. `act` gets these rows again.

        def truncate(streams: np.ndarray) -> None:
            if len(streams):
                self.ended[last, streams], self.end_value[last, streams] = True, latest_values()[streams]

        # A `first` row with no closing row before it means that the episode was truncated at the stream's latest row.
        truncate(step.stream[step.first & ~self.ended[last, step.stream]])
        self.set_latest(step)
        self.reward[last, step.stream[~step.first]] = step.reward[~step.first]
        self.ended[last, step.stream[step.terminated]] = True
        truncate(step.stream[step.truncated])

    def restart(self, carry: nest.Nest) -> None:
        self.acted[:], self.carry = False, carry

    def get_state(self) -> State:
        return dict(vars(self))

    def set_state(self, state: State) -> None:
        # Copied, since the arrays are later modified in place.
        vars(self).update(copy.deepcopy(state))


def advantages(
    rollout: Rollout, reward: np.ndarray, last_value: np.ndarray, gamma: float, gae_lambda: float
) -> np.ndarray:
    """Generalized advantage estimates (Schulman et al., 2016). With lambda 1, they are returns minus values."""
    next_value = np.where(rollout.ended, rollout.end_value, np.concatenate([rollout.value[1:], last_value[None]]))
    estimates = reward + gamma * next_value - rollout.value
    for time in reversed(range(len(estimates) - 1)):
        estimates[time] += np.where(rollout.ended[time], 0, gamma * gae_lambda * estimates[time + 1])
    return estimates
