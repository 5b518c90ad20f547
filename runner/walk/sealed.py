"""Objects that show their state only through a getter and a setter: random generators, buffers, futures and files."""

import array
import io
import random
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np

from runner.backends import lookup
from runner.backends.base import Access

_SEED_FIELDS = ("entropy", "spawn_key", "pool_size", "n_children_spawned")


def _seeds_of(sequence: Any) -> dict[str, Any] | None:
    return {name: getattr(sequence, name) for name in _SEED_FIELDS} if sequence is not None else None


def _set_bits(bits: Any, state: dict[str, Any]) -> None:
    # With its seed sequence, from which `spawn` makes further generators.
    bits.__setstate__((state["bits"], state["seeds"] and np.random.SeedSequence(**state["seeds"])))


def _set_buffer(buffer: Any, state: tuple[str, bytes]) -> None:
    buffer[:] = array.array(*state) if isinstance(buffer, array.array) else state[1]


def _from_seed(cls: Callable[[int], Any], _: Any) -> Any:
    return cls(0)


_ACCESS: dict[type, Access] = {
    random.Random: Access(random.Random.getstate, random.Random.setstate, _from_seed, is_random=True),
    np.random.RandomState: Access(
        lambda generator: generator.get_state(legacy=False),
        np.random.RandomState.set_state,
        lambda cls, state: cls(getattr(np.random, state["bit_generator"])(0)),
        is_random=True,
    ),
    np.random.BitGenerator: Access(
        lambda bits: {"bits": bits.state, "seeds": _seeds_of(bits.seed_seq)}, _set_bits, _from_seed, is_random=True
    ),
    np.random.SeedSequence: Access(
        _seeds_of, lambda sequence, state: sequence.__init__(**state), _from_seed, is_random=True
    ),
    bytearray: Access(lambda buffer: ("B", bytes(buffer)), _set_buffer, lambda cls, _: cls()),
    array.array: Access(lambda buffer: (buffer.typecode, bytes(buffer)), _set_buffer, lambda cls, state: cls(state[0])),
    Future: Access(Future.result, Future.set_result, lambda cls, _: cls()),
    io.IOBase: Access(lambda file: file.tell(), lambda file, place: file.seek(place)),
}


def may_be_sealed(cls: type) -> bool:
    return access_to_class(cls) is not None


def access_to_class(cls: type) -> Access | None:
    backend = lookup.of_class(cls)
    own = next((access for base, access in _ACCESS.items() if issubclass(cls, base)), None)
    return own or (backend.access_to(cls) if backend else None)


def access_to(value: Any) -> Access | None:
    """None for a file that is no input with a place in it, such as a log or a pipe, and for a job without a result."""
    if isinstance(value, Future) and (not value.done() or value.cancelled() or value.exception()):
        return None
    if isinstance(value, io.IOBase) and (value.closed or value.writable() or not value.seekable()):
        return None
    return None if isinstance(value, random.SystemRandom) else access_to_class(type(value))
