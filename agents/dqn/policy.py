"""Acting on action values."""

import tensorflow as tf

from agents import losses
from agents.dqn.heads import Head
from agents.dqn.network import QNetwork
from runner import Decision, Policy, nest


class QPolicy(Policy):
    """Epsilon-greedy over the legal actions, with noisy layers at their mean."""

    def __init__(self, network: QNetwork, head: Head, epsilon: float) -> None:
        self.network = network
        self.variables = network.variables
        self.per_action = network.per_action
        self._head = head
        self._epsilon = epsilon

    def __call__(self, observation: nest.Nest, mask: tf.Tensor, carry: nest.Nest, seed: tf.Tensor) -> Decision:
        diagnostics = self._head.diagnostics(self.network(observation))
        draws = tf.random.stateless_uniform(tf.shape(mask) + tf.constant([0, 1]), seed)
        scores = tf.where(draws[:, :1] < self._epsilon, draws[:, 1:], diagnostics["q_values"])
        return Decision(losses.best_legal(scores, mask), carry, diagnostics)

    def noisy_greedy(self, observation: nest.Nest, mask: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        """The best action under a fresh draw of any noisy layers, for training."""
        return losses.best_legal(self._head.q_values(self.network(observation, seed)), mask)
