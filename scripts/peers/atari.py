"""What the plain PyTorch agents share: ale-py's vector environment, and the convolutions of Mnih et al. (2015)."""

import re
from typing import Any

import numpy as np
import torch
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AutoresetMode
from torch import nn

from scripts.peers import Report

FEATURES = 3136


class Games:
    """Clips the rewards, and reports the raw scores. A game that ends is reset in the same step."""

    def __init__(self, game: str, count: int, seed: int, report: Report, **options: Any) -> None:
        rom = re.sub(r"(?<!^)(?=[A-Z])", "_", game).lower()
        self._envs = AtariVectorEnv(
            rom, count, reward_clipping=False, autoreset_mode=AutoresetMode.SAME_STEP, **options
        )
        self.actions, self.steps = len(self._envs.ale.get_action_set()), 0
        self.screens = torch.tensor(self._envs.reset(seed=seed * count)[0])
        self._scores, self._report = np.zeros(count), report

    def step(self, actions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the rewards, and which games have ended."""
        screens, rewards, terminated, truncated, _ = self._envs.step(actions.numpy())
        self.screens, self.steps, ended = torch.tensor(screens), self.steps + len(actions), terminated | truncated
        self._scores += rewards
        self._report(self.steps, self._scores[ended].tolist())
        self._scores[ended] = 0
        return torch.tensor(rewards.clip(-1, 1), dtype=torch.float32), torch.tensor(ended)


def convolutions(*, layer_norm: bool) -> nn.Sequential:
    layers: list[nn.Module] = []
    for channels, filters, size, stride, side in ((4, 32, 8, 4, 20), (32, 64, 4, 2, 9), (64, 64, 3, 1, 7)):
        norm = [nn.LayerNorm([filters, side, side])] if layer_norm else []
        layers += [nn.Conv2d(channels, filters, size, stride), *norm, nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten())
