"""A short seeded play that shows whether an environment still behaves as it did."""

import contextlib
import hashlib
from typing import Any

import numpy as np

from runner import nest
from runner.envs.group import EnvGroup
from runner.envs.simulator import Family
from runner.specs import DiscreteActions
from runner.state import raw_bytes

NOT_REPEATABLE = "not repeatable"

# Few enough that chaotic dynamics cannot blow rounding up into a difference.
_STEPS = 32
_STEPS_PER_SUM = 8
_TOLERANCE = 1e-5


def probe(family: Family) -> Any:
    """A hash of everything discrete, then sums of the floats, which can be compared rounding aside."""
    first, second = _play(family), _play(family)
    return first if same_behaviour(first, second) else NOT_REPEATABLE


def same_behaviour(one: Any, other: Any) -> bool:
    if not (isinstance(one, list) and isinstance(other, list) and len(one) == len(other)):
        return bool(one == other)
    return one[0] == other[0] and np.allclose(one[1:], other[1:], rtol=_TOLERANCE, atol=_TOLERANCE, equal_nan=True)


def _play(family: Family) -> list[Any]:
    # Unlike Generator's, RandomState's streams are the same in every NumPy version.
    rng = np.random.RandomState(0)
    hasher = hashlib.sha256()
    sums = np.zeros((_STEPS // _STEPS_PER_SUM, 2))
    with contextlib.closing(EnvGroup(family, 1, seed=0, reseed_after_steps=_STEPS + 1)) as envs:
        envs.start()
        actions = envs.spec.actions
        for step in range(_STEPS):
            if isinstance(actions, DiscreteActions):
                action = np.where(envs.waiting().mask, rng.random_sample(actions.count), -1).argmax(axis=1)
            else:
                action = rng.uniform(-1, 1, (1, *actions.shape))
            closing, _ = envs.step(action)
            for rows in filter(None, (closing, envs.waiting())):
                seen = nest.leaves(rows.observation, "").values()
                for array in (*seen, rows.mask, rows.terminated, rows.truncated):
                    if array.dtype.kind == "f":
                        sums[step // _STEPS_PER_SUM, 0] += _weighted_size(array)
                    else:
                        hasher.update(raw_bytes(array))
                sums[step // _STEPS_PER_SUM, 1] += _weighted_size(rows.reward)
    return [hasher.hexdigest()[:16], *(float(f"{value:.9g}") for value in sums.ravel())]


def _weighted_size(array: np.ndarray) -> float:
    """Changes with the order and the signs of the elements. No term is negative, so nothing cancels."""
    values = np.nan_to_num(array.ravel().astype(np.float64), posinf=0, neginf=0)
    return float(np.sum(np.maximum(values, -0.5 * values) * np.linspace(1, 2, len(values))))
