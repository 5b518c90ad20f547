"""Environments and wrappers as users write them: with a memory, with their own state, or with habits."""

import copy
import os
import random
import socket
import time
from pathlib import Path

import gymnasium
import gymnasium.envs.classic_control
import numpy as np
from gymnasium import spaces


class Days(gymnasium.Env):
    """Takes the next day of its data at each reset, and pays that day's number at the day's end."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=10, seconds=0):
        self.length, self.seconds, self.day = length, seconds, -1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day, self.tick = self.day + 1, 0
        return self.observe(), {}

    def step(self, action):
        if self.seconds:
            time.sleep(self.seconds)
        while os.environ.get("TOY_HANG_AT_DAY") == str(self.day):
            time.sleep(0.01)
        self.tick += 1
        over = self.tick == self.length
        return self.observe() + action, self.day * over, over, False, {}

    def observe(self):
        return np.array([self.day, self.np_random.random()], np.float32)


class Saving(Days):
    def get_state(self):
        return {"day": self.day, "tick": self.tick}

    def set_state(self, state):
        self.day, self.tick = state["day"], state["tick"]


class Forgetting(Days):
    def get_state(self):
        return {"tick": self.tick}

    def set_state(self, state):
        self.tick = state["tick"]


class Unsavable(Saving):
    def get_state(self):
        return super().get_state() | {"seen": {self.day}}


class Heir(Saving):
    """Inherits its state, and adds a curriculum that only begins later."""

    episodes = 0

    def reset(self, **options):
        self.episodes += 1
        return super().reset(**options)


class SavingAll(Days):
    def get_state(self):
        return {name: value for name, value in vars(self).items() if name not in ("spec", "_np_random")}

    def set_state(self, state):
        vars(self).update(state)


class OwnGenerator(Saving):
    def reset(self, *, seed=None, options=None):
        return super().reset()

    def observe(self):
        return np.zeros(2, np.float32)


class LookingAhead(Days):
    """Tries each move on a copy first, and calls its own step."""

    def step(self, action, is_own=True):
        if not is_own:
            return super().step(action)
        copy.copy(self).step(action, is_own=False)
        return self.step(action, is_own=False)


class Consuming(Days):
    def __init__(self, settings):
        super().__init__(settings.pop("length", 1))


def heavy_pole():
    env = gymnasium.envs.classic_control.CartPoleEnv()
    env.length = np.random.uniform(0.5, 1)
    return env


class Unsteady(Days):
    """Variables change its sixth day, which lies beyond the probe."""

    def step(self, action):
        if self.day == 5 and os.environ.get("TOY_HICCUP"):
            raise TimeoutError("The licence server did not answer.")
        observation, *rest = super().step(action)
        return observation + (self.day == 5) * float(os.environ.get("TOY_SHIFT", 0)), *rest


class Noisy(Days):
    def observe(self):
        return np.array([self.day, np.random.default_rng().random()], np.float32)


class Drawn(Saving):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode=None, **options):
        super().__init__(**options)
        self.render_mode = render_mode

    def render(self):
        return np.full((16, 16, 3), 20 * self.tick + self.day, np.uint8)


class Drawing(Days):
    """Passes its seed to the global generators, and draws from them. Normal draws come in pairs."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed)
        return super().reset(seed=seed)

    def observe(self):
        return np.array([random.gauss(0, 1), np.random.normal()], np.float32)


class SavingAndDrawing(Drawing, Saving):
    pass


NOISE_AT_IMPORT = np.random.random() + random.random()


class DrawingUnseeded(Days):
    """Draws as it is imported and built, and then not before its sixth day. It seeds nothing."""

    def __init__(self):
        super().__init__()
        self.offset = NOISE_AT_IMPORT + random.random()

    def observe(self):
        return np.array([self.offset, np.random.random() + random.random() if self.day > 4 else 0], np.float32)


class Bonus(gymnasium.RewardWrapper):
    steps = 0

    def reward(self, reward):
        self.steps += 1
        return reward + 1 / self.steps


class SavingBonus(Bonus):
    def get_state(self):
        return self.steps

    def set_state(self, state):
        self.steps = state


class Normalized(gymnasium.wrappers.NormalizeReward):
    pass


class Clipped(gymnasium.wrappers.NormalizeObservation):
    def observation(self, observation):
        return super().observation(observation).clip(-1, 1)


def scaled(env, factor=0.01):
    return gymnasium.wrappers.TransformReward(env, lambda reward: reward * factor)


def through_a_module(env):
    return gymnasium.wrappers.TransformReward(env, lambda reward: reward + os.getpid())


def annealed(env):
    steps = []
    return gymnasium.wrappers.TransformReward(env, lambda reward: steps.append(1) or reward / len(steps))


class PaysWhatItShows(gymnasium.Wrapper):
    def step(self, action):
        observation, _, *rest = self.env.step(action)
        return observation, observation[0], *rest


class OnePerProcess(Days):
    is_running = False

    def __init__(self):
        super().__init__()
        if OnePerProcess.is_running:
            raise RuntimeError("The core is loaded already.")
        OnePerProcess.is_running = True

    def close(self):
        OnePerProcess.is_running = False


class OnePerMachine(Saving):
    def __init__(self):
        super().__init__()
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.bind("simulator.sock")

    def close(self):
        self.socket.close()
        os.unlink("simulator.sock")


class Window(Days):
    """Closing any one shuts the library down for all."""

    def __init__(self):
        super().__init__()
        os.environ.update(SDL_VIDEODRIVER="dummy", SDL_AUDIODRIVER="dummy", SDL_NO_SIGNAL_HANDLERS="1")
        import pygame

        self.pygame = pygame
        pygame.display.init()

    def step(self, action):
        self.pygame.event.pump()
        return super().step(action)

    def close(self):
        self.pygame.quit()


class InAssets(Days):
    def __init__(self):
        super().__init__()
        os.chdir("assets")

    def step(self, action):
        Path("sprite").read_text()
        return super().step(action)


class Spoilt(Days):
    def observe(self):
        return np.array([0, np.nan if (self.day, self.tick) == (12, 3) else 0])


class Spaces(gymnasium.Env):
    """Shows samples of any space, pays the sum of the action, and accepts only the actions of its own space."""

    def __init__(self, observation_space=Days.observation_space, action_space=Days.action_space, mask=None):
        self.observation_space, self.action_space, self.mask = observation_space, action_space, mask

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {"action_mask": self.mask}

    def step(self, action):
        assert action in self.action_space, action
        return self.observation_space.sample(), np.sum(action), False, False, {"action_mask": self.mask}


for kind in list(globals().values()):
    if isinstance(kind, type) and issubclass(kind, Days):
        gymnasium.register(f"{kind.__name__}-v0", kind)
gymnasium.register("HeavyPole-v0", heavy_pole)
gymnasium.register("Spaces-v0", Spaces, max_episode_steps=5)

CHOICES = spaces.MultiDiscrete([[3, 2]], start=[[-1, 5]])
for name, options in {
    "Choices": {"action_space": CHOICES, "mask": np.array([1, 1, 0, 0, 1])},
    "Switches": {"action_space": spaces.MultiBinary(3)},
    "Lever": {"action_space": spaces.Box(-1, 1, (1, 2), np.int64)},
    "Shifted": {"action_space": spaces.Discrete(3, start=-1), "observation_space": spaces.Discrete(3, start=5)},
    "Stacked": {"observation_space": spaces.Box(0, 1, (2, 36, 40))},
}.items():
    gymnasium.register(f"{name}-v0", Spaces, max_episode_steps=5, kwargs=options)
