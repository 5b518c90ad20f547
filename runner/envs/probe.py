"""A short seeded rollout that shows whether an environment still behaves as it did."""

import contextlib
import hashlib
import time
from typing import Any, NamedTuple

import numpy as np

from runner.envs.actions import random_actions
from runner.envs.group import EnvGroup
from runner.envs.hooks import fault_in_hooks
from runner.envs.shared_state import SharedState
from runner.envs.simulator import FIRST_SEED, Family, Simulator
from runner.interface.agent import TimeStep
from runner.interface.packing import digest_of
from runner.interface.state import raw_bytes
from runner.system import nest
from runner.walk.held import Held, differing, weighted_magnitude

NOT_REPEATABLE = "not repeatable"

# Few enough that chaotic dynamics cannot amplify rounding errors beyond the tolerance.
_STEPS = 32
_STEPS_PER_SUM = 8
_TOLERANCE = 1e-5
_RESETS, _SECONDS_FOR_RESETS = 16, 0.5


class Probe(NamedTuple):
    """The result of the probe.

    Attributes:
        behaviour: A hash of all discrete values, then sums of the floats, which can be compared with a tolerance.
        hook_fault: Why the environment's own `get_state` and `set_state` cannot be relied on, or None.
        held: The numbers and arrays that it holds after the rollout, if they are the same each time.
        varying: The names of the others.
        shown: The observations and the masks of the rollout, as one batch.
        writes_when_closed: As in `Simulator`.
    """

    behaviour: Any
    hook_fault: str | None
    held: Held
    varying: list[str]
    shown: tuple[nest.Nest, np.ndarray]
    writes_when_closed: bool


class _Play(NamedTuple):
    behaviour: list[Any]
    waiting: list[TimeStep]
    held: Held
    later_episodes: list[str]
    simulator: Simulator

    def is_repeated_by(self, other: "_Play") -> bool:
        later = zip(self.later_episodes, other.later_episodes, strict=False)
        return same_behaviour(self.behaviour, other.behaviour) and all(ours == theirs for ours, theirs in later)


def probe(family: Family, shared: SharedState) -> Probe:
    """Plays the same rollout twice and tests any hooks, with at most one environment open at a time.

    If only a seed at every reset makes the environment repeatable, the family is set to give it one.
    """

    def played_again() -> _Play:
        with shared.kept():
            return _played(family)

    one, other = shared.first_use(lambda: _played(family))
    if shared.is_used:  # The second play has found it as the first left it.
        one, other = played_again(), played_again()
    if not one.is_repeated_by(other) and family.users_modules:
        family.seeds_every_reset = True
        seeded = played_again(), played_again()
        family.seeds_every_reset = seeded[0].is_repeated_by(seeded[1])
        one, other = seeded if family.seeds_every_reset else (one, other)
    is_repeatable, simulator = one.is_repeated_by(other), one.simulator
    fault = None
    if simulator.hooks and simulator.restore_points != FIRST_SEED:
        with shared.kept():
            why = fault_in_hooks(family, simulator.restore_points, is_repeatable=is_repeatable)
        fault = why and f"get_state and set_state of {' and '.join(simulator.hooks)} cannot be relied on: {why}."
    varying = differing(one.held, other.held)
    held = {name: each for name, each in one.held.items() if name not in varying}
    observation = nest.map_leaves(lambda *rows: np.concatenate(rows), *(each.observation for each in one.waiting))
    shown = observation, np.concatenate([each.mask for each in one.waiting])
    behaviour = one.behaviour if is_repeatable else NOT_REPEATABLE
    return Probe(behaviour, fault, held, varying, shown, simulator.writes_when_closed)


def _played(family: Family) -> _Play:
    with contextlib.closing(EnvGroup(family, 1, 0, FIRST_SEED, purpose="the probe before training")) as envs:
        (behaviour, waiting), simulator = _play(envs), envs.members[0].simulator
        if not family.users_modules:
            return _Play(behaviour, waiting, {}, [], simulator)
        held, is_in_first_episode = simulator.held(), envs.members[0].episode.length == _STEPS
        return _Play(behaviour, waiting, held, _later_episodes(envs) if is_in_first_episode else [], simulator)


def _later_episodes(envs: EnvGroup) -> list[str]:
    """A digest of the start of each, for a rollout that has ended before the first reset without a seed."""
    rng, digests, deadline = np.random.RandomState(0), list[str](), time.monotonic() + _SECONDS_FOR_RESETS
    with contextlib.suppress(Exception):  # It may not allow a reset in mid-episode. Training will show any other fault.
        while len(digests) < _RESETS and (not digests or time.monotonic() < deadline):
            envs.cut(0)
            first = envs.waiting()
            closing, _ = envs.step(random_actions(envs.spec.actions, first.mask, rng))
            digests.append(digest_of([vars(first), vars(closing or envs.waiting())]))
    return digests


def same_behaviour(one: Any, other: Any) -> bool:
    if not (isinstance(one, list) and isinstance(other, list) and len(one) == len(other)):
        return bool(one == other)
    return one[0] == other[0] and np.allclose(one[1:], other[1:], rtol=_TOLERANCE, atol=_TOLERANCE, equal_nan=True)


def _play(envs: EnvGroup) -> tuple[list[Any], list[TimeStep]]:
    # Unlike Generator's, RandomState's streams are the same in every NumPy version.
    rng = np.random.RandomState(0)
    hasher = hashlib.sha256()
    sums = np.zeros((_STEPS // _STEPS_PER_SUM, 2))
    waiting = []
    envs.start()
    for step in range(_STEPS):
        closing, _ = envs.step(random_actions(envs.spec.actions, envs.waiting().mask, rng))
        waiting.append(envs.waiting())
        for rows in filter(None, (closing, waiting[-1])):
            seen = nest.leaves(rows.observation, "").values()
            for array in (*seen, rows.mask, rows.terminated, rows.truncated):
                if array.dtype.kind == "f":
                    sums[step // _STEPS_PER_SUM, 0] += weighted_magnitude(array)
                else:
                    hasher.update(raw_bytes(array))
            sums[step // _STEPS_PER_SUM, 1] += weighted_magnitude(rows.reward)
    return [hasher.hexdigest()[:16], *(float(f"{value:.9g}") for value in sums.ravel())], waiting
