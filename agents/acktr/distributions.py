"""Distributions over actions, one for each row."""

import abc
import math

import tensorflow as tf

from agents import losses

# Finite, so that a probability of zero times its logarithm is zero.
_ILLEGAL_LOGIT = -1e9


class Distribution(abc.ABC):
    """A batch of action distributions. `parameters` also serve as the policy's diagnostics."""

    parameters: dict[str, tf.Tensor]

    @abc.abstractmethod
    def sample(self, seed: tf.Tensor) -> tf.Tensor: ...

    @abc.abstractmethod
    def mode(self) -> tf.Tensor: ...

    @abc.abstractmethod
    def log_probability(self, action: tf.Tensor) -> tf.Tensor: ...

    @abc.abstractmethod
    def entropy(self) -> tf.Tensor: ...

    @abc.abstractmethod
    def kl_from(self, old: dict[str, tf.Tensor]) -> tf.Tensor:
        """KL(old, self), given the `parameters` of the old distribution."""


class Softmax(Distribution):
    """A categorical distribution over the legal actions."""

    def __init__(self, logits: tf.Tensor, mask: tf.Tensor) -> None:
        self._mask = mask
        self._logs = tf.nn.log_softmax(tf.where(mask, logits, _ILLEGAL_LOGIT))
        self._probabilities = tf.exp(self._logs)
        self.parameters = {"action_probabilities": self._probabilities}

    def sample(self, seed: tf.Tensor) -> tf.Tensor:
        uniform = tf.random.stateless_uniform(tf.shape(self._logs), seed, minval=1e-20, maxval=1.0)
        return losses.best_legal(self._logs - tf.math.log(-tf.math.log(uniform)), self._mask)

    def mode(self) -> tf.Tensor:
        return losses.best_legal(self._logs, self._mask)

    def log_probability(self, action: tf.Tensor) -> tf.Tensor:
        return losses.of_action(self._logs[:, :, None], action)[:, 0]

    def entropy(self) -> tf.Tensor:
        return -tf.reduce_sum(self._probabilities * self._logs, axis=1)

    def kl_from(self, old: dict[str, tf.Tensor]) -> tf.Tensor:
        probabilities = old["action_probabilities"]
        return tf.reduce_sum(tf.math.xlogy(probabilities, probabilities) - probabilities * self._logs, axis=1)


class Factored(Distribution):
    """Independent discrete choices, each a softmax over its own slice of the logits and the mask."""

    def __init__(self, logits: tf.Tensor, mask: tf.Tensor, counts: tuple[int, ...]) -> None:
        self._counts = list(counts)
        self._choices = list(map(Softmax, tf.split(logits, self._counts, axis=1), tf.split(mask, self._counts, axis=1)))
        probabilities = [choice.parameters["action_probabilities"] for choice in self._choices]
        self.parameters = {"action_probabilities": tf.concat(probabilities, axis=1)}

    def sample(self, seed: tf.Tensor) -> tf.Tensor:
        return tf.stack([each.sample(seed + tf.constant([0, index])) for index, each in enumerate(self._choices)], 1)

    def mode(self) -> tf.Tensor:
        return tf.stack([choice.mode() for choice in self._choices], axis=1)

    def log_probability(self, action: tf.Tensor) -> tf.Tensor:
        return tf.add_n([choice.log_probability(action[:, index]) for index, choice in enumerate(self._choices)])

    def entropy(self) -> tf.Tensor:
        return tf.add_n([choice.entropy() for choice in self._choices])

    def kl_from(self, old: dict[str, tf.Tensor]) -> tf.Tensor:
        pairs = zip(self._choices, tf.split(old["action_probabilities"], self._counts, axis=1), strict=True)
        return tf.add_n([choice.kl_from({"action_probabilities": before}) for choice, before in pairs])


class Gaussian(Distribution):
    """A Gaussian with diagonal covariance."""

    # The Fisher information in the logarithm of a standard deviation, whatever its value.
    LOG_STD_INFORMATION = 2.0

    def __init__(self, mean: tf.Tensor, log_std: tf.Tensor) -> None:
        self._mean, self._log_std = mean, log_std + tf.zeros_like(mean)
        self._std = tf.exp(self._log_std)
        self.parameters = {"action_mean": mean, "action_std": self._std}

    def sample(self, seed: tf.Tensor) -> tf.Tensor:
        return tf.stop_gradient(self._mean + self._std * tf.random.stateless_normal(tf.shape(self._mean), seed))

    def mode(self) -> tf.Tensor:
        return self._mean

    def log_probability(self, action: tf.Tensor) -> tf.Tensor:
        squared = tf.square((action - self._mean) / self._std)
        return -tf.reduce_sum(0.5 * (squared + math.log(2 * math.pi)) + self._log_std, axis=1)

    def entropy(self) -> tf.Tensor:
        return tf.reduce_sum(self._log_std + 0.5 * math.log(2 * math.pi * math.e), axis=1)

    def kl_from(self, old: dict[str, tf.Tensor]) -> tf.Tensor:
        ratio, shift = old["action_std"] / self._std, (old["action_mean"] - self._mean) / self._std
        return tf.reduce_sum(0.5 * (tf.square(ratio) + tf.square(shift) - 1) - tf.math.log(ratio), axis=1)
