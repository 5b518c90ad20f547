"""Turns the rows that environments give into time steps and episodes, on whole arrays."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from runner.envs.simulator import Row
from runner.interface.agent import TimeStep
from runner.interface.specs import ArraySpec, EnvSpec
from runner.interface.state import State
from runner.system import nest

Copies: TypeAlias = np.ndarray | slice  # Their numbers, in rising order, or ALL.
ALL = slice(None)


class Episode(NamedTuple):
    """A whole game. `score` sums the environment's raw rewards, and `shaped` the rewards after its wrappers.

    `info` has the numbers in the info of its last step, once it is over.
    """

    score: float
    length: int
    shaped: float = 0.0
    info: Mapping[str, float] = {}


class Episodes(NamedTuple):
    """Several of them, as arrays. In `info`, NaN stands for no number, and infinity for one that is not finite."""

    copy: np.ndarray
    score: np.ndarray
    length: np.ndarray
    shaped: np.ndarray
    info: Mapping[str, np.ndarray]

    @classmethod
    def of(cls, episodes: Sequence[Episode]) -> "Episodes":
        scores, lengths, shaped, infos = zip(*episodes, strict=True)
        return cls(np.arange(len(episodes)), np.array(scores), np.array(lengths), np.array(shaped), as_columns(infos))

    def by_copy(self) -> dict[int, Episode]:
        infos = [
            {key: float(each[index]) for key, each in self.info.items() if not math.isnan(each[index])}
            for index in range(len(self.copy))
        ]
        episodes = map(Episode, self.score.tolist(), self.length.tolist(), self.shaped.tolist(), infos)
        return dict(zip(self.copy.tolist(), episodes, strict=True))


def as_columns(infos: Sequence[Mapping[str, float]]) -> dict[str, np.ndarray]:
    keys = {key: None for each in infos for key in each}
    return {key: np.array([each.get(key, math.nan) for each in infos]) for key in keys}


@functools.cache
def nobody(count: int) -> np.ndarray:
    """Flags that are all False. Whoever gets this very array need not look into it."""
    flags = np.zeros(count, bool)
    flags.flags.writeable = False
    return flags


class Streams:
    """Keeps each copy's latest row and the totals of its episode, and each seat's frames and last action.

    It takes over the arrays that it is given, and hands out only copies.

    Attributes:
        acting: The copies that wait for an action. Those of a batch may be resetting instead.
    """

    def __init__(self, spec: EnvSpec, *, shapes_rewards: bool) -> None:
        count = spec.envs
        self.acting: Copies = ALL
        self.numbers = np.arange(count)
        self._spec, self._has_seats, self._nobody = spec, spec.seats > 1, nobody(count)
        self._is_stacked = any(leaf.frames > 1 for leaf in nest.leaves(spec.observation, "").values())
        # These two have a row for each stream, and the others for each copy.
        self._observation = nest.map_leaves(
            lambda leaf: np.zeros((spec.streams, *leaf.shape), leaf.dtype), spec.observation
        )
        self._action = np.zeros((spec.streams, *spec.actions.shape), spec.actions.dtype)
        self._stream, self._reward = self.numbers * spec.seats, np.zeros(count)
        self._first = self._terminated = self._truncated = self._nobody
        self._mask = self._all_legal = np.ones((count, *spec.mask.shape), bool)
        self._score = np.zeros(count)
        self._shaped = np.zeros(count) if shapes_rewards else self._score
        self._clock, self._began = 0, np.zeros(count, int)  # Their difference is each episode's length.

    @property
    def lengths(self) -> np.ndarray:
        return self._clock - self._began

    def add_step(self, copies: Copies, actions: np.ndarray, score: np.ndarray, shaped: np.ndarray) -> None:
        """`actions` has a row for each copy, and the others for each of these."""
        if copies is ALL and not self._has_seats:
            self._action = actions
            self._clock += 1
            self._score += score
        else:
            self._action[self._stream[copies]] = actions[copies]
            self._began[copies] -= 1
            self._score[copies] += score
        if self._shaped is not self._score:
            self._shaped[copies] += shaped

    def take_back_step(self, copies: np.ndarray) -> None:
        """These have only been reset, which is no part of an episode."""
        self._began[copies] += 1

    def begin_episodes(self, copies: Copies) -> None:
        self._score[copies] = self._shaped[copies] = 0
        self._began[copies] = self._clock

    def add(self, copies: Copies, rows: Row) -> None:
        """One row for each of these copies, in the agent's forms but with a single frame."""
        observation, reward, first, terminated, truncated, mask, seat = rows
        streams = copies
        if self._has_seats:
            self._stream[copies] = streams = self.numbers[copies] * self._spec.seats + seat
        if self._is_stacked:
            stacks = nest.map_leaves(lambda leaf: leaf[streams], self._observation)
            push = functools.partial(push_frames, first=first)
            observation = nest.map_leaves(push, self._spec.observation, observation, stacks)
        if streams is ALL:
            self._observation, self._reward, self._mask = observation, reward, self._all_legal if mask is None else mask
            self._first, self._terminated, self._truncated = first, terminated, truncated
        else:
            put(self._observation, streams, observation)
            self._put(copies, rows)

    def find_acting(self) -> None:
        closed = self._terminated | self._truncated
        self.acting = (~closed).nonzero()[0] if closed.any() else ALL

    def time_step(self, copies: Copies) -> TimeStep:
        """Their latest rows."""
        if copies is ALL and not self._has_seats:
            stream, action, reward, first = self._stream.copy(), self._action.copy(), self._reward, self._first.copy()
            observation = self._observation
            observation = (
                nest.map_leaves(np.ndarray.copy, observation) if type(observation) is dict else observation.copy()
            )
            mask, terminated, truncated = self._mask.copy(), self._terminated.copy(), self._truncated.copy()
        else:
            at = self.numbers if isinstance(copies, slice) else copies
            stream, reward, first = self._stream[at], self._reward[at], self._first[at]
            action, mask = self._action.take(stream, axis=0), self._mask.take(at, axis=0)
            observation = nest.map_leaves(lambda leaf: leaf.take(stream, axis=0), self._observation)
            terminated, truncated = self._terminated[at], self._truncated[at]
        if self._first is not self._nobody:
            action[first] = 0
        return TimeStep(stream, action, reward.astype(np.float32), observation, mask, first, terminated, truncated)

    def episodes(self, copies: np.ndarray, info: Mapping[str, np.ndarray]) -> Episodes:
        """Theirs so far."""
        return Episodes(copies, self._score[copies], self._clock - self._began[copies], self._shaped[copies], info)

    def get_place(self, at: int | slice) -> State:
        """Where one copy is in its episode, or ALL of them."""
        stream, length = self._stream[at], self._clock - self._began[at]
        waiting = {
            "observation": nest.map_leaves(lambda leaf: leaf[stream, ...], self._observation),
            "reward": self._reward[at],
            "first": self._first[at],
            "terminated": self._terminated[at],
            "truncated": self._truncated[at],
            "mask": self._mask[at],
            "seat": stream % self._spec.seats,
        }
        place = {
            "waiting": waiting,
            "episode": {"score": self._score[at], "length": length, "shaped": self._shaped[at]},
        }
        place = nest.map_leaves(lambda leaf: leaf.item() if isinstance(leaf, np.generic) else leaf.copy(), place)
        return place | {"waiting": place["waiting"] | {"action": self._last_actions(stream, self._first[at])}}

    def set_place(self, at: int | slice, place: State) -> None:
        row, episode = place["waiting"], place["episode"]
        self._stream[at] = stream = self.numbers[at] * self._spec.seats + row["seat"]
        put(self._observation, stream, row["observation"])
        self._action[stream] = row["action"]
        self._put(at, Row(None, *(row[name] for name in Row._fields[1:])))
        self._shaped[at], self._score[at] = episode["shaped"], episode["score"]
        self._began[at] = self._clock - episode["length"]

    def _last_actions(self, streams: Any, first: Any) -> np.ndarray:
        actions = self._action[streams, ...].copy()
        actions[first] = 0
        return actions if np.any(first) else actions[()]  # Only so do stored runs keep their digests.

    def _put(self, at: Any, rows: Row) -> None:
        """All but the observations."""
        self._reward[at] = rows.reward
        self._first = _with(self._first, at, rows.first)
        self._terminated = _with(self._terminated, at, rows.terminated)
        self._truncated = _with(self._truncated, at, rows.truncated)
        if rows.mask is not None or self._mask is not self._all_legal:
            self._mask = self._mask.copy() if self._mask is self._all_legal else self._mask
            self._mask[at] = True if rows.mask is None else rows.mask


def put(arrays: nest.Nest, at: Any, rows: nest.Nest) -> None:
    if type(arrays) is dict:
        for key, each in arrays.items():
            put(each, at, rows[key])
    else:
        arrays[at] = rows


def _with(flags: np.ndarray, at: Any, values: np.ndarray) -> np.ndarray:
    flags = flags if flags.flags.writeable else flags.copy()
    flags[at] = values
    return flags


def joined(steps: Sequence[TimeStep], seats: int) -> TimeStep:
    """Ordered by environment. The rows of one keep their order."""
    order = np.argsort(np.concatenate([each.stream for each in steps]) // seats, kind="stable")
    return TimeStep(**nest.map_leaves(lambda *parts: np.concatenate(parts)[order], *map(vars, steps)))


def push_frames(spec: ArraySpec, frames: np.ndarray, stacks: np.ndarray, first: np.ndarray) -> np.ndarray:
    """Adds a frame to each of the stacks, in place. Before an episode's `first` frame come zeros."""
    if spec.frames == 1:
        return frames
    depth, flat = frames.shape[-1], stacks.reshape(-1)
    # One flat shift moves every pixel's frames down; what spills into the newest slot is replaced next.
    flat[:-depth] = flat[depth:]
    stacks[first] = 0
    stacks[..., -depth:] = frames
    return stacks
