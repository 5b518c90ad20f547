"""A task whose best policy is known."""

import gymnasium
from gymnasium import spaces


class Patience(gymnasium.Env):
    """The door that the cue names pays 1, a step later. Any other pays 0.25 at once."""

    observation_space = spaces.Discrete(4)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = int(self.np_random.integers(3))
        return self.place, {}

    def step(self, action):
        if self.place == 3:
            return 3, 1.0, True, False, {}
        is_right, self.place = action == self.place, 3
        return 3, 0.0 if is_right else 0.25, not is_right, False, {}


gymnasium.register("Patience-v0", Patience)
