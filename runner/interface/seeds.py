"""Independent random streams from a run's one seed."""

import hashlib

import numpy as np


def derive(seed: int, *purpose: str | int) -> int:
    """A seed for one purpose. It has 31 bits, which every emulator accepts."""
    text = "/".join(map(str, (seed, *purpose)))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:4], "little") >> 1


def tensor_seed(rng: np.random.Generator) -> np.ndarray:
    """Draws a seed for TensorFlow's stateless random functions."""
    return rng.integers(2**31, size=2, dtype=np.int32)
