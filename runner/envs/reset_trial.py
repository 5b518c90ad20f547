"""Finds out whether a user's batch resets its copies as the runner expects, by playing it twice."""

import contextlib
import itertools
import time
from collections.abc import Callable, Generator
from typing import NamedTuple

import numpy as np

from runner.envs.forms import random_actions
from runner.envs.group import EnvGroup
from runner.envs.simulator import FIRST_SEED, Family
from runner.envs.vector import NOT_NEXT_STEP
from runner.interface.packing import digest_of
from runner.system.errors import require

_MAX_ENDS, _MAX_STEPS, _MAX_SECONDS = 32, 10_000, 3.0

# The mask matters only while another copy goes on, and even then a reset of that copy may not show.
_FEWEST_MASKED_RESETS = 4


class _Step(NamedTuple):
    digest: str
    some_end: bool
    all_end: bool


def try_resets(
    family: Family, leaving_no_trace: Callable[[], contextlib.AbstractContextManager], *, by_mask: bool
) -> None:
    """Leaving out the `reset_mask` must change the play. Other actions in a step that only resets must not."""

    def is_repeated() -> bool:
        again = _random_play(family, tries_resets=True)
        with leaving_no_trace(), contextlib.suppress(Exception), contextlib.closing(again):
            return all(one == other for one, other in zip(steps, again, strict=False))
        return False  # Failing is a difference too.

    with leaving_no_trace():
        steps = _first_steps(family)
    name = family.facts["id"]
    if by_mask and sum(step.some_end and not step.all_end for step in steps) >= _FEWEST_MASKED_RESETS:
        require(
            not is_repeated(),
            f'{name} plays the same with options["reset_mask"] as without it. Its autoreset mode is DISABLED, so '
            "`reset` must reset the copies that this mask chooses, and leave the others in their episodes.",
        )
    elif not by_mask and any(step.some_end for step in steps):
        require(is_repeated(), f"The play of {name} depends on the action after a copy has ended. {NOT_NEXT_STEP}")


def _first_steps(family: Family) -> list[_Step]:
    steps, ends, deadline = list[_Step](), 0, time.monotonic() + _MAX_SECONDS
    with contextlib.closing(_random_play(family, tries_resets=False)) as play:
        for step in itertools.islice(play, _MAX_STEPS):
            steps.append(step)
            ends += step.some_end
            if ends == _MAX_ENDS or time.monotonic() > deadline:
                break
    return steps


def _random_play(family: Family, *, tries_resets: bool) -> Generator[_Step]:
    envs = EnvGroup(family, 1, 0, FIRST_SEED, purpose="the trial of its resets", tries_resets=tries_resets)
    with contextlib.closing(envs):
        rng = np.random.RandomState(0)
        envs.start()
        while True:
            closing, _ = envs.step(random_actions(envs.spec.actions, envs.waiting().mask, rng))
            digest = digest_of([closing and vars(closing), vars(envs.waiting())])
            yield _Step(digest, closing is not None, len(closing or ()) == envs.spec.envs)
