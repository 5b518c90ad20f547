"""`--env memory_task:Recall-v0`, with this folder on PYTHONPATH: a task that no policy solves without memory."""

from typing import Any

import gymnasium
import numpy as np

DELAY = 8


class Recall(gymnasium.Env):
    """Shows one of two cues, then blanks, then asks for the cue. The answer earns 1 or -1, so guessing earns 0."""

    observation_space = gymnasium.spaces.Box(0, 1, (3,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self) -> None:
        self._cue = self._time = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._cue, self._time = int(self.np_random.integers(2)), 0
        return np.eye(3, dtype=np.float32)[self._cue], {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        is_answer = self._time == DELAY
        self._time += 1
        reward = (1.0 if action == self._cue else -1.0) if is_answer else 0.0
        return np.array([0, 0, self._time == DELAY], np.float32), reward, is_answer, False, {}


gymnasium.register("Recall-v0", entry_point=f"{__name__}:Recall")
