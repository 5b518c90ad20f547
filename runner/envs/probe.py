"""A short seeded rollout that shows whether an environment still behaves as it did."""

import contextlib
import hashlib
from typing import Any, NamedTuple

import numpy as np

from runner.envs.actions import random_actions
from runner.envs.group import EnvGroup
from runner.envs.hooks import fault_in_hooks
from runner.envs.simulator import FIRST_SEED, Family
from runner.interface.state import raw_bytes
from runner.system import nest

NOT_REPEATABLE = "not repeatable"

# Few enough that chaotic dynamics cannot amplify rounding errors beyond the tolerance.
_STEPS = 32
_STEPS_PER_SUM = 8
_TOLERANCE = 1e-5


class Probe(NamedTuple):
    """The result of the probe.

    Attributes:
        behaviour: A hash of all discrete values, then sums of the floats, which can be compared with a tolerance.
        hook_fault: Why the environment's own `get_state` and `set_state` cannot be relied on, or None.
    """

    behaviour: Any
    hook_fault: str | None


def probe(family: Family) -> Probe:
    """Plays the same rollout twice and tests any hooks, with at most one environment open at a time."""
    plays = []
    for _ in range(2):
        with contextlib.closing(EnvGroup(family, 1, 0, FIRST_SEED, purpose="the probe before training")) as envs:
            plays.append(_play(envs))
    is_repeatable, simulator = same_behaviour(*plays), envs.members[0].simulator
    fault = None
    uses_hooks = simulator.hooks and simulator.restore_points != FIRST_SEED
    if uses_hooks and (why := fault_in_hooks(family, simulator.restore_points, is_repeatable=is_repeatable)):
        fault = f"get_state and set_state of {' and '.join(simulator.hooks)} cannot be relied on: {why}."
    return Probe(plays[0] if is_repeatable else NOT_REPEATABLE, fault)


def same_behaviour(one: Any, other: Any) -> bool:
    if not (isinstance(one, list) and isinstance(other, list) and len(one) == len(other)):
        return bool(one == other)
    return one[0] == other[0] and np.allclose(one[1:], other[1:], rtol=_TOLERANCE, atol=_TOLERANCE, equal_nan=True)


def _play(envs: EnvGroup) -> list[Any]:
    # Unlike Generator's, RandomState's streams are the same in every NumPy version.
    rng = np.random.RandomState(0)
    hasher = hashlib.sha256()
    sums = np.zeros((_STEPS // _STEPS_PER_SUM, 2))
    envs.start()
    for step in range(_STEPS):
        closing, _ = envs.step(random_actions(envs.spec.actions, envs.waiting().mask, rng))
        for rows in filter(None, (closing, envs.waiting())):
            seen = nest.leaves(rows.observation, "").values()
            for array in (*seen, rows.mask, rows.terminated, rows.truncated):
                if array.dtype.kind == "f":
                    sums[step // _STEPS_PER_SUM, 0] += _weighted_magnitude(array)
                else:
                    hasher.update(raw_bytes(array))
            sums[step // _STEPS_PER_SUM, 1] += _weighted_magnitude(rows.reward)
    return [hasher.hexdigest()[:16], *(float(f"{value:.9g}") for value in sums.ravel())]


def _weighted_magnitude(array: np.ndarray) -> float:
    """A sum that depends on the order and the signs of the elements. No term is negative, so nothing cancels."""
    values = np.nan_to_num(array.ravel().astype(np.float64), posinf=0, neginf=0)
    return float(np.sum(np.maximum(values, -0.5 * values) * np.linspace(1, 2, len(values))))
