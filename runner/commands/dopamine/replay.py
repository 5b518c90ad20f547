"""Dopamine's replay, told again as the time steps that would have filled it.

Its row holds a frame, the action taken there and what came of that. Ours holds an action, what came of it and the
next frame. It keeps no episode's last frame, and pads each episode's start with a stack's worth of zero rows.
"""

import collections
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from runner.commands.dopamine import pickles
from runner.commands.dopamine.arrays import PackedArray
from runner.commands.dopamine.files import Iteration, damaged
from runner.interface.agent import TimeStep
from runner.interface.specs import EnvSpec

_COLUMNS = ("$store$_observation", "$store$_action", "$store$_reward", "$store$_terminal")
_HANABI_COLUMNS = ("observations", "actions", "rewards", "terminals", "legal_actions")

NO_SLOT = -1


class Priorities(NamedTuple):
    """Square roots of losses."""

    by_slot: np.ndarray
    highest: float


def has_replay(iteration: Iteration) -> bool:
    """One without its frames, which people delete for their size, counts as none."""
    return any(iteration.replay_file(columns[0]).exists() for columns in (_COLUMNS, _HANABI_COLUMNS))


class SavedReplay:
    def __init__(self, iteration: Iteration, spec: EnvSpec) -> None:
        self._iteration, self._spec = iteration, spec
        is_hanabi = iteration.replay_file(_HANABI_COLUMNS[0]).exists()
        self._columns = [
            PackedArray(iteration.replay_file(name)) for name in (_HANABI_COLUMNS if is_hanabi else _COLUMNS)
        ]
        self._capacity = self._columns[0].length
        # The fork keeps a whole history in each row, and so needs no padding.
        self._padding = 0 if is_hanabi else spec.observation.frames - 1
        observation = spec.observation if is_hanabi else spec.observation.frame
        for column, size in zip(self._columns, (math.prod(observation.shape), 1, 1, 1, *spec.mask.shape), strict=False):
            if (column.length, column.row_size) != (self._capacity, size):
                shapes = f"{column.length:,} rows of {column.row_size:,}, not {self._capacity:,} of {size:,}"
                raise damaged(column.path, f"it holds {shapes}")

        counter = PackedArray(iteration.replay_file("add_count"))
        [added] = (max(0, int(row[0])) for row in counter.rows([range(1)]))
        cursor = added % self._capacity
        self._spans = [range(cursor, self._capacity), range(cursor)] if added >= self._capacity else [range(cursor)]
        self._has_wrapped = added > self._capacity
        self.length = sum(map(len, self._spans))

    def time_steps(self) -> Iterator[tuple[int, TimeStep]]:
        """Oldest first, each with the slot that held its frame. Rows that close an episode have NO_SLOT."""
        observation, all_legal = self._spec.observation, np.ones(self._spec.mask.shape, bool)
        frame_size = math.prod(observation.frame.shape)
        blanks = [np.zeros(observation.frame.shape, observation.dtype)] * observation.frames
        stack = collections.deque(blanks, observation.frames)
        ends = self._episode_ends()
        # The oldest episode may have lost its start, and without that its first stacks cannot be rebuilt.
        to_skip = math.inf if self._has_wrapped and observation.frames > 1 else self._padding
        before: tuple[int, float] | None = None

        slots = (slot for span in self._spans for slot in span)
        rows = zip(slots, *(column.rows(self._spans) for column in self._columns), strict=True)
        for slot, frame, [action], [reward], [terminal], *legal in rows:
            if to_skip:
                to_skip -= 1
            else:
                self._check(slot, action, reward)
                stack.append(frame[-frame_size:].astype(observation.dtype).reshape(observation.frame.shape))
                stacked = np.concatenate(stack, axis=-1)
                yield slot, _time_step(stacked, legal[0] == 0 if legal else all_legal, before)
                before = (action, reward)
                if terminal:  # Nothing is bootstrapped from here, so any observation will do.
                    yield NO_SLOT, _time_step(stacked, all_legal, before, terminated=True)
            if terminal or slot in ends:
                stack.extend(blanks)
                to_skip, before = self._padding, None

    def priorities(self) -> Priorities | None:
        path = self._iteration.replay_file("sum_tree")
        if not path.exists():
            return None
        match pickles.load(path):
            case {"nodes": [*_, np.ndarray() as leaves], "max_recorded_priority": float() | int() as highest}:
                values = np.append(leaves, highest)
                if leaves.size >= self._capacity and np.isfinite(values).all() and values.min() >= 0:
                    return Priorities(values[: self._capacity], highest)
        raise damaged(path, f"it holds no priorities for {self._capacity:,} rows")

    def _episode_ends(self) -> set[int]:
        """Newer versions can end an episode without a terminal row."""
        path = self._iteration.replay_file("episode_end_indices")
        ends = pickles.load(path) if path.exists() else set()
        if not isinstance(ends, set):
            raise damaged(path, "it holds no set of rows")
        return ends

    def _check(self, slot: int, action: int, reward: float) -> None:
        if not 0 <= action < self._spec.mask.shape[0]:
            raise damaged(self._columns[1].path, f"row {slot:,} holds the action {action}, which the network lacks")
        if not math.isfinite(reward):
            raise damaged(self._columns[2].path, f"row {slot:,} holds the reward {reward}")


def _time_step(
    observation: np.ndarray, mask: np.ndarray, before: tuple[int, float] | None, terminated: bool = False
) -> TimeStep:
    """`before` is the action that led here and its reward, or None at an episode's start."""
    action, reward = before or (0, 0.0)
    return TimeStep(
        stream=np.array([0]),
        action=np.array([action], np.int32),
        reward=np.array([reward], np.float32),
        observation=observation[None],
        mask=mask[None],
        first=np.array([before is None]),
        terminated=np.array([terminated]),
        truncated=np.array([False]),
    )
