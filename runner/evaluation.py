"""Plays whole episodes with a policy alone, in environments of their own."""

import contextlib
import sys
from collections.abc import Callable

import numpy as np

from runner import nest, seeds
from runner.agent import Policy
from runner.compilation import compiled
from runner.envs.group import EnvGroup
from runner.envs.journal import Episode
from runner.envs.simulator import Family
from runner.settings import Evaluation

# Fixed, since results must not depend on the machine.
_MAX_ENVS = 5


class Evaluator:
    def __init__(self, policy: Policy, family: Family, settings: Evaluation) -> None:
        self._policy = policy
        self._family = family
        self._settings = settings
        self._decide = compiled(lambda *inputs: policy(*inputs)[:2])

    def play(self, seed: int, should_stop: Callable[[], object]) -> list[Episode] | None:
        """Returns None if it was stopped."""
        count = min(self._settings.episodes, _MAX_ENVS)
        envs = EnvGroup(self._family, count, seeds.derive(seed, "envs"), reseed_after_steps=sys.maxsize)
        with contextlib.closing(envs):
            envs.start()
            rng = np.random.default_rng(seeds.derive(seed, "policy"))
            carries = nest.map_leaves(np.array, self._policy.initial_carry(envs.spec.streams))
            # Each environment has its quota: taking the first episodes to end would favour short ones.
            left = [len(range(index, self._settings.episodes, count)) for index in range(count)]
            played: list[Episode] = []
            while active := [index for index in range(count) if left[index]]:
                if should_stop():
                    return None
                _, finished = envs.step(self._act(envs, carries, rng), active)
                for index in active:
                    member = envs.members[index]
                    if index not in finished and member.episode.length >= self._settings.max_episode_steps:
                        finished[index] = member.episode
                        member.anchor()
                    left[index] -= index in finished
                played += finished.values()
        return played

    def _act(self, envs: EnvGroup, carries: nest.Nest, rng: np.random.Generator) -> np.ndarray:
        """Chooses actions, and updates each stream's row of `carries` in place."""
        step = envs.waiting()
        opening = step.stream[step.first]
        nest.map_leaves(
            lambda carry, initial: carry.__setitem__(opening, initial),
            carries,
            self._policy.initial_carry(len(opening)),
        )
        carried = nest.map_leaves(lambda carry: carry[step.stream], carries)
        actions, carried = self._decide(step.observation, step.mask, carried, seeds.tensor_seed(rng))
        nest.map_leaves(lambda carry, new: carry.__setitem__(step.stream, new), carries, carried)
        return actions
