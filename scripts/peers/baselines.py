"""Stable-baselines3 and SBX: with the settings of RL Baselines3 Zoo for a score, and with ours for speed."""

import functools
import importlib
from typing import Any

import ale_py
import gymnasium
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

from scripts.peers import Report

_ATARI_STEPS, _CARTPOLE_STEPS = 10_000_000, 100_000


def zoo_ppo(game: str, seed: int, report: Report, library: str = "stable_baselines3") -> None:
    settings: dict[str, Any] = {"n_steps": 128, "n_epochs": 4, "ent_coef": 0.01}
    rate, clip = 2.5e-4, 0.1
    if game == "CartPole":
        settings, rate, clip = {"n_steps": 32, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8}, 1e-3, 0.2
    settings |= {"batch_size": 256, "learning_rate": lambda left: rate * left, "clip_range": lambda left: clip * left}
    _train(library, "PPO", game, 8, seed, report, settings)


def zoo_dqn(game: str, seed: int, report: Report) -> None:
    settings = {"buffer_size": 100_000, "learning_starts": 100_000, "target_update_interval": 1000}
    _train("stable_baselines3", "DQN", game, 1, seed, report, settings | {"exploration_final_eps": 0.01})


def dqn(game: str, seed: int, report: Report, library: str = "stable_baselines3") -> None:
    settings: dict[str, Any] = {"batch_size": 32, "train_freq": 4, "target_update_interval": 8000}
    settings["buffer_size"] = 10_000
    if game == "CartPole":
        settings = {"batch_size": 64, "train_freq": 64, "gradient_steps": 32, "target_update_interval": 256}
        settings["policy_kwargs"] = {"net_arch": [128, 128]}
    greedy = {"learning_starts": 1000, "exploration_initial_eps": 0.01, "exploration_final_eps": 0.01}
    _train(library, "DQN", game, 1, seed, report, settings | greedy)


def a2c(game: str, seed: int, report: Report) -> None:
    _train("stable_baselines3", "A2C", game, 32, seed, report, {"n_steps": 20})


sbx_ppo, sbx_dqn = functools.partial(zoo_ppo, library="sbx"), functools.partial(dqn, library="sbx")


def _train(library: str, name: str, game: str, envs: int, seed: int, report: Report, settings: dict[str, Any]) -> None:
    def after_a_step(variables: dict[str, Any], _: object) -> bool:
        report(model.num_timesteps, [info["episode"]["r"] for info in variables["infos"] if "episode" in info])
        return True

    if game == "CartPole":
        policy, env, steps = "MlpPolicy", make_vec_env("CartPole-v1", envs, seed), _CARTPOLE_STEPS
    else:
        gymnasium.register_envs(ale_py)
        env = VecFrameStack(make_atari_env(f"{game}NoFrameskip-v4", envs, seed), 4)
        policy, steps = "CnnPolicy", _ATARI_STEPS
    model = getattr(importlib.import_module(library), name)(policy, env, seed=seed, device="cpu", **settings)
    model.learn(steps, callback=after_a_step)
