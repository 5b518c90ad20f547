"""Stores time steps and samples n-step transitions from them.

Each row is stored once, with one frame and a link to the row before it in its episode. Frame stacks and
n-step returns are put together when sampling, by following links, so they cannot cross into another episode
or stream, and no queue of unfinished transitions has to be kept.
"""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import gin
import numpy as np

from runner.experience import row_log
from runner.experience.samplers import Priorities, Uniform
from runner.interface.agent import TimeStep
from runner.interface.specs import ArraySpec, EnvSpec
from runner.interface.state import State
from runner.system import machine, nest
from runner.system.errors import RunnerError, require
from runner.system.text import format_bytes

_NO_ROW = -1
_MAX_REDRAWS = 10_000
_INDEX_BYTES_PER_ROW = 36  # The forward link, and up to four nodes of a sum tree.


class Transitions(NamedTuple):
    """A batch of steps from a state `_t` to the state `_tn`, n steps later or at the episode's end.

    The target for `action_t` is `reward + discount * value(observation_tn)`.

    Attributes:
        reward: The discounted sum over those steps.
        discount: Zero after termination, but not after truncation.
        mask_tn: The legal actions, of which there is always one.
        weight: The importance weight of each loss.
        fields_t: Your columns, in the row of `observation_t`.
        fields_next: Those in the next row, which holds `action_t`.
    """

    observation_t: nest.Nest
    action_t: np.ndarray
    reward: np.ndarray
    discount: np.ndarray
    observation_tn: nest.Nest
    mask_tn: np.ndarray
    weight: np.ndarray
    fields_t: Mapping[str, np.ndarray] = {}
    fields_next: Mapping[str, np.ndarray] = {}


@gin.configurable(module="agents", allowlist=["capacity"])
class Replay:
    """Keeps the newest `capacity` rows, and samples n-step transitions as NumPy arrays.

    `reward_clip` bounds the sampled rewards. `fields` adds columns of your own, whose values `add` takes as keywords.
    With your agent's `spec`, and the `steps` that it observes:

    >>> replay = runner.Replay(spec, capacity=1000, fields={"is_first": runner.ArraySpec((), "bool")})
    >>> for step in steps:
    ...     replay.add(step, is_first=step.first)
    >>> ids, batch = replay.sample(32, step=0, rng=np.random.default_rng(0))
    >>> batch.fields_t["is_first"].shape
    (32,)
    """

    def __init__(
        self,
        spec: EnvSpec,
        n_step: int = 1,
        gamma: float = 0.99,
        reward_clip: float | None = None,
        prioritized: bool = False,
        capacity: int = 1_000_000,
        fields: Mapping[str, ArraySpec] | None = None,
    ) -> None:
        require(n_step >= 1, f"The replay's n_step must be 1 or more, not {n_step}.")
        self._fields = dict(fields or {})
        self._spec, self._n_step, self._gamma = spec, n_step, gamma
        self._reward_clip = np.inf if reward_clip is None else reward_clip
        self._leaves: dict[str, ArraySpec] = nest.leaves(spec.observation, "observation")
        self._stack_depth = max(leaf.frames for leaf in self._leaves.values())
        columns = {name: leaf.frame for name, leaf in self._leaves.items()} | {
            "action": ArraySpec(spec.actions.shape, spec.actions.dtype),
            "reward": ArraySpec((), "float32"),
            "mask": spec.mask,
            "terminated": ArraySpec((), "bool"),
            "truncated": ArraySpec((), "bool"),
            "rows_back": ArraySpec((), "int32"),  # To the previous row of the episode; 0 in its first.
        }
        columns |= {f"field.{name}": each for name, each in self._fields.items()}
        least = 2 * (n_step + self._stack_depth) * spec.streams
        require(
            capacity >= least,
            f"Replay.capacity must be at least {least}, to hold a few steps of every environment, not {capacity}.",
        )
        self._row_bytes = row_log.bytes_per_row(columns) + _INDEX_BYTES_PER_ROW
        self._capacity = capacity
        try:
            # These arrays take no memory until they are written to, so a policy loads on a machine too small to train.
            self._rows = row_log.RowLog(columns, capacity)
            self._rows_ahead = np.zeros(capacity, np.int32)
            self._sampler = Priorities(self._rows) if prioritized else Uniform(self._rows)
        except (MemoryError, ValueError):
            self.check_memory()
            raise
        self._open_ends = np.full(spec.streams, _NO_ROW, np.int64)  # Each stream's last row, if more may come.

    def __len__(self) -> int:
        return self._rows.end - self._rows.oldest

    def add(self, step: TimeStep, **fields: np.ndarray) -> None:
        """Stores the rows of a `TimeStep`."""
        observations = nest.leaves(step.observation, "observation")
        for index, stream in enumerate(step.stream.tolist()):
            row_id, previous = self._rows.end, _NO_ROW if step.first[index] else int(self._open_ends[stream])
            row = {
                name: observations[name][index, ..., -leaf.frame.shape[-1] :]
                if leaf.frames > 1
                else observations[name][index]
                for name, leaf in self._leaves.items()
            }
            row |= {
                "action": step.action[index],
                "reward": step.reward[index],
                "mask": step.mask[index],
                "terminated": step.terminated[index],
                "truncated": step.truncated[index],
                "rows_back": 0 if previous == _NO_ROW else row_id - previous,
            }
            for name in self._fields:
                row[f"field.{name}"] = fields[name][index]
            self._rows.append(row, like=previous)
            self._rows_ahead[row_id % self._rows.capacity] = 0
            if previous >= self._rows.oldest:
                self._rows_ahead[previous % self._rows.capacity] = row_id - previous
            self._open_ends[stream] = _NO_ROW if row["terminated"] or row["truncated"] else row_id

    def sample(
        self, shape: int | tuple[int, ...], step: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, Transitions]:
        """Returns row ids and their `Transitions`. The last axis of `shape` is one batch.

        `step` is your count of steps, which importance weights follow.
        """
        if not len(self):
            raise RunnerError("The replay is empty. Add to it in `observe`, and sample only after a warm-up.")
        ids = self._sampler.draw(self._sampler.spread(rng.random(shape)))
        rejected = ~self._is_complete(ids)
        for _ in range(_MAX_REDRAWS):
            if not rejected.any():
                return ids, self._transitions(ids, self._sampler.weights(ids, step))
            ids[rejected] = redrawn = self._sampler.draw(rng.random(rejected.sum()))
            rejected[rejected] = ~self._is_complete(redrawn)
        raise RunnerError("The replay holds no complete transition. Raise its capacity or the warm-up.")

    def update_priorities(self, ids: np.ndarray, errors: np.ndarray) -> None:
        """Sets those rows' priorities from their errors, which may be negative."""
        self._sampler.update_priorities(ids, np.abs(np.asarray(errors)))

    def load_errors(self, errors: np.ndarray, highest: float) -> None:
        """For the runner's import: replaces all priorities. `errors` ends with that of the newest row."""
        self._sampler.load_errors(errors, highest)

    def get_state(self) -> State:
        """Returns its `State`."""
        return {
            "rows": self._rows.get_state(),
            "open_ends": self._open_ends.copy(),
            "sampler": self._sampler.get_state(),
        }

    def set_state(self, state: State) -> None:
        """Takes that back."""
        self._rows.set_state(state["rows"])
        self._open_ends = state["open_ends"].copy()
        self._sampler.set_state(state["sampler"])
        ids = np.arange(self._rows.oldest, self._rows.end)
        back = self._rows.read("rows_back", ids)
        linked = (back > 0) & (ids - back >= self._rows.oldest)
        self._rows_ahead = np.zeros(self._rows.capacity, np.int32)
        self._rows_ahead[(ids - back)[linked] % self._rows.capacity] = back[linked]

    def _future(self, ids: np.ndarray) -> np.ndarray:
        """[n + 1, ...]: the rows and those that follow them, repeating the last one there is."""
        path = [ids]
        for _ in range(self._n_step):
            path.append(path[-1] + self._rows_ahead[path[-1] % self._rows.capacity])
        return np.array(path)

    def _past(self, ids: np.ndarray) -> np.ndarray:
        """[stack depth, ...]: the rows and those before them, newest first, repeating an episode's first."""
        path = [ids]
        for _ in range(self._stack_depth - 1):
            path.append(path[-1] - self._rows.read("rows_back", path[-1]))
        return np.array(path)

    def _is_complete(self, ids: np.ndarray) -> np.ndarray:
        """Whether a row's frames are all still here, and its n steps, or its episode's end, already here."""
        future = self._future(ids)
        still_growing = (future[-1] == future[-2]) & np.isin(future[-1], self._open_ends)
        return (future[1] != ids) & ~still_growing & (self._past(ids)[-1] >= self._rows.oldest)

    def _transitions(self, ids: np.ndarray, weights: np.ndarray) -> Transitions:
        future = self._future(ids)
        reward, discount = np.zeros(ids.shape), np.ones(ids.shape)
        for before, row in itertools.pairwise(future):
            clipped = np.clip(self._rows.read("reward", row), -self._reward_clip, self._reward_clip)
            reward += np.where(row != before, discount * clipped, 0)
            discount *= np.where(row != before, self._gamma, 1)
        discount[self._rows.read("terminated", future[-1])] = 0

        past = self._past(future[[0, -1]])
        stacks = {name: self._stack(name, past) for name in self._leaves}
        both = nest.from_leaves(self._spec.observation, stacks, "observation")
        return Transitions(
            observation_t=nest.map_leaves(lambda pair: pair[0], both),
            action_t=self._rows.read("action", future[1]),
            reward=reward.astype(np.float32),
            discount=discount.astype(np.float32),
            observation_tn=nest.map_leaves(lambda pair: pair[1], both),
            mask_tn=self._never_empty(self._rows.read("mask", future[-1])),
            weight=weights,
            fields_t={name: self._rows.read(f"field.{name}", ids) for name in self._fields},
            fields_next={name: self._rows.read(f"field.{name}", future[1]) for name in self._fields},
        )

    def _never_empty(self, masks: np.ndarray) -> np.ndarray:
        """An episode's last mask may allow nothing. The first action then stands in, which an argmax would pick too."""
        if masks.size:
            firsts = getattr(self._spec.actions, "offsets", [0])
            masks[..., firsts] |= ~np.logical_or.reduceat(masks, firsts, axis=-1)
        return masks

    def _stack(self, name: str, past: np.ndarray) -> np.ndarray:
        leaf = self._leaves[name]
        past = past[: leaf.frames]
        frames = self._rows.read(name, past)
        if leaf.frames == 1:
            return frames[0]
        frames[1:][past[1:] == past[:-1]] = 0
        return np.stack(list(frames[::-1]), axis=-2).reshape(*past.shape[1:], *leaf.shape)

    def check_memory(self) -> None:
        """Raises `UsageError` if it would outgrow memory."""
        capacity, row_bytes, memory = self._capacity, self._row_bytes, machine.memory_bytes()
        require(
            capacity * row_bytes <= memory,
            f"Replay.capacity = {capacity:,} needs about {format_bytes(capacity * row_bytes)}, but this process "
            f"may use {format_bytes(memory)}. Lower it to well under {memory // row_bytes:,}, or get more memory.",
        )
