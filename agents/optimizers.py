"""Optimizers over TensorFlow's fused update kernels. Their slots exist from the start, so restoring is strict."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import ClassVar

import gin
import tensorflow as tf

from runner import require, require_fraction, require_positive


@dataclasses.dataclass(eq=False)
class Optimizer(abc.ABC):
    """The base of `Adam` and `RMSProp`. Their first argument is a dictionary of TensorFlow variables.

    Attributes:
        learning_rate: The rate at the start.
        decay_steps: If set, the rate falls linearly to zero at this agent step.
        max_gradient_norm: If set, a longer gradient is scaled down to this.
        variables: Its whole state.
    """

    weights: Mapping[str, tf.Variable]
    learning_rate: float = 2.5e-4
    decay_steps: int | None = None
    max_gradient_norm: float | None = None

    slot_names: ClassVar[tuple[str, ...]]

    def __post_init__(self) -> None:
        require_positive(self, "learning_rate", "decay_steps", "max_gradient_norm")
        self.variables = {"updates": tf.Variable(0, dtype=tf.int64)} | {
            f"{slot}.{name}": tf.Variable(tf.zeros_like(weight))
            for slot in self.slot_names
            for name, weight in self.weights.items()
        }

    def learning_rate_at(self, step: int) -> float:
        """The rate at this agent step."""
        return self.learning_rate * (max(0.0, 1 - step / self.decay_steps) if self.decay_steps else 1)

    def check_steps(self, steps: int) -> None:
        """Raises `UsageError` if the rate would reach zero sooner."""
        schedule = f"{type(self).__name__}.decay_steps"
        require(
            self.decay_steps is None or steps <= self.decay_steps,
            f"The run would last {steps:,} steps, but {schedule} takes the learning rate to zero at step "
            f"{self.decay_steps or 0:,}. Lower --steps or raise {schedule} (on a resume, with --accept {schedule}).",
        )

    def apply(self, gradients: Mapping[str, tf.Tensor], learning_rate: tf.Tensor) -> None:
        """Makes one update."""
        ordered = [gradients[name] for name in self.weights]
        if self.max_gradient_norm is not None:
            ordered = _clipped(ordered, self.max_gradient_norm)
        directions = self._directions(dict(zip(self.weights, ordered, strict=True)), learning_rate)
        updates = tf.cast(self.variables["updates"].assign_add(1), tf.float32)
        for name, weight in self.weights.items():
            slots = [self.variables[f"{slot}.{name}"].handle for slot in self.slot_names]
            self._update(weight.handle, slots, directions[name], learning_rate, updates)

    def _directions(self, gradients: Mapping[str, tf.Tensor], rate: tf.Tensor) -> Mapping[str, tf.Tensor]:
        """What `_update` takes for the gradients, for a method that looks at all of them together."""
        return gradients

    @abc.abstractmethod
    def _update(
        self,
        weight: tf.Tensor,
        slots: list[tf.Tensor],
        gradient: tf.Tensor,
        rate: tf.Tensor,
        updates: tf.Tensor,
    ) -> None: ...


def _clipped(gradients: list[tf.Tensor], max_norm: float) -> list[tf.Tensor]:
    """Most gradients are short enough, and for those the branch saves a pass over memory."""
    norm = tf.linalg.global_norm(gradients)
    return tf.cond(norm <= max_norm, lambda: gradients, lambda: tf.clip_by_global_norm(gradients, max_norm, norm)[0])


@gin.configurable(module="agents", denylist=["weights"])
@dataclasses.dataclass(eq=False)
class Adam(Optimizer):
    """Epsilon is added before the bias correction, as in TensorFlow 1 and Keras."""

    epsilon: float = 3.125e-4
    beta1: float = 0.9
    beta2: float = 0.999

    slot_names = ("mean", "mean_square")

    def __post_init__(self) -> None:
        require_positive(self, "epsilon")
        require_fraction(self, "beta1", "beta2")
        super().__post_init__()

    def _update(
        self,
        weight: tf.Tensor,
        slots: list[tf.Tensor],
        gradient: tf.Tensor,
        rate: tf.Tensor,
        updates: tf.Tensor,
    ) -> None:
        tf.raw_ops.ResourceApplyAdam(
            var=weight,
            m=slots[0],
            v=slots[1],
            beta1_power=tf.pow(self.beta1, updates),
            beta2_power=tf.pow(self.beta2, updates),
            lr=rate,
            beta1=self.beta1,
            beta2=self.beta2,
            epsilon=self.epsilon,
            grad=gradient,
        )


@gin.configurable(module="agents", denylist=["weights"])
@dataclasses.dataclass(eq=False)
class RMSProp(Optimizer):
    """Centered, with epsilon inside the root, as in the DQN paper."""

    epsilon: float = 1e-5
    decay: float = 0.95
    momentum: float = 0.0

    # Not named like Adam's, which a fork from Adam would take over although they decay at other rates.
    slot_names = ("centre", "square", "velocity")

    def __post_init__(self) -> None:
        require_positive(self, "epsilon")
        require_fraction(self, "decay", "momentum")
        super().__post_init__()

    def _update(
        self,
        weight: tf.Tensor,
        slots: list[tf.Tensor],
        gradient: tf.Tensor,
        rate: tf.Tensor,
        updates: tf.Tensor,
    ) -> None:
        tf.raw_ops.ResourceApplyCenteredRMSProp(
            var=weight,
            mg=slots[0],
            ms=slots[1],
            mom=slots[2],
            lr=rate,
            rho=self.decay,
            momentum=self.momentum,
            epsilon=self.epsilon,
            grad=gradient,
        )
