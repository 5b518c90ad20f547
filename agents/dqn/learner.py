"""Gradient steps of Q-learning. The suffix _t marks the sampled state, _tn the one up to n steps later."""

import numpy as np
import tensorflow as tf

from agents import losses
from agents.device_plan import planned
from agents.dqn.heads import Head
from agents.dqn.network import QNetwork
from agents.optimizers import Optimizer
from runner import RunnerError, State, Transitions, assign, nest


class QLearner:
    def __init__(self, online: QNetwork, target: QNetwork, head: Head, optimizer: Optimizer, *, double: bool) -> None:
        self.online, self.target, self.optimizer = online, target, optimizer
        self._head = head
        self._double = double
        convolves = online.torso.is_convolutional
        self._target_all = planned(self._target_each, convolves=convolves)
        self._update_all = planned(self._update_each, convolves=convolves)
        self._target_and_update_all = planned(self._target_and_update_each, convolves=convolves)

    def target_outputs(self, batches: Transitions, seed: np.ndarray) -> np.ndarray:
        """The target network's outputs at _tn. They need no update's result, so they can be had beside one."""
        return self._target_all(batches.observation_tn, seed)

    def update(self, batches: Transitions, targets_tn: np.ndarray, seed: np.ndarray, learning_rate: float) -> State:
        """One gradient step for each batch along the first axis. Returns each row's error, and means to log."""
        if not self._double:
            batches = batches._replace(observation_tn=())  # Not worth a copy to the device.
        errors, loss, q_value = self._update_all(batches, targets_tn, seed, np.float32(learning_rate))
        return {"errors": errors, "loss": float(loss), "q_value": float(q_value)}

    def target_and_update(
        self, batches: Transitions, target_seed: np.ndarray, seed: np.ndarray, learning_rate: float
    ) -> tuple[np.ndarray, State]:
        """Both of the above as one program."""
        targets_tn, errors, loss, q_value = self._target_and_update_all(
            batches, target_seed, seed, np.float32(learning_rate)
        )
        return targets_tn, {"errors": errors, "loss": float(loss), "q_value": float(q_value)}

    def loss(self, batch: Transitions, target_tn: tf.Tensor, seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The loss to minimize, each row's error, and the mean value of the actions taken."""
        online = self.online.with_noise(seed)
        chooser_tn = online(batch.observation_tn) if self._double else target_tn
        action_tn = losses.best_legal(self._head.q_values(chooser_tn), batch.mask_tn)
        outputs_tn = tf.stop_gradient(losses.of_action(target_tn, action_tn))

        outputs_t = losses.of_action(online(batch.observation_t), batch.action_t)
        row_losses, errors = self._head.loss(outputs_t, batch, outputs_tn)
        return (
            tf.reduce_mean(batch.weight * row_losses),
            errors,
            tf.reduce_mean(self._head.q_values(outputs_t[:, None])),
        )

    def _target_each(self, observations_tn: nest.Nest, seed: tf.Tensor) -> tf.Tensor:
        count, rows = tf.nest.flatten(observations_tn)[0].shape[:2]
        joined = nest.map_leaves(lambda leaf: tf.reshape(leaf, [count * rows, *leaf.shape[2:]]), observations_tn)
        outputs = self.target.with_noise(seed)(joined)
        return tf.reshape(outputs, [count, rows, *outputs.shape[1:]])

    def _update_each(
        self, batches: Transitions, targets_tn: tf.Tensor, seed: tf.Tensor, learning_rate: tf.Tensor
    ) -> list[tf.Tensor]:
        count = batches.reward.shape[0]

        def step(index: tf.Tensor, errors: tf.TensorArray, loss_sum: tf.Tensor, q_sum: tf.Tensor) -> tuple:
            batch = tf.nest.map_structure(lambda array: array[index], batches)
            with tf.GradientTape() as tape:
                loss, row_errors, q_value = self.loss(batch, targets_tn[index], seed + tf.stack([0, index]))
            self.optimizer.apply(tape.gradient(loss, self.online.variables), learning_rate)
            return index + 1, errors.write(index, row_errors), loss_sum + loss, q_sum + q_value

        start = (0, tf.TensorArray(tf.float32, count, element_shape=batches.reward.shape[1:]), 0.0, 0.0)
        _, errors, loss_sum, q_sum = tf.while_loop(lambda index, *_: index < count, step, start, parallel_iterations=1)
        return [errors.stack(), loss_sum / count, q_sum / count]

    def _target_and_update_each(
        self, batches: Transitions, target_seed: tf.Tensor, seed: tf.Tensor, learning_rate: tf.Tensor
    ) -> list[tf.Tensor]:
        targets_tn = self._target_each(batches.observation_tn, target_seed)
        return [targets_tn, *self._update_each(batches, targets_tn, seed, learning_rate)]

    def get_state(self) -> State:
        return {
            "online": self.online.variables,
            "target": self.target.variables,
            "optimizer": self.optimizer.variables,
        }

    def set_state(self, state: State) -> None:
        for name, variables in self.get_state().items():
            assign(variables, state[name])

    def load_if_it_fits(self, part: str, arrays: State) -> bool:
        try:
            assign(self.get_state()[part], arrays)
        except RunnerError:
            return False
        return True
