"""Tests an environment's own `get_state` and `set_state` (its hooks), before a run depends on them."""

import contextlib

import numpy as np

from runner.envs.actions import random_actions
from runner.envs.group import EnvGroup
from runner.envs.simulator import Family, RestorePoints
from runner.interface.packing import as_saved, digest_of
from runner.system.errors import BadReturnError, RunnerError, SecondEnvironmentError, WorkerError
from runner.system.text import listing

_EPISODES, _STEPS_PER_EPISODE = 3, 8
_PURPOSE = "the test of get_state and set_state"


def fault_in_hooks(family: Family, restore_points: RestorePoints, *, is_repeatable: bool) -> str | None:
    """Why the hooks do not work, or None. Saves in mid-episode, restores into a new environment and compares play."""
    restore_points = restore_points._replace(every=restore_points.every and 1)
    saved = None
    try:
        with contextlib.closing(EnvGroup(family, 1, 0, restore_points, purpose=_PURPOSE)) as envs:
            envs.start()
            _play(envs)
            saved = as_saved({"envs": envs.get_state()})["envs"]
            expected = _play(envs)
        with contextlib.closing(EnvGroup(family, 1, 0, restore_points, purpose=_PURPOSE)) as envs:
            is_restored = not envs.restore(saved, lambda _: None, may_differ=True)
            lost, is_same = envs.losses().lost, is_restored and _play(envs) == expected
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


def _play(envs: EnvGroup) -> list[str]:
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
