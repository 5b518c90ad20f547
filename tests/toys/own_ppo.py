"""PPO in one file, with all its variables at the top."""

import dataclasses
import hashlib
import random
import time

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from tqdm import tqdm

import runner


@dataclasses.dataclass
class Args:
    seed: int = 1
    num_envs: int = 2
    num_steps: int = 16
    num_iterations: int = 10
    learning_rate: float = 0.01
    gamma: float = 0.99


def make_env():
    env = gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"))
    return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(env))


if __name__ == "__main__":
    args = Args()
    run_name = f"ppo_{args.seed}_{time.time_ns()}"
    random.seed(args.seed)
    np.random.seed(args.seed)
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    envs = gym.vector.SyncVectorEnv([make_env] * args.num_envs)
    envs = runner.record(envs)
    actor, critic = (nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, size)) for size in (2, 1))
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=args.learning_rate)
    obs = torch.zeros(args.num_steps, args.num_envs, 4)
    actions, logprobs, rewards, dones = (torch.zeros(args.num_steps, args.num_envs) for _ in range(4))
    global_step, start_time = 0, time.time()
    next_obs = torch.Tensor(envs.reset(seed=args.seed)[0])
    bar = tqdm(range(1, args.num_iterations + 1))

    for iteration in runner.resumable(bar, globals(), base_dir="run", checkpoint_every=64):
        optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - (iteration - 1) / args.num_iterations)
        for step in range(args.num_steps):
            global_step += args.num_envs
            obs[step] = next_obs
            with torch.no_grad():
                choice = torch.distributions.Categorical(logits=actor(next_obs))
                actions[step] = action = choice.sample()
                logprobs[step] = choice.log_prob(action)
            next_obs, reward, terminated, truncated, infos = envs.step(action.numpy())
            next_obs = torch.Tensor(next_obs)
            rewards[step], dones[step] = torch.tensor(reward), torch.tensor(terminated | truncated)

        returns, future = torch.zeros_like(rewards), critic(next_obs).detach().flatten()
        for step in reversed(range(args.num_steps)):
            returns[step] = future = rewards[step] + args.gamma * future * (1 - dones[step])
        order = np.random.permutation(args.num_steps * args.num_envs)
        for rows in np.split(order, 2):
            seen = obs.flatten(0, 1)[rows]
            advantage = returns.flatten()[rows] - critic(seen).flatten()
            choice = torch.distributions.Categorical(logits=actor(seen))
            ratio = (choice.log_prob(actions.flatten()[rows]) - logprobs.flatten()[rows]).exp()
            gain = torch.min(ratio * advantage.detach(), ratio.clamp(0.8, 1.2) * advantage.detach())
            loss = advantage.square().mean() - gain.mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        runner.log(loss=loss)
        bar.set_postfix(speed=int(global_step / (time.time() - start_time)))

    weights = b"".join(each.detach().numpy().tobytes() for each in actor.parameters())
    print("weights", hashlib.sha256(weights).hexdigest(), global_step)
