"""The peers' side of scripts/bench. Runs in the peer's own environment, and prints steps per second.

Usage: bench_peer.py PEER WORK THREADS FIRST_STEP LAST_STEP
"""

import importlib
import sys
import time
from typing import Any

import ale_py
import gymnasium
import torch
from stable_baselines3 import A2C, DQN
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack


def atari(game: str, count: int) -> Any:
    gymnasium.register_envs(ale_py)
    return VecFrameStack(make_atari_env(f"{game}NoFrameskip-v4", count, seed=0), 4)


def build(peer: str, work: str) -> Any:
    greedy = {"learning_starts": 1000, "exploration_initial_eps": 0.01, "exploration_final_eps": 0.01}
    if work not in ("cartpole", "acktr"):
        settings = {"batch_size": 32, "train_freq": 4, "target_update_interval": 8000, "buffer_size": 10_000}
        return DQN("CnnPolicy", atari(work, 1), device="cpu", **settings, **greedy)
    if work == "cartpole":
        settings = {"batch_size": 64, "train_freq": 64, "gradient_steps": 32, "target_update_interval": 256}
        network = {"net_arch": [128, 128]}
        kind = importlib.import_module("sbx").DQN if peer == "SBX" else DQN
        return kind("MlpPolicy", "CartPole-v1", device="cpu", policy_kwargs=network, **settings, **greedy)
    return A2C("CnnPolicy", atari("Breakout", 32), device="cpu", n_steps=20)


def main() -> None:
    peer, work, (threads, first, last) = sys.argv[1], sys.argv[2], map(int, sys.argv[3:])
    torch.set_num_threads(threads)
    model = build(peer, work)
    model.learn(first)
    step, start = model.num_timesteps, time.perf_counter()
    model.learn(last - step, reset_num_timesteps=False)
    print((model.num_timesteps - step) / (time.perf_counter() - start))


if __name__ == "__main__":
    main()
