"""NumPy agents that hold many episodes as dictionaries, and hand them over in each of the three ways."""

from typing import Any

import gin
import numpy as np

import runner

_EPISODE_STEPS = 20


class AlwaysFirst(runner.Policy):
    def __init__(self) -> None:
        self.variables = {}

    def __call__(self, observation: Any, mask: np.ndarray, carry: Any, seed: Any) -> runner.Decision:
        return runner.Decision(mask.argmax(axis=1), carry, {})


@gin.configurable
class Found(runner.Agent):
    """Acts at random, and makes up its episodes at its first step. It has no `get_state`."""

    backend = "numpy"

    def __init__(self, spec: runner.EnvSpec, seed: int, episodes: int = 0) -> None:
        self.policy, self.rng, self.wanted = AlwaysFirst(), np.random.default_rng(seed), episodes
        self.episodes: list[Any] = []

    def act(self, step: runner.TimeStep) -> np.ndarray:
        while len(self.episodes) < self.wanted:
            self.episodes.append(self.made_up())
        return self.rng.integers(2, size=len(step))

    def observe(self, step: runner.TimeStep) -> None:
        pass

    def learn(self) -> dict[str, float]:
        return {}

    def made_up(self) -> Any:
        return {
            "observations": self.rng.random((_EPISODE_STEPS, 4), np.float32),
            "actions": self.rng.integers(2, size=_EPISODE_STEPS),
            "rewards": self.rng.random(_EPISODE_STEPS, np.float32),
            "return": self.rng.random(),
            "length": _EPISODE_STEPS,
        }


@gin.configurable
class Given(Found):
    def get_state(self) -> runner.State:
        return {"rng": self.rng, "episodes": self.episodes}

    def set_state(self, state: runner.State) -> None:
        self.rng, self.episodes = state["rng"], state["episodes"]


@gin.configurable
class InBlobs(Given):
    def made_up(self) -> Any:
        return runner.Blob({name: np.asarray(value) for name, value in super().made_up().items()})
