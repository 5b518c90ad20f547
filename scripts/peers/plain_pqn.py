"""PQN as a PyTorch script would have it: it plays, and then it learns."""

import torch
from torch import nn

from scripts.peers import Report
from scripts.peers.atari import FEATURES, Games, convolutions

ENVS, ROLLOUT_STEPS, EPOCHS, BATCH_SIZE = 16, 32, 2, 64
GAMMA, LAMBDA = 0.99, 0.9
LEARNING_RATE, DECAY_STEPS, LEAST_RATE_SHARE = 3e-4, 1_300_000, 0.05
EPSILON_END, EPSILON_STEPS = 0.001, 60_000


def train(game: str, seed: int, report: Report) -> None:
    games = Games(game, ENVS, seed, report)
    dense = nn.Linear(FEATURES, 512), nn.LayerNorm(512), nn.ReLU(), nn.Linear(512, games.actions)
    network = nn.Sequential(convolutions(layer_norm=True), *dense)
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.orthogonal_(layer.weight, 2**0.5)
            nn.init.zeros_(layer.bias)
    optimizer = torch.optim.Adam(network.parameters())
    while True:
        screens, actions, targets = _rollout(games, network)
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * max(LEAST_RATE_SHARE, 1 - games.steps / DECAY_STEPS)
        for _ in range(EPOCHS):
            for rows in torch.randperm(len(actions)).split(BATCH_SIZE):
                q_values = network(screens[rows] / 255).gather(1, actions[rows, None])[:, 0]
                optimizer.zero_grad()
                nn.functional.mse_loss(q_values, targets[rows]).backward()
                nn.utils.clip_grad_norm_(network.parameters(), 10)
                optimizer.step()


@torch.no_grad()
def _rollout(games: Games, network: nn.Module) -> list[torch.Tensor]:
    """The screens, the actions and their Q(lambda) returns."""
    steps = []
    for _ in range(ROLLOUT_STEPS):
        screens, epsilon = games.screens, max(EPSILON_END, 1 - games.steps / EPSILON_STEPS)
        value, best = network(screens / 255).max(1)
        action = torch.where(torch.rand(ENVS) < epsilon, torch.randint(games.actions, (ENVS,)), best)
        steps.append((screens, action, value, *games.step(action)))
    screens, actions, values, rewards, ended = map(torch.stack, zip(*steps, strict=True))
    target = value = network(games.screens / 255).amax(1)
    targets = torch.empty_like(values)
    for time in reversed(range(ROLLOUT_STEPS)):
        targets[time] = target = rewards[time] + GAMMA * ~ended[time] * (LAMBDA * target + (1 - LAMBDA) * value)
        value = values[time]
    return [each.flatten(0, 1) for each in (screens, actions, targets)]
