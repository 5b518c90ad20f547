"""Compression of frames against a recent key frame, so that any one of them unpacks in microseconds."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import lz4.block

Arena: TypeAlias = bytearray | memoryview

_FRAMES_PER_KEY = 32
_MAX_PACKING_RATIO = 255  # LZ4's own limit.


class Address(NamedTuple):
    """Where a frame and its key frame lie in an arena. A key frame has age 0 and is its own key."""

    start: int
    end: int
    key_start: int
    key_end: int
    age: int


def append(arena: bytearray, frame: bytes, like: Address | None) -> Address:
    """Packs a frame onto the arena. `like` is a similar frame in it, usually the one before."""
    start = len(arena)
    if like is None or like.age + 1 == _FRAMES_PER_KEY:
        arena += _pack(frame, b"")
        return Address(start, len(arena), start, len(arena), 0)
    arena += _pack(frame, lz4.block.decompress(arena[like.key_start : like.key_end], len(frame)))
    return Address(start, len(arena), like.key_start, like.key_end, like.age + 1)


def read(arena: Arena, addresses: Sequence[Sequence[int]], size: int) -> list[bytes]:
    """Unpacks frames of `size` bytes. Neighbours that share a key unpack it once."""
    frames, key, key_at = [], b"", None
    for start, end, key_start, key_end, age in addresses:
        if key_start != key_at:
            key, key_at = lz4.block.decompress(arena[key_start:key_end], size), key_start
        frames.append(lz4.block.decompress(arena[start:end], size, dict=key) if age else key)
    return frames


def size_of(arena: Arena, address: Address) -> int:
    """The unpacked size of a frame."""
    packed = arena[address.key_start : address.key_end]
    return len(lz4.block.decompress(packed, _MAX_PACKING_RATIO * len(packed)))


def _pack(frame: bytes, key: bytes) -> bytes:
    # As a dictionary the key also matches what has moved, which an XOR with it would not.
    return lz4.block.compress(frame, mode="high_compression", compression=3, store_size=False, dict=key)
