"""DQN in one function, with one step in each iteration."""

import copy
import hashlib
import random

import gymnasium as gym
import numpy as np
import torch

import runner


class ReplayBuffer:
    def __init__(self, size):
        self.rows, self.count = np.zeros((size, 19), np.float32), 0

    def add(self, *parts):
        self.rows[self.count % len(self.rows)] = np.hstack(parts)
        self.count += 1

    def sample(self, size):
        rows = self.rows[np.random.randint(min(self.count, len(self.rows)), size=size)]
        return torch.from_numpy(rows).split([8, 1, 1, 1, 8], dim=1)


def train(seed, steps):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    env = gym.make("LunarLander-v3")
    env = runner.record(env)
    env.action_space.seed(seed)
    network = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 4))
    target, optimizer = copy.deepcopy(network), torch.optim.Adam(network.parameters())
    buffer, epsilon = ReplayBuffer(300_000), 1.0
    obs, _ = env.reset(seed=seed)

    for step in runner.resumable(range(steps), globals(), base_dir="run", checkpoint_every=64):
        epsilon *= 0.995
        action = env.action_space.sample() if random.random() < epsilon else int(network(torch.tensor(obs)).argmax())
        next_obs, reward, terminated, truncated, _ = env.step(action)
        buffer.add(obs, action, reward, terminated, next_obs)
        obs = env.reset()[0] if terminated or truncated else next_obs
        if step > 30 and step % 4 == 0:
            before, taken, paid, ended, after = buffer.sample(8)
            goal = paid + 0.99 * (1 - ended) * target(after).max(1, keepdim=True).values.detach()
            optimizer.zero_grad()
            (network(before).gather(1, taken.long()) - goal).square().mean().backward()
            optimizer.step()
        if step % 50 == 0:
            target.load_state_dict(network.state_dict())
    return network, epsilon


network, epsilon = train(seed=1, steps=320)
weights = b"".join(each.detach().numpy().tobytes() for each in network.parameters())
print("weights", hashlib.sha256(weights).hexdigest(), epsilon)
