"""A NumPy agent that does next to nothing, so that a run's time is that of the runner and the environment."""

from typing import Any

import gin
import numpy as np

import runner


class AlwaysFirst(runner.Policy):
    def __init__(self) -> None:
        self.variables = {}

    def __call__(self, observation: Any, mask: np.ndarray, carry: Any, seed: Any) -> runner.Decision:
        return runner.Decision(mask.argmax(axis=1), carry, {})


def drawn_actions(actions: int, copies: int) -> np.ndarray:
    """Random ones for a few hundred steps, which a benchmark takes over and over."""
    return np.random.default_rng(0).integers(actions, size=(211, copies), dtype=np.int32)


@gin.configurable
class Blind(runner.Agent):
    backend = "numpy"

    def __init__(self, spec: runner.EnvSpec, seed: int) -> None:
        assert isinstance(spec.actions, runner.DiscreteActions)
        self.policy, self.steps, self.actions = AlwaysFirst(), 0, drawn_actions(spec.actions.count, spec.envs)

    def act(self, step: runner.TimeStep) -> np.ndarray:
        self.steps += 1
        return self.actions[self.steps % len(self.actions), : len(step.stream)]

    def observe(self, step: runner.TimeStep) -> None:
        pass

    def learn(self) -> dict[str, float]:
        return {}
