"""A user's environments. Variables named TOY_* stand in for a world that changes between runs."""

import ctypes
import os
import subprocess
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


class Walk(gymnasium.Env):
    """A point on a line, pushed by the action."""

    def __init__(self):
        self.meanings = os.environ.get("TOY_ACTIONS", "LEFT STAY RIGHT").split()
        self.stride = float(os.environ.get("TOY_STRIDE", "0.1"))
        self.action_space = spaces.Discrete(len(self.meanings))
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def get_action_meanings(self):
        return self.meanings

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-0.5, 0.5)
        return self.observe(), {}

    def step(self, action):
        self.position += self.stride * (action - 1)
        return self.observe(), float(self.position), abs(self.position) > 1, False, {}

    def observe(self):
        return np.array([self.position, 1], np.float32)


class Unseeded(Walk):
    def observe(self):
        return super().observe() + np.random.default_rng().normal(0, 0.1, 2).astype(np.float32)


class Cards(Walk):
    """Deals its legal actions from a generator that no seed reaches, and enforces them."""

    def reset(self, **options):
        return super().reset(**options)[0], self.deal()

    def step(self, action):
        assert self.mask[action], "An illegal move was played."
        return *super().step(1)[:4], self.deal()

    def deal(self):
        self.mask = np.random.default_rng().permutation([1, 0, 0])
        return {"action_mask": self.mask}


class Moody(Walk):
    """Crashes or hangs while a file "crash" or "hang" lies in the working folder."""

    def step(self, action):
        if Path("crash").exists():
            raise RuntimeError("The simulator fell over.")
        while Path("hang").exists():
            Path("hanging").touch()
            time.sleep(0.01)
        return super().step(action)


class Fragile(Walk):
    """Has a helper process, and lists both in a file. If a file is named after it, it does what that says."""

    def __init__(self):
        super().__init__()
        self.helper = subprocess.Popen(["sleep", "600"])
        with open("processes", "a") as listing:
            print(os.getpid(), self.helper.pid, file=listing)

    def step(self, action):
        if (order := Path(f"order-{os.getpid()}")).exists():
            if order.read_text() == "raise":
                raise RuntimeError("The simulator fell over.")
            order.unlink()
            ctypes.PyDLL(None).sleep(600)  # Native code that holds the GIL.
        return super().step(action)


class Maze(gymnasium.Env):
    """Every kind of observation at once, and a legal-action mask that it enforces."""

    def __init__(self):
        self.action_space = spaces.Discrete(4, start=1)
        self.observation_space = spaces.Dict(
            view=spaces.Box(0, 255, (24, 24, 3), np.uint8),
            body=spaces.Tuple([spaces.Discrete(3, start=5), spaces.Box(-1, 1, (2,), np.float64)]),
            tools=spaces.MultiBinary(3),
            doors=spaces.MultiDiscrete([2, 4]),
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        return self.observe()

    def step(self, action):
        assert self.mask[action - 1], "An illegal move was played."
        observation, info = self.observe()
        return observation, float(action), self.np_random.random() < 0.1, False, info

    def observe(self):
        self.mask = self.np_random.permutation([1, 1, 0, 0])
        return self.observation_space.sample(), {"action_mask": self.mask}


class Echo(gymnasium.Env):
    """Pays the action as its reward."""

    action_space = observation_space = spaces.Box(-10, 10, (1,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1), {}

    def step(self, action):
        return action, action[0], False, False, {}


for kind in (Walk, Unseeded, Cards, Moody, Fragile, Maze, Echo):
    gymnasium.register(f"{kind.__name__}-v0", kind, max_episode_steps=45)
