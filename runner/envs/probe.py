"""Tries an environment out before training: whether it repeats itself, what it shares, and whether it can be saved."""

import contextlib
import hashlib
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from runner.envs.forms import random_actions
from runner.envs.group import EnvGroup
from runner.envs.reset_trial import try_resets
from runner.envs.simulator import FIRST_SEED, Family, RestorePoints, Simulator
from runner.interface.agent import TimeStep
from runner.interface.packing import as_saved, digest_of
from runner.interface.state import raw_bytes
from runner.system import nest
from runner.system.errors import BadReturnError, RunnerError, SecondEnvironmentError, WorkerError
from runner.system.text import listing
from runner.walk.held import Held, differing, weighted_magnitude
from runner.walk.modules import MODULES
from runner.walk.rollback import Rollback

_Result = TypeVar("_Result")

NOT_REPEATABLE = "not repeatable"

# Few enough that chaotic dynamics cannot amplify rounding errors beyond the tolerance.
_STEPS = 32
_STEPS_PER_SUM = 8
_TOLERANCE = 1e-5
_RESETS, _SECONDS_FOR_RESETS = 16, 0.5

_EPISODES, _STEPS_PER_EPISODE = 3, 8
_PURPOSE_OF_HOOK_TEST = "the test of get_state and set_state"


class SharedState:
    """What all copies of an environment in one process share: its class, and the globals of the user's modules.

    It keeps the environments of a probe or an evaluation from changing that for those of training.

    Attributes:
        is_used: Whether the environment was seen to change any of it.
        stuck: The names of what was changed and could not be put back, such as an iterator.
    """

    def __init__(self) -> None:
        self.is_used = False
        self.stuck: list[str] = []

    @property
    def has_modules(self) -> bool:
        return bool(MODULES.loaded())

    def first_use(self, play: Callable[[], _Result]) -> tuple[_Result, _Result]:
        """Calls `play` twice. What only the first call changes is kept, since it is set-up, such as loading data."""
        before = Rollback(MODULES.loaded())
        with before.following_imports():
            first = play()
        between = Rollback(MODULES.loaded())
        second = play()
        changed = between.changed()
        self._note(between.undo(changed))
        before.undo(changed)
        self.is_used |= bool(changed)
        return first, second

    @contextlib.contextmanager
    def kept(self, also: contextlib.AbstractContextManager[None] | None = None) -> Iterator[None]:
        """Undoes all that is changed inside `with`. `also` does the same for more, such as the policy."""
        before = Rollback(MODULES.loaded())
        with also or contextlib.nullcontext():
            yield
        self._note(before.undo(before.changed()))

    def _note(self, stuck: list[str]) -> None:
        self.stuck += [name for name in stuck if name not in self.stuck]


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
    if simulator.resets_to_try and is_repeatable:
        try_resets(family, shared.kept, by_mask=simulator.resets_to_try == "by mask")
    fault = None
    if simulator.hooks and simulator.restore_points != FIRST_SEED:
        with shared.kept():
            why = _fault_in_hooks(family, simulator.restore_points, is_repeatable=is_repeatable)
        fault = why and f"get_state and set_state of {' and '.join(simulator.hooks)} cannot be relied on: {why}."
    varying = differing(one.held, other.held)
    held = {name: each for name, each in one.held.items() if name not in varying}
    observation = nest.map_leaves(
        lambda *rows: np.array([each[0] for each in rows]), *(each.observation for each in one.waiting)
    )
    shown = observation, np.array([each.mask[0] for each in one.waiting])
    behaviour = one.behaviour if is_repeatable else NOT_REPEATABLE
    return Probe(behaviour, fault, held, varying, shown, simulator.writes_when_closed)


def same_behaviour(one: Any, other: Any) -> bool:
    if not (isinstance(one, list) and isinstance(other, list) and len(one) == len(other)):
        return bool(one == other)
    return one[0] == other[0] and np.allclose(one[1:], other[1:], rtol=_TOLERANCE, atol=_TOLERANCE, equal_nan=True)


def _played(family: Family) -> _Play:
    with contextlib.closing(EnvGroup(family, 1, 0, FIRST_SEED, purpose="the probe before training")) as envs:
        (behaviour, waiting), simulator = _play(envs), envs.simulators[0]
        if not family.users_modules:
            return _Play(behaviour, waiting, {}, [], simulator)
        held, is_in_first_episode = simulator.held(), envs.episode(0).length == _STEPS
        return _Play(behaviour, waiting, held, _later_episodes(envs) if is_in_first_episode else [], simulator)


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


def _fault_in_hooks(family: Family, restore_points: RestorePoints, *, is_repeatable: bool) -> str | None:
    """Why its own `get_state` and `set_state` do not work, or None.

    Saves in mid-episode, restores into a new environment and compares play.
    """
    restore_points = restore_points._replace(every=restore_points.every and 1)
    saved = None
    try:
        with contextlib.closing(EnvGroup(family, 1, 0, restore_points, purpose=_PURPOSE_OF_HOOK_TEST)) as envs:
            envs.start()
            _play_short_episodes(envs)
            saved = as_saved({"envs": envs.get_state()})["envs"]
            expected = _play_short_episodes(envs)
        with contextlib.closing(EnvGroup(family, 1, 0, restore_points, purpose=_PURPOSE_OF_HOOK_TEST)) as envs:
            is_restored = not envs.restore(saved, lambda _: None, may_differ=True)
            lost, is_same = envs.losses().lost, is_restored and _play_short_episodes(envs) == expected
    except Exception as error:
        is_lost = isinstance(error, WorkerError) and error.is_lost
        if is_lost or isinstance(error, SecondEnvironmentError) or (isinstance(error, BadReturnError) and not saved):
            raise
        cause = error.message if isinstance(error, RunnerError) else repr(error)
        return f"using them fails with: {cause.splitlines()[-1].rstrip('.')}"
    if lost:
        return f"they leave out {listing(lost)}, which cannot be saved for them"
    # If the environment is not repeatable anyway, a replay would do no better than the hooks.
    return None if is_same or not is_repeatable else "after set_state it behaves differently from the original"


def _play_short_episodes(envs: EnvGroup) -> list[str]:
    """Plays random actions, stops in mid-episode, and returns a digest of each step.

    Some state shows only at a reset, so the episodes are cut short.
    """
    rng, seen = np.random.RandomState(0), []
    for step in range(1, _EPISODES * _STEPS_PER_EPISODE):
        closing, _ = envs.step(random_actions(envs.spec.actions, envs.waiting().mask, rng))
        if step % _STEPS_PER_EPISODE == 0:
            envs.cut(0)
        seen.append(digest_of([closing and vars(closing), vars(envs.waiting())]))
    return seen
