"""DQN in Keras 3, for vector observations and discrete actions. It runs on each of Keras's own backends.

scripts/run --gin examples/keras_dqn.gin
"""

import dataclasses
from typing import Any

import gin
import keras
import numpy as np
from keras import layers, ops

import runner


def build_network(inputs: int, hidden: int, actions: int) -> keras.Model:
    """The runner has seeded the generators from which the first weights are drawn."""
    return keras.Sequential(
        [keras.Input([inputs]), layers.Dense(hidden, "relu"), layers.Dense(hidden, "relu"), layers.Dense(actions)]
    )


def td_loss(action_and_target: Any, q_values: Any) -> Any:
    """Keras hands a loss one array of labels, so the action and its target share it."""
    action, target = ops.cast(action_and_target[:, :1], "int32"), action_and_target[:, 1:]
    return keras.losses.huber(target, ops.take_along_axis(q_values, action, axis=1))


class Greedy(runner.Policy):
    """The runner saves `variables`, and evaluates `__call__`."""

    per_action = ("4", "5")

    def __init__(self, network: keras.Model) -> None:
        self.network = network
        self.variables = network.weights

    def __call__(self, observation: Any, mask: Any, carry: Any, seed: Any) -> runner.Decision:
        q_values = self.network.predict_on_batch(observation)
        return runner.Decision(ops.argmax(ops.where(mask, q_values, -np.inf), 1), carry, {"q_values": q_values})


@gin.configurable(denylist=["spec", "seed"])
@dataclasses.dataclass(eq=False)
class KerasDQN(runner.Agent):
    backend = "keras"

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
        self.network, self.target = (build_network(observation.shape[0], self.hidden, actions.count) for _ in range(2))
        self.policy = Greedy(self.network)
        self.adopt_policy()
        self.network.compile(keras.optimizers.Adam(self.learning_rate, global_clipnorm=10), td_loss)
        self.replay = runner.Replay(self.spec, gamma=self.gamma)
        self.rng = np.random.default_rng(self.seed)
        self.steps = 0

    def act(self, step: runner.TimeStep) -> np.ndarray:
        epsilon = max(self.epsilon_end, 1 - self.steps / self.epsilon_decay_steps)
        self.steps += len(step)
        is_random = self.rng.random((len(step), 1)) < epsilon
        scores = np.where(is_random, self.rng.random(step.mask.shape), self.network.predict_on_batch(step.observation))
        return np.where(step.mask, scores, -np.inf).argmax(1)

    def observe(self, step: runner.TimeStep) -> None:
        self.replay.add(step)

    def learn(self) -> dict[str, float]:
        before, metrics = self.steps - self.spec.envs, {}
        for step in range(max(before, self.warmup_steps) + 1, self.steps + 1):
            if step % self.update_every == 0:
                _, batch = self.replay.sample(self.batch_size, step, self.rng)
                metrics = {"loss": self.update(batch)}
            if step % self.target_update_every == 0:
                self.target.set_weights(self.network.get_weights())
        return metrics

    def update(self, batch: runner.Transitions) -> float:
        q_tn = np.where(batch.mask_tn, self.target.predict_on_batch(batch.observation_tn), -1e9)
        labels = np.stack([batch.action_t, batch.reward + batch.discount * q_tn.max(1)], axis=1, dtype=np.float32)
        loss = float(self.network.train_on_batch(batch.observation_t, labels))
        self.network.reset_metrics()  # The loss that it returns is a running mean.
        return loss

    def adopt_policy(self) -> None:
        self.target.set_weights(self.network.get_weights())
