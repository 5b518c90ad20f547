"""One update of an actor-critic network from one batch of sequences."""

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from agents.acktr.network import Outputs
from agents.acktr.policy import ActorCriticPolicy
from agents.device_plan import planned
from agents.kfac.blocks import Trace
from agents.kfac.optimizer import KFAC
from agents.optimizers import Optimizer
from runner import compiled, nest, tensor_seed


class Sequences(NamedTuple):
    """The network's inputs. All but `carry`, the state before the first step, are [time, streams, ...]."""

    observation: nest.Nest
    mask: np.ndarray
    first: np.ndarray
    carry: nest.Nest


class Targets(NamedTuple):
    """The actions taken, their advantages and the value targets, each [time, streams, ...]."""

    action: np.ndarray
    advantage: np.ndarray
    value: np.ndarray


class Learner:
    """Computes the actor-critic loss and updates the network.

    The value is treated as the mean of a Gaussian with standard deviation `value_std`. That gives it a likelihood, and
    so a Fisher matrix.
    """

    def __init__(
        self,
        policy: ActorCriticPolicy,
        optimizer: Optimizer,
        *,
        value_weight: float,
        entropy_weight: float,
        value_std: float,
        value_in_kl: bool,
    ) -> None:
        self.optimizer = optimizer
        self._network, self._normalizer = policy.network, policy.normalizer
        self._value_weight, self._entropy_weight, self._value_std = value_weight, entropy_weight, value_std
        self._value_in_kl = value_in_kl
        convolves = self._network.is_convolutional
        self._observe_curvature = planned(self._curvature, convolves=convolves)
        self._descend = planned(self._gradient_step, convolves=convolves)
        self._measure_kl = planned(self._kl, convolves=convolves)
        self._update_normalizer = compiled(self._normalizer.update)

    def update(
        self, sequences: Sequences, targets: Targets, acted: np.ndarray, learning_rate: float, rng: np.random.Generator
    ) -> dict[str, float]:
        """Makes one update from the steps that were `acted`, and returns the metrics to log."""
        weights = () if acted.all() else ((acted / acted.mean()).astype(np.float32),)
        if isinstance(self.optimizer, KFAC):
            sample = self._sample(sequences, acted, self.optimizer.statistics_rows, rng)
            before = self._observe_curvature(sample, tensor_seed(rng))
            self.optimizer.refresh()
            metrics = self._descend(sequences, targets, np.float32(learning_rate), *weights)
            metrics["kl"] = self.optimizer.check_step(lambda: self._measure_kl(sample, before), learning_rate)
        else:
            metrics = self._descend(sequences, targets, np.float32(learning_rate), *weights)
        if self._normalizer.variables:
            self._update_normalizer(sequences.observation)
        return {name: float(value) for name, value in metrics.items()}

    def _sample(self, sequences: Sequences, acted: np.ndarray, rows: int, rng: np.random.Generator) -> Sequences:
        """Samples about `rows` rows: whole sequences for a recurrent network, and otherwise single steps."""
        time, streams = sequences.first.shape
        if rows >= time * streams and (acted.all() or self._network.is_recurrent):
            return sequences
        at: tuple[slice | np.ndarray, np.ndarray]
        if self._network.is_recurrent:
            at = (slice(None), rng.choice(streams, math.ceil(rows / time), replace=False))
        else:
            steps, rows = np.flatnonzero(acted), min(rows, acted.size)
            at = np.divmod(rng.choice(steps, (1, rows), replace=rows > len(steps)), streams)
        return Sequences(
            nest.map_leaves(lambda leaf: leaf[at], sequences.observation),
            sequences.mask[at],
            sequences.first[at],
            nest.map_leaves(lambda leaf: leaf[at[1]], sequences.carry),
        )

    def _forward(self, sequences: Sequences, trace: Trace | None = None) -> Outputs:
        observation = self._normalizer(nest.map_leaves(_as_rows, sequences.observation))
        mask = _as_rows(sequences.mask)
        return self._network(observation, mask, sequences.carry, sequences.first, trace, skip_repeats=True)

    def _curvature(self, sequences: Sequences, seed: tf.Tensor) -> dict[str, tf.Tensor]:
        """Adds a batch to K-FAC's statistics, and returns what `_kl` compares the updated network with."""
        assert isinstance(self.optimizer, KFAC)
        parameters = {}

        def log_likelihood(trace: Trace) -> tf.Tensor:
            distribution, value, _ = self._forward(sequences, trace)
            parameters.update(distribution.parameters | ({"value": value} if self._value_in_kl else {}))
            action = distribution.sample(seed + tf.constant([1, 0]))
            noise = tf.random.stateless_normal(value.shape, seed + tf.constant([2, 0]))
            # The last term has the same gradient as the log-density of the sample `value + value_std * noise`.
            return distribution.log_probability(action) + value * noise / self._value_std

        self.optimizer.observe(log_likelihood, seed)
        return parameters

    def _gradient_step(
        self, sequences: Sequences, targets: Targets, learning_rate: tf.Tensor, weights: tf.Tensor | None = None
    ) -> dict[str, tf.Tensor]:
        def mean(rows: tf.Tensor) -> tf.Tensor:
            return tf.reduce_mean(rows if weights is None else rows * _as_rows(weights))

        action, advantage, target_value = map(_as_rows, targets)
        with tf.GradientTape() as tape:
            distribution, value, _ = self._forward(sequences)
            policy_loss = -mean(advantage * distribution.log_probability(action))
            value_loss = mean(tf.square(value - target_value))
            entropy = mean(distribution.entropy())
            loss = policy_loss + self._value_weight * value_loss - self._entropy_weight * entropy
        self.optimizer.apply(tape.gradient(loss, self._network.variables), learning_rate)
        return {"loss": loss, "policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}

    def _kl(self, sequences: Sequences, before: dict[str, tf.Tensor]) -> tf.Tensor:
        distribution, value, _ = self._forward(sequences)
        kl = distribution.kl_from(before)
        if self._value_in_kl:
            kl += tf.square((value - before["value"]) / self._value_std) / 2
        return tf.reduce_mean(kl)


def _as_rows(tensor: tf.Tensor) -> tf.Tensor:
    time, streams, *rest = tensor.shape
    return tf.reshape(tensor, [time * streams, *rest])
