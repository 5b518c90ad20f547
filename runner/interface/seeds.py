"""Every random stream of a run, from its one seed.

Each purpose derives a seed of its own. Agents, environments and libraries may also draw from the global generators,
which are those of `random`, NumPy and the agent's framework, so each of them gets its own state of these.
"""

import contextlib
import ctypes
import hashlib
import random
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from runner.backends.base import GlobalGenerator
from runner.interface.state import State


def derive(seed: int, *purpose: str | int) -> int:
    """A seed for one purpose. It has 31 bits, which every emulator accepts."""
    text = "/".join(map(str, (seed, *purpose)))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:4], "little") >> 1


def tensor_seed(rng: np.random.Generator) -> np.ndarray:
    """Draws a seed for TensorFlow's stateless random functions."""
    return rng.integers(2**31, size=2, dtype=np.int32)


class GlobalGenerators:
    def __init__(self) -> None:
        self.of_framework: dict[str, GlobalGenerator] = {}
        self.swap_device: Callable[[Any], Any] | None = None

    def seed(self, seed: int) -> None:
        # Several are Mersenne Twisters, so each gets a seed of its own.
        random.seed(derive(seed, "random"))
        np.random.seed(derive(seed, "numpy"))
        for name, generator in self.of_framework.items():
            generator.seed(derive(seed, name))

    def get_state(self) -> State:
        version, words, spare_normal = random.getstate()
        return {
            "random": [version, np.array(words, np.uint32), spare_normal],
            "numpy": np.random.get_state(legacy=False),
            **{name: generator.get_state() for name, generator in self.of_framework.items()},
        }

    def set_state(self, state: State) -> None:
        """A generator that has no saved state, as a GPU's after a move from a CPU, stays as it is."""
        version, words, spare_normal = state["random"]
        random.setstate((version, tuple(words.tolist()), spare_normal))
        np.random.set_state(state["numpy"])
        for name in self.of_framework.keys() & state.keys():
            self.of_framework[name].set_state(state[name])


ALL = GlobalGenerators()
# Those of which each environment has a state of its own, swapped in at every step.
QUICK = GlobalGenerators()


def include(generators: Mapping[str, GlobalGenerator]) -> None:
    """Takes those of the agent's framework."""
    ALL.of_framework = dict(generators)
    QUICK.of_framework = {name: generator for name, generator in generators.items() if generator.is_quick}
    # Otherwise an environment's tensors would land on the agent's GPU, and draw from the agent's generator there.
    QUICK.swap_device = next((each.swap_device for each in QUICK.of_framework.values()), None)


@contextlib.contextmanager
def seeded_entropy(seed: int) -> Iterator[None]:
    """Inside `with`, a NumPy generator that is made without a seed gets one that follows from this one."""
    module: Any = np.random.bit_generator
    fresh, module.randbits = module.randbits, random.Random(seed).getrandbits
    try:
        yield
    finally:
        module.randbits = fresh


def _memory_of(owner: object, sample: object, known: bytes) -> memoryview:
    """The bytes of `owner` that lie where `sample`, an object of the same type, holds `known`."""
    assert type(owner) is type(sample)
    offset = ctypes.string_at(id(sample), type(sample).__basicsize__).index(known)
    field: Any = (ctypes.c_ubyte * len(known)).from_address(id(owner) + offset)
    field.owner = owner  # Keeps the memory alive.
    return memoryview(field).cast("B")


def _find_states() -> tuple[memoryview, memoryview, memoryview]:
    """Python's twister, NumPy's twister, and the second normal draw that NumPy keeps from each pair."""
    python, twister, legacy = random.Random(0), np.random.MT19937(0), np.random.RandomState(0)
    *words, position = python.getstate()[1]
    theirs, in_use = twister.state["state"], _NUMPY._bit_generator
    legacy.standard_normal()
    return (
        _memory_of(_PYTHON, python, struct.pack("i624I", position, *words)),
        _memory_of(
            in_use if type(in_use) is np.random.MT19937 else twister,
            twister,
            struct.pack("624Ii", *theirs["key"], theirs["pos"]),
        ),
        _memory_of(_NUMPY, legacy, struct.pack("id", 1, legacy.get_state(legacy=False)["gauss"])),
    )


_PYTHON: Any = random.random.__self__  # type: ignore[attr-defined]
_NUMPY: Any = np.random.random.__self__  # type: ignore[attr-defined]
_PYTHON_TWISTER, _NUMPY_TWISTER, _NUMPY_SPARE = _find_states()


def raw_states() -> tuple[bytes, bytes, bytes, float | None]:
    """Those of `random` and NumPy as they lie in memory, which is quick to take and to compare."""
    return _PYTHON_TWISTER.tobytes(), _NUMPY_TWISTER.tobytes(), _NUMPY_SPARE.tobytes(), _PYTHON.gauss_next


def portable_states(raw: tuple[bytes, bytes, bytes, float | None]) -> State:
    """What `raw_states` gave, for `GlobalGenerators.set_state`."""
    now = raw_states()
    _PYTHON_TWISTER[:], _NUMPY_TWISTER[:], _NUMPY_SPARE[:], _PYTHON.gauss_next = raw
    state = GlobalGenerators().get_state()
    _PYTHON_TWISTER[:], _NUMPY_TWISTER[:], _NUMPY_SPARE[:], _PYTHON.gauss_next = now
    return state


class OwnGenerators:
    """Inside `with`, the global generators have this object's state. Afterwards they are as they were.

    It swaps the states of `random` and NumPy as bytes, in a microsecond. Their own getters and setters would take
    200, which is more than a whole step of DQN on CartPole.
    """

    def __init__(self, seed: int, generators: GlobalGenerators = ALL) -> None:
        self._parked = raw_states()
        self._parked_of_framework = {each: each.get_state() for each in generators.of_framework.values()}
        self._swap_device, self._parked_device = generators.swap_device, None
        with self:
            generators.seed(seed)

    def __enter__(self, *_: object) -> None:
        parked, self._parked = self._parked, raw_states()
        _PYTHON_TWISTER[:], _NUMPY_TWISTER[:], _NUMPY_SPARE[:], _PYTHON.gauss_next = parked
        for generator, state in self._parked_of_framework.items():
            self._parked_of_framework[generator] = generator.get_state()
            generator.set_state(state)
        if self._swap_device:
            self._parked_device = self._swap_device(self._parked_device)

    __exit__ = __enter__
