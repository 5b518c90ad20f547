"""DQN in PyTorch, for vector observations and discrete actions.

scripts/run --gin examples/pytorch_dqn.gin
"""

import copy
import dataclasses
from typing import Any

import gin
import numpy as np
import torch
from torch import nn

import runner


class Greedy(runner.Policy):
    """The runner saves `variables`, and evaluates `__call__` without gradients."""

    per_action = ("4.weight", "4.bias")

    def __init__(self, network: nn.Module) -> None:
        self.network = network

    @property
    def variables(self) -> dict[str, torch.Tensor]:
        return self.network.state_dict()

    def __call__(self, observation: torch.Tensor, mask: torch.Tensor, carry: Any, seed: Any) -> runner.Decision:
        q_values = self.network(observation)
        return runner.Decision(q_values.masked_fill(~mask, -torch.inf).argmax(1), carry, {"q_values": q_values})


@gin.configurable(denylist=["spec", "seed"])
@dataclasses.dataclass(eq=False)
class PyTorchDQN(runner.Agent):
    backend = "pytorch"

    spec: runner.EnvSpec
    seed: int
    hidden: int = 128
    learning_rate: float = 1e-3
    gamma: float = 0.99
    batch_size: int = 64
    warmup_steps: int = 1000
    update_every: int = 2
    target_update_every: int = 256
    epsilon_end: float = 0.04
    epsilon_decay_steps: int = 8000

    def __post_init__(self) -> None:
        observation, actions = self.spec.observation, self.spec.actions
        is_vector = not isinstance(observation, dict) and (observation.dtype, len(observation.shape)) == ("float32", 1)
        if not (is_vector and isinstance(actions, runner.DiscreteActions)):
            raise runner.UsageError("This DQN needs a vector observation and discrete actions.")
        # The runner has seeded PyTorch, and made the run's device the default one.
        self.network = nn.Sequential(
            nn.Linear(observation.shape[0], self.hidden),
            nn.ReLU(),
            nn.Linear(self.hidden, self.hidden),
            nn.ReLU(),
            nn.Linear(self.hidden, actions.count),
        )
        self.policy = Greedy(self.network)
        self.target = copy.deepcopy(self.network).requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.network.parameters(), self.learning_rate)
        self.replay = runner.Replay(self.spec, gamma=self.gamma)
        self.rng = np.random.default_rng(self.seed)
        self.steps = 0

    @torch.no_grad()
    def act(self, step: runner.TimeStep) -> np.ndarray:
        epsilon = max(self.epsilon_end, 1 - self.steps / self.epsilon_decay_steps)
        self.steps += len(step)
        q_values = self.network(torch.as_tensor(step.observation))
        scores = torch.where(torch.rand(len(step), 1) < epsilon, torch.rand_like(q_values), q_values)
        return scores.masked_fill(~torch.as_tensor(step.mask), -torch.inf).argmax(1).cpu().numpy()

    def observe(self, step: runner.TimeStep) -> None:
        self.replay.add(step)

    def learn(self) -> dict[str, float]:
        before, metrics = self.steps - self.spec.envs, {}
        for step in range(max(before, self.warmup_steps) + 1, self.steps + 1):
            if step % self.update_every == 0:
                _, batch = self.replay.sample(self.batch_size, step, self.rng)
                metrics = {"loss": self.update(batch)}
            if step % self.target_update_every == 0:
                self.target.load_state_dict(self.network.state_dict())
        return metrics

    def update(self, batch: runner.Transitions) -> float:
        tensor = torch.as_tensor
        q_tn = self.target(tensor(batch.observation_tn)).masked_fill(~tensor(batch.mask_tn), -1e9)
        target = tensor(batch.reward) + tensor(batch.discount) * q_tn.max(1).values
        q_t = self.network(tensor(batch.observation_t)).gather(1, tensor(batch.action_t).long()[:, None])[:, 0]
        loss = nn.functional.huber_loss(q_t, target)
        self.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.network.parameters(), 10)
        self.optimizer.step()
        return loss.item()

    def adopt_policy(self) -> None:
        self.target.load_state_dict(self.network.state_dict())
