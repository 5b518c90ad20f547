"""Batches whose episodes depend only on the seed, the copy and its actions, however the copies are reset."""

from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

POISON = 1000.0  # What a step pays in which a copy only resets.


class Lanes(VectorEnv):
    """Copy `c` plays episodes of about `c + 2` steps. Every other one is truncated. It reuses its buffers."""

    def __init__(self, num_envs=3, mode="NextStep", *, is_continuous=False, fault=None, poison=POISON):
        self.num_envs, self.mode, self.fault, self.poison = num_envs, mode or "NextStep", fault, poison
        self.metadata = {"autoreset_mode": AutoresetMode(mode)} if mode else {}
        if fault == "declaration":
            self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_action_space = spaces.Box(-1, 1, (1,)) if is_continuous else spaces.Discrete(3, start=1)
        self.single_observation_space = spaces.Dict(place=spaces.Box(-99, 99, (3,)), age=spaces.Discrete(2000))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.place = np.zeros((num_envs, 3), np.float32)
        self.age, self.episode = np.zeros((2, num_envs), int)
        self.ended = np.zeros(num_envs, bool)

    def reset(self, *, seed=None, options=None):
        self.seed = self.seed if seed is None else seed % 7
        self._begin(options["reset_mask"] if options and self.mode == "Disabled" else np.ones(self.num_envs, bool))
        return self._seen()

    def step(self, actions):
        resetting, self.age = self.ended.copy(), self.age + 1
        assert self.mode == "NextStep" or not resetting.any()
        if actions.ndim == 1:
            assert (actions != 1 + (self.age - 1) % 3).all(), "That action is masked."  # Also for a copy that resets.
        self.place[:, 2] += actions.ravel()
        reward = np.where(resetting, self.poison, self.place[:, 2])
        self._begin(resetting)
        ended = self.age >= np.arange(self.num_envs) + 2 + self.episode % 2
        terminated, truncated = ended & (self.episode % 2 == 0), ended & (self.episode % 2 == 1)
        self.ended, (observation, info) = ended.copy(), self._seen()
        if self.mode == "SameStep" and ended.any():
            final = {"final_obs": {key: each.copy() for key, each in observation.items()}, "final_info": info}
            self._begin(ended)
            observation, info = self._seen()
            info |= {} if self.fault == "final" else final
            if self.fault == "old key":
                info["final_observation"] = info.pop("final_obs")
        if self.fault == "nan" and self.episode[0] > 20:
            self.place[1, 0] = np.nan
        return observation, reward[:-1] if self.fault == "rewards" else reward, terminated, truncated, info

    def _begin(self, chosen):
        self.episode[chosen] += 1
        self.age[chosen], self.ended[chosen] = 0, False
        self.place[chosen] = np.stack([self.episode * 0 + self.seed, self.episode, self.episode * 0], axis=1)[chosen]

    def _seen(self):
        info = {"action_mask": np.arange(3) != self.age[:, None] % 3, "is_success": self.episode % 2 == 0}
        return {"place": self.place, "age": self.age}, info


class SavedLanes(Lanes):
    def get_state(self):
        return {}

    def set_state(self, state):
        pass


class Ledges(VectorEnv):
    """Pays at the end of an episode. It declares no mode unless that is DISABLED, and gives no last observations."""

    def __init__(self, num_envs, mode, *, ends_together=False, wage=0.0, noise=0.0, ignores_mask=False):
        self.num_envs, self.mode, self.wage, self.noise, self.ignores_mask = num_envs, mode, wage, noise, ignores_mask
        self.metadata = {"autoreset_mode": AutoresetMode(mode)} if mode == "Disabled" else {}
        self.single_observation_space, self.single_action_space = spaces.Box(-999, 999, (1,)), spaces.Discrete(3)
        self.ends_together = ends_together
        self.place, self.age = np.zeros((2, num_envs), np.float32)
        self.ended = np.zeros(num_envs, bool)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._begin(options["reset_mask"] if options and not self.ignores_mask else slice(None))
        return self._seen(), {}

    def step(self, actions):
        resetting = self.ended & (self.mode != "Never")
        self.place += actions + 1
        self.age += 1
        self._begin(resetting)
        ended = self.age >= 40 if self.ends_together else self.place >= 80
        self.ended, reward = ended.copy(), (ended & ~self.ended) * self.place + self.wage * ~resetting
        if self.mode == "SameStep":
            self._begin(ended)
        return self._seen(), reward, np.zeros_like(ended), ended, {}

    def _begin(self, chosen):
        self.place[chosen] = self.age[chosen] = self.ended[chosen] = 0

    def _seen(self):
        return np.float32(self.place + self.noise * self.np_random.random(self.num_envs))[:, None]


class Doubled(VectorWrapper):
    def step(self, actions):
        observation, reward, *rest = self.env.step(actions)
        reward *= 2
        return observation, reward, *rest


class Shifted(VectorWrapper):
    def step(self, actions):
        observation, *rest = self.env.step(actions)
        observation["place"] = observation["place"] + 1
        return observation, *rest


class WhollyShifted(Shifted):
    def step(self, actions):
        *rest, info = super().step(actions)
        if "final_obs" in info:
            info["final_obs"]["place"] += 1
        return *rest, info


class Spaceless(VectorEnv):
    num_envs = 3


class Tensors(VectorEnv):
    """All in PyTorch, and it takes no arrays."""

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def __init__(self, num_envs):
        self.num_envs = num_envs
        self.single_observation_space, self.single_action_space = spaces.Box(-9, 9, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        import torch

        self.generator = torch.Generator().manual_seed(seed or 0)
        self.place, self.ended = torch.zeros(self.num_envs), torch.zeros(self.num_envs, dtype=bool)
        return self.place[:, None], {}

    def step(self, actions):
        import torch

        moved = self.place + actions.float() * torch.rand(self.num_envs, generator=self.generator)
        reward, self.place = (~self.ended).float(), torch.where(self.ended, 0.0, moved + 0.1)
        self.ended = self.place > 3
        return self.place[:, None], reward, self.ended, torch.zeros_like(self.ended), {}


def synced(num_envs, env, mode):
    return SyncVectorEnv([lambda: gymnasium.make(env, max_episode_steps=15)] * num_envs, autoreset_mode=mode)


def normalized_inside(num_envs):
    def make():
        return gymnasium.wrappers.NormalizeReward(
            gymnasium.wrappers.NormalizeObservation(gymnasium.make("CartPole-v1"))
        )

    return SyncVectorEnv([make] * num_envs)


gymnasium.register("NormalizedInside-v0", normalized_inside)
gymnasium.register("Lanes-v0", vector_entry_point=Lanes)
gymnasium.register("Ledges-v0", vector_entry_point=Ledges)
gymnasium.register("SavedLanes-v0", SavedLanes)
gymnasium.register("Tensors-v0", vector_entry_point=Tensors)
gymnasium.register("Deaf-v0", vector_entry_point=lambda **_: Lanes(7))
gymnasium.register("Spaceless-v0", Spaceless)
gymnasium.register("Synced-v0", synced)
gymnasium.register("Fixed-v0", lambda: CartPoleVectorEnv(num_envs=12))
