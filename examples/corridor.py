"""An environment of your own is a Gymnasium environment.

cd examples && python -m runner --gin ppo.gin --env corridor:Corridor-v0
"""

from typing import Any

import gymnasium
import numpy as np


class Corridor(gymnasium.Env):
    """Walk to the right end over a slippery floor. Each step costs 1.

    It needs no code for saving. A resume replays it, so all its chance must follow from its seed.
    """

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length: int = 10, slip: float = 0.1) -> None:
        self._length, self._slip, self._place = length, slip, 0

    def get_action_meanings(self) -> list[str]:
        return ["LEFT", "RIGHT"]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._place = 0
        return self._observation(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        goes_right = (action == 1) != (self.np_random.random() < self._slip)
        self._place = max(0, self._place + (1 if goes_right else -1))
        return self._observation(), -1.0, self._place == self._length, False, {}

    def _observation(self) -> np.ndarray:
        return np.array([self._place / self._length], np.float32)


gymnasium.register("Corridor-v0", entry_point=f"{__name__}:Corridor", max_episode_steps=100)
