"""Environments written for the abandoned gym."""

import gym
import numpy as np


class Classic(gym.Env):
    """The API up to gym 0.21: `seed`, a bare observation from `reset`, and one `done`."""

    def __init__(self, goal=1.0):
        self.goal = goal
        self.action_space = gym.spaces.Discrete(2)
        self.observation_space = gym.spaces.Box(-9, 9, (1,))

    def seed(self, seed=None):
        self.rng = np.random.RandomState(seed)

    def reset(self):
        self.position, self.steps = self.rng.uniform(-0.1, 0.1), 0
        return [self.position]

    def step(self, action):
        self.position, self.steps = self.position + action * 0.25, self.steps + 1
        info = {"TimeLimit.truncated": True} if self.steps == 8 else {}
        return [self.position], 1.0, self.position > self.goal or self.steps == 8, info


class Late(Classic):
    """The API of gym 0.26."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.seed(seed)
        return super().reset(), {}

    def step(self, action):
        observation, reward, done, info = super().step(action)
        return observation, reward, done and not info, bool(info), {}


class Bare:
    """It has no base class, and sets to None what it does not need, as crafter does."""

    metadata = reward_range = spec = close = get_action_meanings = None
    seed = 7

    def __init__(self, goal):
        self.inner = Classic(goal)
        self.inner.seed(np.random.randint(2**31))
        self.action_space, self.observation_space = self.inner.action_space, self.inner.observation_space

    def reset(self):
        return self.inner.reset()

    def step(self, action):
        *result, info = self.inner.step(action)
        return *result, info or None


for kind in ("Classic", "Late", "Bare"):
    gym.register(f"{kind}-v0", f"toy_old_gym:{kind}", kwargs={"goal": 0.6})
gym.register("Halved-v0", lambda: gym.wrappers.TransformReward(Late(goal=0.6), lambda reward: reward / 2))
