"""Tells whether an array or an object that cannot be looked into has changed, without keeping a copy of it."""

import contextlib
import types
import warnings
import zlib
from collections.abc import Container, Hashable, Iterator
from typing import Any

import google_crc32c
import numpy as np

from runner.backends import lookup
from runner.interface.state import raw_bytes
from runner.walk.contents import Kind, access_to, contents_of, is_table, kind_of

# A large array is compared and saved in pieces of this size.
PIECE_BYTES = 2**23


def array_in(value: Any) -> np.ndarray:
    """The numbers of an array, or a copy of a tensor's. Raises TypeError if it has none that can be read."""
    if isinstance(value, np.ndarray):
        return value.view(np.ndarray)
    backend = lookup.of_tensor(value)
    assert backend
    try:
        array = np.asarray(backend.copy(value))
    except (RuntimeError, ValueError) as error:  # As after it was donated, or left behind by a trace.
        raise TypeError(str(error)) from None
    if array.dtype.hasobject:
        raise TypeError("it holds no numbers")
    return array


def memory_of(value: Any) -> Hashable:
    """Equal for two arrays or tensors that are the same numbers in the same memory."""
    backend = None if type(value) is np.ndarray else lookup.of_tensor(value)
    return backend.memory_of(value) if backend else id(value)


def pieces(array: np.ndarray) -> list[np.ndarray]:
    """Its bytes in row-major order."""
    data = np.frombuffer(raw_bytes(array), np.uint8)
    return [data[start : start + PIECE_BYTES] for start in range(0, len(data), PIECE_BYTES)]


def checksum_of_bytes(piece: np.ndarray) -> int:
    """Ten times as fast as zlib's."""
    return int(google_crc32c.value(piece))


def layout_of(array: np.ndarray) -> str:
    return f"{array.dtype.name}{list(array.shape)}"


def checksum_of(value: Any, known: Container[int]) -> int:
    checksum = 0
    for leaf in leaves_of(value, known):
        checksum = zlib.crc32(raw_bytes(leaf) if isinstance(leaf, np.ndarray) else ascii(leaf).encode(), checksum)
    return checksum


def leaves_of(root: Any, known: Container[int]) -> Iterator[Any]:
    """The values and arrays in it, at any depth. Objects below it whose id is `known` are not entered."""
    seen: dict[int, Any] = {}  # Holding an object keeps its id from being used again.
    stack = [root]
    while stack:
        value = stack.pop()
        kind = kind_of(value)
        if kind == "value":
            yield value
        elif id(value) not in seen and (value is root or id(value) not in known):
            seen[id(value)] = value
            if kind in ("array", "tensor"):
                with contextlib.suppress(TypeError):
                    yield array_in(value)
            else:
                stack += _parts_of(value, kind)


def _parts_of(value: Any, kind: Kind) -> list[Any]:
    if kind == "holder":
        attributes, items = contents_of(value)
        return [*attributes.values(), *(items or ()), *(items.values() if isinstance(items, dict) else ())]
    if isinstance(value, types.GeneratorType):
        # Where it waits is left out: that changes at its first step, even if it keeps nothing.
        return [dict(value.gi_frame.f_locals), value.gi_yieldfrom] if value.gi_frame else ["exhausted"]
    # Native code may raise anything, and then there is nothing to see.
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        if access := kind == "sealed" and access_to(value):
            try:
                return [access.get(value)]
            except OSError:  # A text file that is being iterated does not tell its place.
                return ["being iterated", value.buffer.tell()]
        if kind == "watched" and is_table(type(value)):
            columns = list(getattr(value, "columns", ()))
            return [np.asarray(value[name]) for name in columns] if columns else [np.asarray(value)]
        if kind == "watched" and hasattr(value, "cache_info"):
            return [value.cache_info().currsize]
        if kind == "watched":
            return list(value.__reduce_ex__(2)[1:3])
    return []
