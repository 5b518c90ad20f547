"""Plays whole episodes with a policy alone, in environments of their own."""

import contextlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from runner.backends.base import Backend
from runner.config.settings import Evaluation
from runner.envs.group import EnvGroup
from runner.envs.journal import Episode
from runner.envs.simulator import FIRST_SEED, Family, Screen, Statistics
from runner.interface import seeds
from runner.interface.agent import Policy, TimeStep
from runner.interface.global_generators import OwnGenerators
from runner.system import nest
from runner.system.errors import SecondEnvironmentError

# Fixed, since results must not depend on the machine.
_MAX_ENVS = 5


class Moment(NamedTuple):
    """One decision: what the player saw, thought and did, and its episode so far."""

    screen: Screen | None
    observation: nest.Nest
    mask: np.ndarray
    seat: int
    diagnostics: dict[str, np.ndarray]
    action: np.ndarray
    so_far: Episode


class Evaluator:
    """`shapes_rewards` is that of its environments, and is known once it has played."""

    def __init__(self, policy: Policy, backend: Backend, family: Family, settings: Evaluation) -> None:
        self.shapes_rewards = False
        self._policy = policy
        self._family = family
        self._settings = settings
        self._decide = backend.compile(policy)

    def play(
        self,
        seed: int,
        frozen: Statistics | None = None,
        should_stop: Callable[[], object] = lambda: False,
        on_episode: Callable[[], object] = lambda: None,
        watch: Callable[[Moment], object] | None = None,
    ) -> list[Episode] | None:
        """Returns None if it was stopped. It leaves the global generators and the working folder as they were.

        Args:
            frozen: The statistics of the normalizing wrappers in training.
            watch: Sees each moment of the episode that is listed first.
        """
        with (
            contextlib.chdir(os.getcwd()),
            OwnGenerators(seeds.derive(seed, "global generators")),
            contextlib.closing(self._build_envs(seeds.derive(seed, "envs"), frozen)) as envs,
        ):
            count, self.shapes_rewards = envs.spec.envs, envs.shapes_rewards
            if watch:
                envs.members[0].simulator.screen()  # Switches drawing on.
            envs.start()
            rng = np.random.default_rng(seeds.derive(seed, "policy"))
            carries = nest.map_leaves(np.array, self._policy.initial_carry(envs.spec.streams))
            # Each environment has its quota: taking the first episodes to end would favour short ones.
            numbers = list(range(count))
            played: dict[int, Episode] = {}
            while active := [index for index in range(count) if numbers[index] < self._settings.episodes]:
                if should_stop():
                    return None
                actions, diagnostics = self._act(envs.waiting(), carries, rng)
                if watch and numbers[0] == 0:
                    watch(_first_moment(envs, actions, diagnostics))
                _, finished = envs.step(actions, active)
                for index in active:
                    member = envs.members[index]
                    if index not in finished and member.episode.length >= self._settings.max_episode_steps:
                        finished[index] = member.episode_with_info()
                        envs.cut(index)
                for index, episode in finished.items():
                    played[numbers[index]] = episode
                    numbers[index] += count
                    on_episode()
        return [played[number] for number in sorted(played)]

    def _build_envs(self, seed: int, frozen: Statistics | None) -> EnvGroup:
        def build(count: int) -> EnvGroup:
            return EnvGroup(self._family, count, seed, FIRST_SEED, purpose="an evaluation", frozen=frozen)

        try:
            return build(min(self._settings.episodes, _MAX_ENVS))
        except SecondEnvironmentError:  # Only one may be open, which is enough unless training holds it.
            return build(1)

    def _act(self, step: TimeStep, carries: nest.Nest, rng: np.random.Generator) -> tuple[np.ndarray, Any]:
        """Returns actions and diagnostics, and updates each stream's row of `carries` in place."""
        opening = step.stream[step.first]
        nest.map_leaves(
            lambda carry, initial: carry.__setitem__(opening, initial),
            carries,
            self._policy.initial_carry(len(opening)),
        )
        carried = nest.map_leaves(lambda carry: carry[step.stream], carries)
        actions, carried, diagnostics = self._decide(step.observation, step.mask, carried, seeds.tensor_seed(rng))
        nest.map_leaves(lambda carry, new: carry.__setitem__(step.stream, new), carries, carried)
        return actions, diagnostics


def _first_moment(envs: EnvGroup, actions: np.ndarray, diagnostics: nest.Nest) -> Moment:
    member, row = envs.members[0], envs.waiting([0])
    named = {name[1:]: np.asarray(leaf) for name, leaf in nest.leaves(dict(diagnostics), "").items()}
    # What does not depend on the observation may come without rows.
    own = {name: leaf[0] if leaf.shape[:1] == (envs.spec.envs,) else leaf for name, leaf in named.items()}
    waiting, screen = member.waiting, member.simulator.screen()
    return Moment(screen, waiting.observation, row.mask[0], waiting.seat, own, actions[0], member.episode)
