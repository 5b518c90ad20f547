"""A layer's initial kernel and bias. They are drawn by NumPy, so that they do not depend on the device."""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

Shape = tuple[int, ...]
Initializer = Callable[[Shape, np.random.Generator], tuple[np.ndarray, np.ndarray]]


def fan_in(shape: Shape, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A kernel and a bias, both uniform within ±1/sqrt(inputs), as in DeepMind's agents."""
    bound = 1 / math.sqrt(math.prod(shape[:-1]))
    return rng.uniform(-bound, bound, shape), rng.uniform(-bound, bound, shape[-1])


def wide_fan_in(shape: Shape, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A uniform kernel with a variance of 1/(sqrt(3) inputs), and a zero bias, as in Dopamine's C51 and Rainbow."""
    bound = math.sqrt(math.sqrt(3) / math.prod(shape[:-1]))
    return rng.uniform(-bound, bound, shape), np.zeros(shape[-1])


def glorot(shape: Shape, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The uniform kernel of Glorot and Bengio (2010), and a zero bias."""
    bound = math.sqrt(6 / (math.prod(shape[:-2]) * (shape[-2] + shape[-1])))
    return rng.uniform(-bound, bound, shape), np.zeros(shape[-1])


def orthogonal(gain: float) -> Initializer:
    return lambda shape, rng: (gain * orthonormal(shape, rng), np.zeros(shape[-1]))


def orthonormal(shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """A kernel whose rows or columns, whichever are fewer, are orthonormal (Saxe et al., 2014)."""
    sides = (math.prod(shape[:-1]), shape[-1])
    # Not NumPy's QR, whose rounding may depend on the number of cores.
    with tf.device("CPU"):
        q, r = (each.numpy() for each in tf.linalg.qr(rng.standard_normal((max(sides), min(sides)))))
    q = q * np.sign(np.diag(r))
    return (q if sides[0] >= sides[1] else q.T).reshape(shape)
