"""Rainbow with quantile regression (Dabney et al., 2018), with more weight on each episode's first step."""

import dataclasses

import gin
import numpy as np
import tensorflow as tf

import agents
import runner


@gin.configurable
@dataclasses.dataclass
class Quantiles(agents.Head):
    outputs_per_action: int = 32
    first_step_weight: float = 2.0

    def q_values(self, outputs: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(outputs, axis=-1)

    def loss(
        self, outputs_t: tf.Tensor, batch: runner.Transitions, outputs_tn: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        targets = batch.reward[:, None] + batch.discount[:, None] * outputs_tn
        errors = targets[:, None, :] - outputs_t[:, :, None]
        levels = (tf.range(self.outputs_per_action, dtype=tf.float32)[:, None] + 0.5) / self.outputs_per_action
        huber = tf.where(tf.abs(errors) <= 1, 0.5 * tf.square(errors), tf.abs(errors) - 0.5)
        losses = tf.reduce_mean(tf.where(errors < 0, 1 - levels, levels) * huber, axis=[1, 2])
        return tf.where(batch.fields_t["is_first"], self.first_step_weight, 1.0) * losses, losses


@gin.configurable(denylist=["spec", "seed"])
@dataclasses.dataclass(eq=False)
class QuantileRainbow(agents.Rainbow):
    def build_head(self) -> agents.Head:
        return Quantiles()

    def replay_fields(self) -> dict[str, runner.ArraySpec]:
        return {"is_first": runner.ArraySpec((), "bool")}

    def field_values(self, step: runner.TimeStep) -> dict[str, np.ndarray]:
        return {"is_first": step.first}
