"""Q-learning with a table. Tests put code in place of the comments in capitals."""

import argparse
import hashlib
import time

import gymnasium as gym
import numpy as np

import runner

parser = argparse.ArgumentParser()
parser.add_argument("--rate", type=float, default=0.5)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--steps", type=int, default=320)
args = parser.parse_args()
began = time.perf_counter()
env = gym.make("Taxi-v4", max_episode_steps=25)
env = runner.record(env)
rng = np.random.default_rng(args.seed)
table = rng.random((500, 6))
notes = open("notes.txt", "w")  # noqa: SIM115
state, _ = env.reset(seed=args.seed)
took = time.perf_counter() - began
# BEFORE

for step in runner.resumable(range(args.steps), globals(), base_dir="run", checkpoint_every=64):
    action = int(rng.integers(6) if rng.random() < 0.3 else table[state].argmax())
    # INSIDE
    after, reward, terminated, truncated, _ = env.step(action)
    error = reward + 0.9 * table[after].max() - table[state, action]
    table[state, action] += args.rate * error
    state = env.reset()[0] if terminated or truncated else after
    print(step, action, file=notes)
    runner.log(error=error)
notes.close()
print("weights", hashlib.sha256(table.tobytes()).hexdigest(), step)
