"""Acting with an actor-critic network."""

import tensorflow as tf

from agents.acktr.network import ActorCritic
from agents.acktr.normalizers import ObservationNormalizer
from runner import Decision, Policy, nest


class ActorCriticPolicy(Policy):
    """Draws an action from the network's distribution or, if `greedy`, takes the likeliest."""

    def __init__(self, network: ActorCritic, normalizer: ObservationNormalizer, *, greedy: bool) -> None:
        self.network, self.normalizer = network, normalizer
        self.variables = network.variables | {f"normalizer.{name}": each for name, each in normalizer.variables.items()}
        self.per_action = network.per_action
        self._greedy = greedy

    def initial_carry(self, rows: int) -> nest.Nest:
        return self.network.initial_carry(rows)

    def __call__(self, observation: nest.Nest, mask: tf.Tensor, carry: nest.Nest, seed: tf.Tensor) -> Decision:
        distribution, value, carry = self.network(self.normalizer(observation), mask, carry)
        action = distribution.mode() if self._greedy else distribution.sample(seed)
        return Decision(action, carry, distribution.parameters | {"value": value})

    def explore(self, observation: nest.Nest, mask: tf.Tensor, carry: nest.Nest, seed: tf.Tensor) -> tuple:
        """A sampled action, the value and the next carry, for training."""
        distribution, value, carry = self.network(self.normalizer(observation), mask, carry, skip_repeats=True)
        return distribution.sample(seed), value, carry
