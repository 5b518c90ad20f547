"""A batch of environments in NumPy. In each, the agent walks a corridor and is paid at its right end."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

LENGTH = 10


class Corridors(VectorEnv):
    def __init__(self, num_envs: int, max_episode_steps: int) -> None:
        self.num_envs, self.max_episode_steps = num_envs, max_episode_steps
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space, self.single_action_space = spaces.Discrete(LENGTH), spaces.Discrete(2)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.place, self.age = self._starts(), np.zeros(self.num_envs, int)
        return self.place, {}

    def step(self, actions: np.ndarray) -> Any:
        place, age = np.maximum(self.place + 2 * actions - 1, 0), self.age + 1
        terminated, truncated = place == LENGTH - 1, age >= self.max_episode_steps
        ended = terminated | truncated
        self.place, self.age = np.where(ended, self._starts(), place), np.where(ended, 0, age)
        return self.place, terminated.astype(float), terminated, truncated, {"final_obs": place}

    # With these two, a resume restores the arrays, and replays nothing.
    def get_state(self) -> dict[str, Any]:
        return {}

    def set_state(self, state: dict[str, Any]) -> None:
        pass

    def _starts(self) -> np.ndarray:
        return self.np_random.integers(LENGTH // 2, size=self.num_envs)


gymnasium.register("Corridors-v0", vector_entry_point=Corridors, max_episode_steps=30)  # type: ignore[arg-type]
