"""Rainbow as a PyTorch script would have it, at the settings of configs/rainbow.gin.

Its replay is short, as it serves only to time the steps.
"""

import collections
import copy

import torch
from torch import nn

from scripts.peers import Report
from scripts.peers.atari import FEATURES, Games, convolutions

CAPACITY, WARMUP_STEPS, BATCH_SIZE, UPDATE_EVERY, TARGET_EVERY = 10_000, 1000, 32, 4, 8000
GAMMA, N_STEP, ALPHA, BETA, NOISE_SCALE = 0.99, 3, 0.5, 0.4, 0.1
SUPPORT = torch.linspace(-10, 10, 51)


class Noisy(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.weight_sigma = nn.Parameter(torch.full_like(self.weight, NOISE_SCALE / inputs**0.5))
        self.bias_sigma = nn.Parameter(torch.full_like(self.bias, NOISE_SCALE / inputs**0.5))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """It never builds the noisy weights, which would be slower."""
        noise = torch.randn(self.in_features + self.out_features)
        noise_in, noise_out = (noise.sign() * noise.abs().sqrt()).split([self.in_features, self.out_features])
        return super().forward(x) + nn.functional.linear(x * noise_in, self.weight_sigma, self.bias_sigma) * noise_out


class Network(nn.Module):
    def __init__(self, actions: int) -> None:
        super().__init__()
        self.torso = convolutions(layer_norm=False)
        self.value, self.advantage = (
            nn.Sequential(Noisy(FEATURES, 512), nn.ReLU(), Noisy(512, rows * len(SUPPORT))) for rows in (1, actions)
        )

    def forward(self, screens: torch.Tensor) -> torch.Tensor:
        """Log-probabilities, as [rows, actions, atoms]."""
        features = self.torso(screens / 255)
        advantage = self.advantage(features).unflatten(1, (-1, len(SUPPORT)))
        return (self.value(features)[:, None] + advantage - advantage.mean(1, keepdim=True)).log_softmax(2)

    @torch.no_grad()
    def best_actions(self, screens: torch.Tensor) -> torch.Tensor:
        return (self(screens).exp() @ SUPPORT).argmax(1)


def train(game: str, seed: int, report: Report) -> None:
    games = Games(game, 1, seed, report, repeat_action_probability=0.25, noop_max=0, use_fire_reset=False)
    online = Network(games.actions)
    target, optimizer = copy.deepcopy(online), torch.optim.Adam(online.parameters(), 6.25e-5, eps=1e-5)
    recent, replay, priorities = collections.deque[tuple](maxlen=N_STEP), dict[int, tuple](), torch.zeros(CAPACITY)
    while True:
        screens = games.screens
        action = online.best_actions(screens)
        recent.append((screens, action, *games.step(action)))
        reward, discount = torch.zeros(1), torch.ones(1)
        for _, _, each, ended in recent:
            reward, discount = reward + discount * each, discount * GAMMA * ~ended
        slot = games.steps % CAPACITY
        replay[slot], priorities[slot] = (*recent[0][:2], reward, discount, games.screens), priorities.max().clamp(1)
        if games.steps % TARGET_EVERY == 0:
            target.load_state_dict(online.state_dict())
        if games.steps >= WARMUP_STEPS and games.steps % UPDATE_EVERY == 0:
            slots = torch.multinomial(priorities, BATCH_SIZE, replacement=True)
            losses = _losses(online, target, *map(torch.cat, zip(*map(replay.get, slots.tolist()), strict=True)))
            weights = priorities[slots] ** -BETA
            optimizer.zero_grad()
            (losses * weights / weights.max()).mean().backward()
            nn.utils.clip_grad_norm_(online.parameters(), 10)
            optimizer.step()
            priorities[slots] = losses.detach() ** ALPHA


def _losses(online: Network, target: Network, *batch: torch.Tensor) -> torch.Tensor:
    screens, action, reward, discount, later_screens = batch
    rows = torch.arange(len(action))
    with torch.no_grad():
        later = target(later_screens)[rows, online.best_actions(later_screens)].exp()
        moved = (reward[:, None] + discount[:, None] * SUPPORT).clamp(SUPPORT[0], SUPPORT[-1])
        shares = (1 - (moved[:, None] - SUPPORT[:, None]).abs() / (SUPPORT[1] - SUPPORT[0])).clamp(0)
    return -((shares * later[:, None]).sum(2) * online(screens)[rows, action]).sum(1)
