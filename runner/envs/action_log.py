"""The actions and the checksums of journals, which are noted for all environments at once."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from runner.envs.simulator import Row
from runner.envs.streams import Copies
from runner.interface.specs import ContinuousActions, DiscreteActions, EnvSpec
from runner.interface.state import FOUND, Blob, State
from runner.system import nest

_CHUNK_BYTES, _CHUNKS_OF_A_BATCH = 2**17, 32
_SHORT_BYTES = 2048
_MANY_NUMBERS, _STEPS_FOR_EACH_SAMPLE = 2**16, 16
_MAX_RECENT_STEPS, _MAX_RECENT_BYTES = 1024, 2**22


class ActionLogs:
    """Each simulator's actions since its restore point. Full chunks are blobs, so a save writes only what is new.

    The recent steps of the whole group lie together, and are dealt out now and then.

    Attributes:
        bytes_per_step: What one step of one copy adds.
    """

    def __init__(self, spec: EnvSpec, *, is_batch: bool) -> None:
        actions, count = spec.actions, 1 if is_batch else spec.envs
        self._dtype, self._shape = np.dtype(actions.dtype), actions.shape
        if is_batch:
            self._shape = (spec.envs, *actions.shape)
            if not isinstance(actions, ContinuousActions):
                most = actions.count if isinstance(actions, DiscreteActions) else max(actions.counts)
                self._dtype = np.min_scalar_type(most - 1)
        self.bytes_per_step = math.prod(actions.shape) * self._dtype.itemsize
        self._step_bytes = math.prod(self._shape) * self._dtype.itemsize
        least = _CHUNK_BYTES * (_CHUNKS_OF_A_BATCH if is_batch else 1)
        self._chunk_bytes = least + -least % self._step_bytes  # Whole steps.
        self._full: list[list[Blob]] = [[] for _ in range(count)]
        self._open = [bytearray() for _ in range(count)]
        self._recent: list[bytes] = []
        self._skipped = [0] * count  # How many of the recent steps came before each restore point.
        self._max_recent = min(_MAX_RECENT_STEPS, max(1, _MAX_RECENT_BYTES // (self._step_bytes * count)))

    def add(self, actions: np.ndarray, chosen: Sequence[int] | None) -> None:
        """`actions` has a row for each copy, of which only the `chosen` simulators' count."""
        actions = actions if actions.dtype is self._dtype else actions.astype(self._dtype)
        if chosen is None:
            self._recent.append(actions.tobytes())
            if len(self._recent) >= self._max_recent:
                self._deal_out()
            return
        by_simulator = actions.reshape(len(self._open), -1)
        for index in chosen:
            self.extend(index, by_simulator[index])

    def extend(self, index: int, actions: np.ndarray) -> None:
        self._deal_out()
        self._append(index, actions.tobytes())

    def clear(self, index: int) -> None:
        self._full[index], self._open[index], self._skipped[index] = [], bytearray(), len(self._recent)

    def steps(self, index: int) -> int:
        dealt = (len(self._full[index]) * self._chunk_bytes + len(self._open[index])) // self._step_bytes
        return dealt + len(self._recent) - self._skipped[index]

    def get_state(self, index: int) -> State:
        self._deal_out()
        return {"earlier_actions": list(self._full[index]), "actions": self._as_actions(self._open[index])}

    def _deal_out(self) -> None:
        if recent := self._recent:
            block = np.frombuffer(b"".join(recent), f"V{self._step_bytes}").reshape(len(recent), -1)
            for index, skipped in enumerate(self._skipped):
                self._append(index, block[skipped:, index].tobytes())
            self._recent, self._skipped = [], [0] * len(self._open)

    def _append(self, index: int, data: bytes) -> None:
        still_open = self._open[index]
        still_open += data
        while len(still_open) >= self._chunk_bytes:
            self._full[index].append(Blob({"actions": self._as_actions(still_open[: self._chunk_bytes])}))
            del still_open[: self._chunk_bytes]

    def _as_actions(self, data: bytearray) -> np.ndarray:
        return np.frombuffer(bytes(data), self._dtype).reshape(-1, *self._shape)


class Checksums:
    """For each simulator, that of all rows since its restore point. A batch has one for all its copies.

    That of a large batch has only a sample of its observations, as summing all would take longer than its steps.
    """

    def __init__(self, spec: EnvSpec, *, is_batch: bool) -> None:
        self.values = [0] * (1 if is_batch else spec.envs)
        leaves = nest.leaves(spec.observation, "").values()
        self._samples = is_batch and spec.envs * sum(math.prod(each.shape) for each in leaves) > _MANY_NUMBERS
        self._all_legal = np.ones((spec.envs, *spec.mask.shape), bool)

    def add(self, copies: Copies, rows: Row) -> None:
        observation, reward, _, terminated, truncated, mask, _ = rows
        seen: Any = nest.leaves(observation, "").values() if type(observation) is dict else (observation,)
        if self._samples and self.values[0] % _STEPS_FOR_EACH_SAMPLE:  # The sum so far picks the same in a replay.
            seen = ()
        parts: tuple[Any, ...] = (
            reward,
            terminated,
            truncated,
            *seen,
            self._all_legal[: len(reward)] if mask is None else mask,
        )
        values = self.values
        if len(values) == 1:
            for part in parts:
                values[0] = crc32(part, values[0])
            return
        columns = [part.reshape(len(reward), -1).view(np.uint8) for part in parts]
        if sum(each.shape[1] for each in columns) <= _SHORT_BYTES:  # Then one pass is quicker than one for each part.
            packed = np.concatenate(columns, axis=1)
            columns = [packed.view(f"V{packed.shape[1]}").ravel().tolist()]
        for column in columns:
            if isinstance(copies, slice):
                values[:] = map(crc32, column, values)
            else:
                for index, data in zip(copies.tolist(), column, strict=True):
                    values[index] = crc32(data, values[index])


def saved_chunks(state: State) -> list[np.ndarray]:
    return [*(blob.arrays["actions"] for blob in state["earlier_actions"]), state["actions"]]


def saved_actions(state: State, skipped: int) -> Iterator[np.ndarray]:
    return itertools.islice(itertools.chain.from_iterable(saved_chunks(state)), skipped, None)


def saved_steps(state: State) -> int:
    """Those that a resume replays, summed over a batch: without the ones before the journal's shortcut."""
    steps = sum(map(len, saved_chunks(state))) - (int(state[FOUND]["steps"]) if FOUND in state else 0)
    return steps * state.get("copies", 1)
