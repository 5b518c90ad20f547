"""Random play on a batch. Tests put code in place of the comment in capitals."""

import gymnasium as gym
import numpy as np

import runner

envs = gym.make_vec("CartPole-v1", 4)
# ENVS
envs = runner.record(envs)
rng, seen = np.random.default_rng(0), np.zeros(4)
envs.reset(seed=0)
for _ in runner.resumable(range(120), globals(), base_dir="run", checkpoint_every=64):
    seen += envs.step(rng.integers(2, size=4))[0].sum(axis=0)
print("weights", seen.tobytes().hex())
