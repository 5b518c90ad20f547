"""Environments with levels, a success flag and numbers of their own in `info`."""

import random

import gin
import gymnasium
import numpy as np
from gymnasium import spaces


class Levels(gymnasium.Env):
    """Ten steps, each paid `level` for action 1. Like many environments, it gives `is_success` only on a success."""

    def __init__(self, level=1, width=4):
        self.level, self.observation_space = level, spaces.Box(-np.inf, np.inf, (width,))
        self.action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = self.coins = 0
        return self._observation(), {}

    def step(self, action):
        self.steps, self.coins = self.steps + 1, self.coins + int(action)
        info = {"coins": np.int64(self.coins), "stats": {"level": np.array([self.level])}, "name": "text"}
        info |= {"is_success": np.True_} if self.coins > 5 else {}
        return self._observation(), float(action) * self.level, self.steps == 10, False, info

    def _observation(self):
        return (self.np_random.normal(size=self.observation_space.shape) + random.random()).astype(np.float32)


@gin.configurable
def bonus(size=0):
    return size


class AsksGin(Levels):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + bonus(), *rest


class Long(gymnasium.Env):
    """Pays 1 a step, and declares no time limit. By default it never ends."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def __init__(self, steps=None):
        self.last_step = steps

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(1, np.float32), 1.0, self.steps == self.last_step, False, {}


gymnasium.register("Long-v0", Long)
gymnasium.register("Levels-v0", Levels)
gymnasium.register("Hard-v0", Levels, kwargs={"level": 100})
gymnasium.register("Wide-v0", Levels, kwargs={"width": 5})
gymnasium.register("AsksGin-v0", AsksGin)
