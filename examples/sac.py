"""Soft actor-critic (Haarnoja et al., 2018) in PyTorch, for vector observations and continuous actions.

scripts/run --gin examples/sac.gin
"""

import copy
import dataclasses
import math
from typing import Any

import gin
import numpy as np
import torch
from torch import nn

import runner


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Module:
    layers = nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, outputs)
    return nn.Sequential(*layers)


class Actor(runner.Policy):
    """A Gaussian that tanh squashes into the bounds. Evaluations play its middle, without noise."""

    def __init__(self, inputs: int, hidden: int, actions: runner.ContinuousActions) -> None:
        self.network = mlp(inputs, hidden, 2 * len(actions.low))
        low, high = torch.tensor(actions.low), torch.tensor(actions.high)
        self.middle, self.radius = (high + low) / 2, (high - low) / 2

    @property
    def variables(self) -> dict[str, torch.Tensor]:
        return self.network.state_dict()

    def __call__(self, observation: torch.Tensor, mask: torch.Tensor, carry: Any, seed: Any) -> runner.Decision:
        mean, _ = self.network(observation).chunk(2, dim=1)
        return runner.Decision(self.middle + self.radius * mean.tanh(), carry, {})

    def sample(self, observation: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Actions, and their log-probabilities on a scale from -1 to 1."""
        mean, log_std = self.network(observation).chunk(2, dim=1)
        gaussian = torch.distributions.Normal(mean, log_std.clamp(-20, 2).exp(), validate_args=False)
        drawn = gaussian.rsample()
        log_slope = 2 * (math.log(2) - drawn - nn.functional.softplus(-2 * drawn))  # Of tanh, also where it is flat.
        return self.middle + self.radius * drawn.tanh(), (gaussian.log_prob(drawn) - log_slope).sum(1)


class Critics(nn.Module):
    """Two estimates of an action's value. Taking the lower one offsets their optimism."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.networks = nn.ModuleList(mlp(inputs, hidden, 1) for _ in range(2))

    def forward(self, observation: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
        both = torch.cat([observation, action], 1)
        return torch.stack([network(both)[:, 0] for network in self.networks])


@gin.configurable(denylist=["spec", "seed"])
@dataclasses.dataclass(eq=False)
class SAC(runner.Agent):
    backend = "pytorch"

    spec: runner.EnvSpec
    seed: int
    hidden: int = 256
    learning_rate: float = 3e-4
    gamma: float = 0.99
    batch_size: int = 256
    warmup_steps: int = 1000
    target_rate: float = 0.005

    def __post_init__(self) -> None:
        observation, actions = self.spec.observation, self.spec.actions
        if isinstance(observation, dict) or (observation.dtype, len(observation.shape)) != ("float32", 1):
            raise runner.UsageError("This SAC needs a vector observation.")
        if not (isinstance(actions, runner.ContinuousActions) and np.isfinite([actions.low, actions.high]).all()):
            raise runner.UsageError("This SAC needs continuous actions with finite bounds.")
        self.actions = actions
        self.policy = self.actor = Actor(observation.shape[0], self.hidden, actions)
        self.critics = Critics(observation.shape[0] + len(actions.low), self.hidden)
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_temperature = torch.zeros((), requires_grad=True)
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters(), self.learning_rate)
        self.actor_parameters = [*self.actor.network.parameters(), self.log_temperature]
        self.actor_optimizer = torch.optim.Adam(self.actor_parameters, self.learning_rate)
        self.replay = runner.Replay(self.spec, gamma=self.gamma)
        self.rng = np.random.default_rng(self.seed)
        self.steps = 0

    @torch.no_grad()
    def act(self, step: runner.TimeStep) -> np.ndarray:
        self.steps += len(step)
        if self.steps <= self.warmup_steps:
            return self.rng.uniform(self.actions.low, self.actions.high, (len(step), *self.actions.shape))
        return self.actor.sample(torch.as_tensor(step.observation))[0].cpu().numpy()

    def observe(self, step: runner.TimeStep) -> None:
        self.replay.add(step)

    def learn(self) -> dict[str, float]:
        metrics = {}
        for _ in range(min(self.spec.envs, self.steps - self.warmup_steps)):  # One update for each step.
            _, batch = self.replay.sample(self.batch_size, self.steps, self.rng)
            metrics = {"critic_loss": self.update_critics(batch)} | self.update_actor(batch)
        return metrics

    def update_critics(self, batch: runner.Transitions) -> float:
        tensor = torch.as_tensor
        with torch.no_grad():
            action_tn, log_probability = self.actor.sample(observation_tn := tensor(batch.observation_tn))
            value_tn = self.targets(observation_tn, action_tn).amin(0) - self.log_temperature.exp() * log_probability
            target = tensor(batch.reward) + tensor(batch.discount) * value_tn
        loss = (self.critics(tensor(batch.observation_t), tensor(batch.action_t)) - target).square().mean()
        self.critic_optimizer.zero_grad()
        loss.backward()
        self.critic_optimizer.step()
        with torch.no_grad():
            for slow, fast in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
                slow.lerp_(fast, self.target_rate)
        return loss.item()

    def update_actor(self, batch: runner.Transitions) -> dict[str, float]:
        """Also moves the temperature, until the entropy is -1 for each dimension of the action."""
        action, log_probability = self.actor.sample(observation := torch.as_tensor(batch.observation_t))
        temperature, entropy = self.log_temperature.exp().detach(), -log_probability.mean()
        loss = -self.critics(observation, action).amin(0).mean() - temperature * entropy
        loss += self.log_temperature * (entropy.detach() + len(self.actions.low))
        self.actor_optimizer.zero_grad()
        loss.backward(inputs=self.actor_parameters)
        self.actor_optimizer.step()
        return {"entropy": entropy.item(), "temperature": temperature.item()}
