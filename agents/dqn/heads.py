"""What a Q-network's outputs for an action mean: one expected return, or a distribution of returns."""

import abc
import dataclasses

import gin
import numpy as np
import tensorflow as tf

from agents import losses
from runner import Transitions, require, require_positive


class Head(abc.ABC):
    """What a Q-network's outputs mean, and their loss."""

    @property
    @abc.abstractmethod
    def outputs_per_action(self) -> int:
        """How many outputs each action has."""

    @abc.abstractmethod
    def q_values(self, outputs: tf.Tensor) -> tf.Tensor:
        """From [batch, actions, outputs] to [batch, actions]."""

    @abc.abstractmethod
    def loss(self, outputs_t: tf.Tensor, batch: Transitions, outputs_tn: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Each row's loss, and the error that sets its priority. The outputs are those of one action."""

    def diagnostics(self, outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        """Values for videos."""
        return {"q_values": self.q_values(outputs)}


class Scalar(Head):
    """Q-learning with the Huber loss (Mnih et al., 2015)."""

    @property
    def outputs_per_action(self) -> int:
        return 1

    def q_values(self, outputs: tf.Tensor) -> tf.Tensor:
        return outputs[..., 0]

    def loss(self, outputs_t: tf.Tensor, batch: Transitions, outputs_tn: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        error = batch.reward + batch.discount * self.q_values(outputs_tn) - self.q_values(outputs_t)
        return losses.huber(error), tf.abs(error)


@gin.configurable(module="agents")
@dataclasses.dataclass(frozen=True)
class Categorical(Head):
    """Logits over evenly spaced returns, which must span the discounted return."""

    atoms: int = 51
    v_min: float = -10.0
    v_max: float = 10.0

    def __post_init__(self) -> None:
        require(self.atoms >= 2, f"Categorical.atoms must be 2 or more, not {self.atoms}.")
        require(self.v_min < self.v_max, "Categorical.v_min must be below Categorical.v_max.")

    @property
    def outputs_per_action(self) -> int:
        return self.atoms

    @property
    def support(self) -> tf.Tensor:
        """Those returns."""
        return tf.constant(np.linspace(self.v_min, self.v_max, self.atoms), tf.float32)

    def q_values(self, outputs: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.nn.softmax(outputs) * self.support, axis=-1)

    def loss(self, outputs_t: tf.Tensor, batch: Transitions, outputs_tn: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        moved = batch.reward[:, None] + batch.discount[:, None] * self.support
        loss = losses.cross_entropy(losses.project(moved, tf.nn.softmax(outputs_tn), self.support), outputs_t)
        return loss, loss

    def diagnostics(self, outputs: tf.Tensor) -> dict[str, tf.Tensor]:
        return super().diagnostics(outputs) | {
            "return_probabilities": tf.nn.softmax(outputs),
            "return_support": self.support + tf.zeros_like(outputs[:, 0]),
        }


@gin.configurable(module="agents")
@dataclasses.dataclass(frozen=True)
class QuantileRegression(Head):
    """Quantiles of the return (Dabney et al., 2018)."""

    quantiles: int = 200

    def __post_init__(self) -> None:
        require_positive(self, "quantiles")

    @property
    def outputs_per_action(self) -> int:
        return self.quantiles

    def q_values(self, outputs: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(outputs, axis=-1)

    def loss(self, outputs_t: tf.Tensor, batch: Transitions, outputs_tn: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        loss = losses.quantile_huber(outputs_t, batch.reward[:, None] + batch.discount[:, None] * outputs_tn)
        return loss, loss
