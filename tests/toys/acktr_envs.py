"""An environment with images and continuous actions."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Dimmer(gymnasium.Env):
    """Rewards an action that matches the brightness of the image."""

    observation_space = spaces.Box(0, 255, (16, 16, 1), np.uint8)
    action_space = spaces.Box(0, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        reward = -float(np.abs(action - self.image.mean() / 255).sum())
        return self.observe(), reward, self.np_random.random() < 0.05, False, {}

    def observe(self):
        self.image = self.np_random.integers(0, self.np_random.integers(1, 256), (16, 16, 1), np.uint8)
        return self.image


gymnasium.register("Dimmer-v0", Dimmer, max_episode_steps=11)
