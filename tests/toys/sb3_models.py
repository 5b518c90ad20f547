"""`python sb3_models.py CASE [plain] [NAME=VALUE...]` trains a small model, and prints a hash of its weights."""

import ast
import hashlib
import sys

import gymnasium as gym
import numpy as np
import torch
from sb3_contrib import TQC, MaskablePPO, RecurrentPPO
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common import callbacks, envs, logger, noise, torch_layers
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize

import runner

torch.set_num_threads(1)
SMALL = {"net_arch": [8]}
ON = {"n_steps": 16, "policy_kwargs": SMALL, "seed": 0}
PPO_ON = ON | {"batch_size": 16, "n_epochs": 2}
OFF = {"learning_starts": 40, "batch_size": 8, "buffer_size": 150, "train_freq": 4, "policy_kwargs": SMALL, "seed": 0}
FORKED = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
calls = 0


class Drifting(gym.Env):
    """It draws from NumPy's global generator, and a callback changes its wind."""

    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (1,)), gym.spaces.Discrete(2)
    wind = 0.0

    def reset(self, *, seed=None, options=None):
        self.place, self.age = np.random.randn(1).astype(np.float32), 0
        return self.place, {}

    def step(self, action):
        self.place, self.age = self.place + np.float32(action - 0.5 + self.wind * np.random.randn()), self.age + 1
        return self.place, -abs(self.place[0]), False, self.age == 11, {}


class Jostled(gym.ActionWrapper):
    """It draws from the generator of the simulator beneath it."""

    def action(self, action):
        return 0 if self.np_random.random() < 0.3 else action


class Shrinking(PPO):
    shrinks = 0

    def train(self):
        super().train()
        self.shrinks += 1
        self.ent_coef = 0.1 / self.shrinks


class Tiny(torch_layers.BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4 * 12 * 12)

    def forward(self, observations):
        return observations[..., ::7, ::7].flatten(1)


def curriculum(variables, _):
    global calls
    calls += 1
    variables["self"].env.envs[0].unwrapped.wind = calls / 100
    return True


def taxi_mask(env):
    return env.unwrapped.action_mask(env.unwrapped.s)


def pendulum():
    return gym.make("Pendulum-v1", max_episode_steps=30)


def logged():
    model = PPO("MlpPolicy", Monitor(gym.make("CartPole-v1"), f"{folder}/train"), **PPO_ON)
    model.set_logger(logger.configure(folder, ["csv", "json"]))
    evaluation = callbacks.EvalCallback(
        make_vec_env("CartPole-v1", seed=5), eval_freq=40, n_eval_episodes=1, log_path=folder, deterministic=False
    )
    return model, {"callback": [evaluation], "log_interval": 3}


def lander():
    model = PPO("MlpPolicy", make_vec_env("LunarLander-v3", 2, wrapper_class=Jostled), **PPO_ON)
    evaluation = make_vec_env("LunarLander-v3", seed=5, env_kwargs={"max_episode_steps": 9})
    return model, {"callback": callbacks.EvalCallback(evaluation, eval_freq=20, n_eval_episodes=1, deterministic=False)}


def atari():
    import ale_py  # noqa: F401

    env = make_atari_env("ALE/Breakout-v5", seed=0, env_kwargs={"frameskip": 1}, wrapper_kwargs={"screen_size": 84})
    return A2C("CnnPolicy", VecFrameStack(env, 4), **ON | {"policy_kwargs": {"features_extractor_class": Tiny}})


CASES = {
    "ppo": lambda: PPO(
        "MlpPolicy", VecNormalize(make_vec_env("CartPole-v1", 2)), learning_rate=lambda left: left / 100, **PPO_ON
    ),
    "a2c_gsde": lambda: A2C("MlpPolicy", pendulum(), use_sde=True, **ON),
    "dqn": lambda: (DQN("MlpPolicy", Drifting(), target_update_interval=50, **OFF), {"callback": curriculum}),
    "sac_gsde": lambda: SAC("MlpPolicy", pendulum(), use_sde=True, **OFF),
    "td3_noise": lambda: TD3(
        "MlpPolicy",
        make_vec_env(pendulum, 2),
        action_noise=noise.OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1)),
        **OFF,
    ),
    "ddpg": lambda: DDPG("MlpPolicy", pendulum(), **OFF | {"train_freq": (1, "episode"), "gradient_steps": 2}),
    "her": lambda: DQN("MultiInputPolicy", envs.BitFlippingEnv(4), replay_buffer_class=HerReplayBuffer, **OFF),
    "recurrent": lambda: RecurrentPPO(
        "MlpLstmPolicy", "CartPole-v1", **PPO_ON | {"policy_kwargs": SMALL | {"lstm_hidden_size": 4}}
    ),
    "maskable": lambda: MaskablePPO(
        "MlpPolicy", make_vec_env(lambda: ActionMasker(gym.make("Taxi-v4"), taxi_mask), 2, **FORKED), **PPO_ON
    ),
    "tqc": lambda: TQC("MlpPolicy", pendulum(), **OFF),
    "subclass": lambda: Shrinking("MlpPolicy", make_vec_env("CartPole-v1", 2, monitor_dir=folder, **FORKED), **PPO_ON),
    "curves": lambda: PPO("MlpPolicy", "CartPole-v1", tensorboard_log=folder, **PPO_ON),
    "unseeded": lambda: PPO("MlpPolicy", make_vec_env("CartPole-v1", 2, **FORKED), **PPO_ON | {"seed": None}),
    "logged": logged,
    "lander": lander,
    "atari": atari,
}

is_plain = "plain" in sys.argv
given = {name: ast.literal_eval(text) for name, _, text in (each.partition("=") for each in sys.argv) if text}
folder, steps = "plain" if is_plain else "run", given.pop("steps", 320)
ON |= (settings := given.pop("settings", {}))
PPO_ON |= settings
model, arguments = built if isinstance(built := CASES[sys.argv[1]](), tuple) else (built, {})
if is_plain:
    model.learn(steps, **arguments)
else:
    runner.learn(model, steps, **{"base_dir": "run", "checkpoint_every": 64} | given, **arguments)
weights = b"".join(each.numpy().tobytes() for each in model.policy.state_dict().values())
print("weights", hashlib.sha256(weights).hexdigest(), model.num_timesteps)
