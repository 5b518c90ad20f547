"""The newest rows of an append-only table, saved as chunks that never change.

Each frame is compressed against a recent key frame, so that any one of them unpacks in microseconds.
"""

import bisect
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import lz4.block
import numpy as np

from runner.interface.specs import ArraySpec
from runner.interface.state import Blob, State
from runner.system.errors import RefusedError

_Arena: TypeAlias = bytearray | memoryview

_MIN_PACKED_BYTES = 512
_MAX_CHUNK_ROWS = 16_384
_MAX_CHUNK_BYTES = 2**27
# Most Atari games pack tighter than this.
_ASSUMED_PACKING_RATIO = 16
_FRAMES_PER_KEY = 32
_MAX_PACKING_RATIO = 255  # LZ4's own limit.


class _Address(NamedTuple):
    """Where a frame and its key frame lie in an arena. A key frame has age 0 and is its own key."""

    start: int
    end: int
    key_start: int
    key_end: int
    age: int


_ADDRESS = ArraySpec((len(_Address._fields),), "uint32")


class _Chunk(NamedTuple):
    first_id: int
    arena: _Arena
    blob: Blob


def _is_packed(spec: ArraySpec) -> bool:
    return spec.nbytes >= _MIN_PACKED_BYTES and np.dtype(spec.dtype).itemsize == 1


def bytes_per_row(columns: Mapping[str, ArraySpec]) -> int:
    """An estimate. Columns are held twice: in a ring, to be read quickly, and in their chunk, to be saved."""
    return sum(
        2 * _ADDRESS.nbytes + spec.nbytes // _ASSUMED_PACKING_RATIO if _is_packed(spec) else 2 * spec.nbytes
        for spec in columns.values()
    )


class RowLog:
    """Rows have the ids 0, 1, 2 and so on. Those from `oldest` up to `end`, exclusive, can be read.

    Each column is a ring indexed by id modulo capacity. For a column of frames the ring holds addresses, and
    the packed frames lie in the arena of the row's chunk.
    """

    def __init__(self, columns: Mapping[str, ArraySpec], capacity: int) -> None:
        self.capacity = capacity
        self.oldest = self.end = 0
        self._packed = {name: spec for name, spec in columns.items() if _is_packed(spec)}
        stored = dict(columns) | dict.fromkeys(self._packed, _ADDRESS)
        self._rings = {name: np.zeros((capacity, *spec.shape), spec.dtype) for name, spec in stored.items()}
        row_bytes = sum(spec.nbytes for spec in columns.values())
        self._chunk_rows = max(1, min(_MAX_CHUNK_ROWS, capacity // 4, _MAX_CHUNK_BYTES // row_bytes))
        self._sealed: list[_Chunk] = []
        self._open_chunk()

    @classmethod
    def of_saved(cls, state: State, known: Mapping[str, ArraySpec]) -> "RowLog":
        """For reading. The state lacks the shapes of packed columns, so those that are not `known` are flat bytes."""
        columns = dict(known)
        for blob in state["chunks"][:1]:
            for key, column in blob.arrays.items():
                if key.startswith("column.") and (name := key.removeprefix("column.")) not in known:
                    columns[name] = ArraySpec(column.shape[1:], column.dtype.name)
                    if columns[name] == _ADDRESS:
                        size = _frame_size(blob.arrays["arena"].data, _Address(*column[0].tolist()))
                        columns[name] = ArraySpec((size,), "uint8")
        end = int(state["chunks"][-1].arrays["ids"][1]) if state["chunks"] else 0
        log = cls(columns, max(1, end - state["oldest"]))
        log.set_state(state)
        return log

    @property
    def names(self) -> list[str]:
        return list(self._rings)

    def append(self, row: Mapping[str, Any], like: int) -> None:
        """`like` is the id of a row with similar frames, or -1."""
        for name, ring in self._rings.items():
            value = row[name]
            if name in self._packed:
                near = _Address(*ring[like % self.capacity].tolist()) if like >= self._open_id else None
                value = _append_frame(self._arena, np.asarray(value, self._packed[name].dtype).tobytes(), near)
            ring[self.end % self.capacity] = value
        self.end += 1
        self.oldest = max(self.oldest, self.end - self.capacity)
        if self.end - self._open_id == self._chunk_rows:
            self._seal(self._open_rows())
        self._drop_dead_chunks()

    def read(self, name: str, ids: np.ndarray) -> np.ndarray:
        if name not in self._packed:
            return self._rings[name][ids % self.capacity]
        spec = self._packed[name]
        unique, places = np.unique(ids, return_inverse=True)
        wanted, addresses = unique.tolist(), self._rings[name][unique % self.capacity].tolist()
        unpacked: list[bytes] = []
        while (start := len(unpacked)) < len(wanted):
            arena, end_id = self._arena_of(wanted[start])
            unpacked += _read_frames(arena, addresses[start : bisect.bisect_left(wanted, end_id)], spec.nbytes)
        joined = bytearray().join([unpacked[place] for place in places.ravel().tolist()])
        return np.frombuffer(joined, spec.dtype).reshape(*ids.shape, *spec.shape)

    def get_state(self) -> State:
        chunks = [chunk.blob for chunk in self._sealed]
        return {"oldest": self.oldest, "chunks": [*chunks, self._open_rows()] if self.end else []}

    def set_state(self, state: State) -> None:
        """Works with any capacity: a smaller one keeps the newest rows."""
        blobs = state["chunks"]
        self.end = int(blobs[-1].arrays["ids"][1]) if blobs else 0
        self.oldest = max(state["oldest"], self.end - self.capacity)
        self._sealed = []
        self._open_chunk()
        for blob in blobs:
            first_id, end_id = blob.arrays["ids"].tolist()
            ids = np.arange(max(first_id, self.oldest), end_id)
            for name, ring in self._rings.items():
                ring[ids % self.capacity] = self._column(blob, name)[ids - first_id]
            if blob is blobs[-1] and end_id - first_id < self._chunk_rows:
                self._open_id, self._arena = first_id, bytearray(blob.arrays["arena"].data)
            else:
                self._seal(blob)
        self._drop_dead_chunks()

    def _column(self, blob: Blob, name: str) -> np.ndarray:
        column, ring = blob.arrays.get(f"column.{name}"), self._rings[name]
        if column is None or (column.shape[1:], column.dtype) != (ring.shape[1:], ring.dtype):
            raise RefusedError(
                f"The saved replay has no column {name} like this agent's.\n"
                "To keep the layers that still fit:  fork it with --weights_only"
            )
        return column

    def _arena_of(self, row_id: int) -> tuple[_Arena, int]:
        """The arena of the row's chunk, and the id at which the next chunk starts."""
        if row_id >= self._open_id:
            return self._arena, self.end
        later = bisect.bisect(self._sealed, row_id, key=operator.attrgetter("first_id"))
        end_id = self._sealed[later].first_id if later < len(self._sealed) else self._open_id
        return self._sealed[later - 1].arena, end_id

    def _open_chunk(self) -> None:
        self._open_id, self._arena = self.end, bytearray()

    def _open_rows(self) -> Blob:
        slots = np.arange(self._open_id, self.end) % self.capacity
        columns = {f"column.{name}": ring[slots] for name, ring in self._rings.items()}
        arena = np.frombuffer(bytes(self._arena), np.uint8)
        return Blob({"ids": np.array([self._open_id, self.end], np.int64), "arena": arena, **columns})

    def _seal(self, blob: Blob) -> None:
        self._sealed.append(_Chunk(int(blob.arrays["ids"][0]), blob.arrays["arena"].data, blob))
        self._open_chunk()

    def _drop_dead_chunks(self) -> None:
        """Called whenever `oldest` moves, so that a restored log lists the same chunks as one that never stopped."""
        while len(self._sealed) > 1 and self._sealed[1].first_id <= self.oldest:
            del self._sealed[0]


def _append_frame(arena: bytearray, frame: bytes, like: _Address | None) -> _Address:
    """Packs a frame onto the arena. `like` is a similar frame in it, usually the one before."""
    start = len(arena)
    if like is None or like.age + 1 == _FRAMES_PER_KEY:
        arena += _pack(frame, b"")
        return _Address(start, len(arena), start, len(arena), 0)
    arena += _pack(frame, lz4.block.decompress(arena[like.key_start : like.key_end], len(frame)))
    return _Address(start, len(arena), like.key_start, like.key_end, like.age + 1)


def _read_frames(arena: _Arena, addresses: Sequence[Sequence[int]], size: int) -> list[bytes]:
    """Unpacks frames of `size` bytes. Neighbours that share a key unpack it once."""
    frames, key, key_at = [], b"", None
    for start, end, key_start, key_end, age in addresses:
        if key_start != key_at:
            key, key_at = lz4.block.decompress(arena[key_start:key_end], size), key_start
        frames.append(lz4.block.decompress(arena[start:end], size, dict=key) if age else key)
    return frames


def _frame_size(arena: _Arena, address: _Address) -> int:
    """The unpacked size of a frame."""
    packed = arena[address.key_start : address.key_end]
    return len(lz4.block.decompress(packed, _MAX_PACKING_RATIO * len(packed)))


def _pack(frame: bytes, key: bytes) -> bytes:
    # As a dictionary the key also matches what has moved, which an XOR with it would not.
    return lz4.block.compress(frame, mode="high_compression", compression=3, store_size=False, dict=key)
