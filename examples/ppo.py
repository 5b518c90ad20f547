"""PPO (Schulman et al., 2017) for vector observations and discrete actions, from the public interface alone.

cd examples && python -m runner --gin ppo.gin
"""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import gin
import numpy as np
import tensorflow as tf

import agents
import runner


class ActorCritic(runner.Policy):
    """The runner saves `variables`, and evaluates and exports `__call__`."""

    def __init__(self, inputs: int, actions: int, hidden: tuple[int, ...], rng: np.random.Generator) -> None:
        self._depth = len(hidden) + 1
        self.variables: dict[str, tf.Variable] = {}
        for name, outputs, last_gain in (("actor", actions, 0.01), ("critic", 1, 1.0)):
            for index, shape in enumerate(itertools.pairwise((inputs, *hidden, outputs))):
                scale = (last_gain if index == len(hidden) else 1.0) / np.sqrt(shape[0])
                self.variables[f"{name}{index}.kernel"] = tf.Variable(rng.normal(0, scale, shape), dtype=tf.float32)
                self.variables[f"{name}{index}.bias"] = tf.Variable(tf.zeros(shape[1]))

    def __call__(self, observation: tf.Tensor, mask: tf.Tensor, carry: Any, seed: tf.Tensor) -> runner.Decision:
        logs = self.log_probabilities(observation, mask)
        action = tf.random.stateless_categorical(logs, 1, seed, tf.int32)[:, 0]
        return runner.Decision(action, carry, {"action_probabilities": tf.exp(logs)})

    def log_probabilities(self, observation: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        return tf.nn.log_softmax(tf.where(mask, self._tower("actor", observation), -1e9))

    def value(self, observation: tf.Tensor) -> tf.Tensor:
        return self._tower("critic", observation)[..., 0]

    def _tower(self, name: str, x: tf.Tensor) -> tf.Tensor:
        for index in range(self._depth):
            x = tf.tanh(x) if index else x
            x = x @ self.variables[f"{name}{index}.kernel"] + self.variables[f"{name}{index}.bias"]
        return x


@gin.configurable(denylist=["spec", "seed"])
@dataclasses.dataclass(eq=False)
class PPO(runner.Agent):
    spec: runner.EnvSpec
    seed: int
    hidden: tuple[int, ...] = (64, 64)
    rollout_steps: int = 64
    epochs: int = 8
    minibatches: int = 4
    gamma: float = 0.98
    gae_lambda: float = 0.9
    clip: float = 0.2
    entropy_weight: float = 0.0

    def __post_init__(self) -> None:
        is_vector = isinstance(self.spec.observation, runner.ArraySpec) and self.spec.observation.dtype == "float32"
        if not (is_vector and isinstance(self.spec.actions, runner.DiscreteActions) and self.spec.seats == 1):
            raise runner.UsageError("This PPO needs a vector observation, discrete actions and one player.")
        self._rng = np.random.default_rng(self.seed)
        self._actions = self.spec.actions.count
        self.policy: ActorCritic = ActorCritic(self.spec.observation.shape[0], self._actions, self.hidden, self._rng)
        self._optimizer = agents.Adam(self.policy.variables)
        self._decide = runner.compiled(lambda observation, mask, seed: self.policy(observation, mask, {}, seed))
        self._value = runner.compiled(self.policy.value)
        self._descend = runner.compiled(self._gradient_step)
        self._rollout: list[dict[str, np.ndarray]] = []
        self._steps = 0

    def act(self, step: runner.TimeStep) -> np.ndarray:
        decision = self._decide(step.observation, step.mask, runner.tensor_seed(self._rng))
        self._steps += len(step)
        rows = {
            "acted": np.ones(len(step), bool),
            "observation": step.observation,
            "mask": step.mask,
            "action": decision.action,
            "probability": decision.diagnostics["action_probabilities"][np.arange(len(step)), decision.action],
            # These four are for `observe` to fill in.
            "next_observation": step.observation,
            "reward": np.zeros(len(step), np.float32),
            "terminated": np.zeros(len(step), bool),
            "goes_on": np.zeros(len(step), bool),
        }
        # A copy in a batch has no row while it resets, and gets zeros here.
        self._rollout.append(
            {name: np.zeros((self.spec.envs, *each.shape[1:]), each.dtype) for name, each in rows.items()}
        )
        for name, each in rows.items():
            self._rollout[-1][name][step.stream] = each
        return decision.action

    def observe(self, step: runner.TimeStep) -> None:
        if self._rollout:
            last, rows = self._rollout[-1], ~step.first
            streams = step.stream[rows]
            last["next_observation"][streams], last["reward"][streams] = step.observation[rows], step.reward[rows]
            last["terminated"][streams] = step.terminated[rows]
            last["goes_on"][streams] = ~(step.terminated | step.truncated)[rows]
            last["goes_on"][step.stream[step.first]] = False  # Also where an episode was cut without a closing row.

    def learn(self) -> Mapping[str, float]:
        if len(self._rollout) < self.rollout_steps:
            return {}
        rollout = {name: np.array([each[name] for each in self._rollout]) for name in self._rollout[0]}
        self._rollout = []
        value, next_value = self._value(rollout["observation"]), self._value(rollout["next_observation"])
        advantage = rollout["reward"] + self.gamma * next_value * ~rollout["terminated"] - value
        for time in reversed(range(len(advantage) - 1)):
            advantage[time] += self.gamma * self.gae_lambda * advantage[time + 1] * rollout["goes_on"][time]
        rollout |= {"target": value + advantage, "advantage": advantage}

        rows = {name: array[rollout["acted"]] for name, array in rollout.items()}
        rows["advantage"] = (rows["advantage"] - rows["advantage"].mean()) / (rows["advantage"].std() + 1e-8)
        count, rate = len(rows["acted"]), np.float32(self._optimizer.learning_rate_at(self._steps))
        shape = (self.minibatches, advantage.size // self.minibatches)
        losses = [
            self._descend({name: array[chosen] for name, array in rows.items()}, rate)
            for _ in range(self.epochs)
            for chosen in self._rng.choice(count, shape, replace=count < shape[0] * shape[1])
        ]
        return {"loss": float(np.mean(losses))}

    def _gradient_step(self, batch: dict[str, tf.Tensor], rate: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            logs = self.policy.log_probabilities(batch["observation"], batch["mask"])
            ratio = tf.exp(tf.reduce_sum(logs * tf.one_hot(batch["action"], self._actions), 1)) / batch["probability"]
            clipped = tf.clip_by_value(ratio, 1 - self.clip, 1 + self.clip)
            gain = tf.minimum(ratio * batch["advantage"], clipped * batch["advantage"])
            entropy = -tf.reduce_sum(tf.exp(logs) * logs, 1)
            value_error = tf.square(self.policy.value(batch["observation"]) - batch["target"])
            loss = tf.reduce_mean(0.5 * value_error - gain - self.entropy_weight * entropy)
        self._optimizer.apply(tape.gradient(loss, self.policy.variables), rate)
        return loss

    def check_steps(self, steps: int) -> None:
        self._optimizer.check_steps(steps)
