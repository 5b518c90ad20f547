"""PQN (Gallici et al., 2025): Q(lambda) on many environments, with LayerNorm, and no replay or target network."""

import dataclasses
import math
from collections.abc import Callable, Mapping

import gin
import numpy as np
import tensorflow as tf

from agents import losses
from agents.device_plan import planned
from agents.dqn.heads import Scalar
from agents.dqn.network import QNetwork
from agents.dqn.policy import QPolicy
from agents.networks.torso import BACKGROUND, LEAST_BATCH_ROWS
from agents.optimizers import Adam, Optimizer
from agents.rollout import Rollout, advantages
from runner import (
    Agent,
    DiscreteActions,
    DivergedError,
    EnvSpec,
    Overlap,
    State,
    TimeStep,
    assign,
    compiled,
    nest,
    require,
    require_fraction,
    require_positive,
)

_PIXELS_SHARED_BY_ONE_GAME = 0.95


@gin.configurable(module="agents", denylist=["spec", "seed"])
@dataclasses.dataclass(eq=False)
class PQN(Agent):
    """Gallici et al. (2025). Each update learns from `rollout_steps` steps of every environment.

    If `pipelined`, an update runs beside the next rollout, so the acting weights lag by one update.
    With `subtract_background`, the features of the first rollout's median image are subtracted from each image's.
    """

    spec: EnvSpec
    seed: int

    optimizer: Callable[..., Optimizer] = Adam
    rollout_steps: int = 32
    epochs: int = 2
    minibatches: int = 4
    gamma: float = 0.99
    q_lambda: float = 0.65
    reward_clip: float | None = 1.0
    reward_scale: float = 1.0
    pipelined: bool = True
    subtract_background: bool = False

    epsilon_start: float = 1.0
    epsilon_end: float = 0.001
    epsilon_decay_steps: int = 1_000_000
    epsilon_eval: float = 0.001

    harmless_parameters = ("epsilon_eval",)

    def __post_init__(self) -> None:
        actions = self._check_settings()
        self._rng = np.random.default_rng(self.seed)
        acting, self._online = (self._build_network(actions) for _ in range(2))
        self.policy: QPolicy = QPolicy(acting, Scalar(), self.epsilon_eval)
        self._trained = {name: each for name, each in self._online.variables.items() if not name.endswith(BACKGROUND)}
        self._optimizer = self.optimizer(self._trained)
        convolves = acting.torso.is_convolutional
        self._best = planned(self._best_action_and_value, convolves=convolves and self.spec.envs >= LEAST_BATCH_ROWS)
        self._descend = planned(self._descend_each, convolves=convolves)
        self._copy_to_acting = compiled(lambda: acting.copy_from(self._online), xla=False)
        self._rollout = Rollout.empty(self.spec, self.rollout_steps, {})
        self._update = Overlap()
        self._steps, self._has_background = 0, False

    def act(self, step: TimeStep) -> np.ndarray:
        self._rollout.begin_step(step)
        observation, mask = self._rollout.latest()
        best, value = self._best(observation, mask)
        any_legal = np.where(mask, self._rng.random(mask.shape), -1).argmax(axis=1)
        action = np.where(self._rng.random(len(mask)) < self._epsilon(), any_legal, best)
        self._rollout.add_step(step.stream, action, value)
        self._steps += len(step)
        return action[step.stream]

    def observe(self, step: TimeStep) -> None:
        self._rollout.observe(step, self._latest_values)

    def learn(self) -> Mapping[str, float]:
        if not self._rollout.is_full:
            return {}
        if self._online.torso.backgrounds and not self._has_background:
            return self._take_background()
        rows = self._rows_with_targets()
        job = (rows, self._shuffled(len(rows["target"])), np.float32(self._optimizer.learning_rate_at(self._steps)))
        self._rollout.restart({})

        finished = self._update.collect() if self.pipelined else self._train(*job)
        self._copy_to_acting()
        if self.pipelined:
            self._update.start(self._train, *job)
        if finished and not math.isfinite(finished["loss"]):
            raise DivergedError("the loss")
        return {**finished, "epsilon": self._epsilon()} if finished else {}

    def _take_background(self) -> State:
        """Its values were those of another network, so this rollout is not learned from."""
        images = nest.leaves(self._rollout.observation, "observation")
        for name, background in self._online.torso.backgrounds.items():
            seen = images[name][:-1][self._rollout.acted]
            median, forked = np.quantile(seen, 0.5, axis=0, method="lower"), background.numpy()
            # A fork's weights need the background that they came with, unless that shows another game.
            if not forked.any() or np.mean(forked == median) < _PIXELS_SHARED_BY_ONE_GAME:
                background.assign(median.astype(np.float32))
        self._copy_to_acting()
        self._rollout.restart({})
        self._has_background = True
        return {}

    def _rows_with_targets(self) -> State:
        """The Q(lambda) return is the highest action value plus its advantage estimate."""
        rollout, clip = self._rollout, self.reward_clip or math.inf
        reward = self.reward_scale * np.clip(rollout.reward, -clip, clip)
        target = rollout.value + advantages(rollout, reward, self._latest_values(), self.gamma, self.q_lambda)
        # Steps that a batch has skipped are filled up with others, so that the update is compiled once.
        at = np.divmod(np.resize(np.flatnonzero(rollout.acted), rollout.acted.size), self.spec.streams)
        rows = {"observation": rollout.observation, "action": rollout.action, "target": target}
        return nest.map_leaves(lambda leaf: leaf[at], rows)

    def _shuffled(self, rows: int) -> np.ndarray:
        """[epochs * minibatches, rows of one]"""
        size = rows // self.minibatches
        epochs = [self._rng.permutation(rows)[: size * self.minibatches] for _ in range(self.epochs)]
        return np.array(epochs, np.int32).reshape(-1, size)

    def _train(self, rows: State, minibatches: np.ndarray, learning_rate: np.float32) -> State:
        loss, q_value = self._descend(rows, minibatches, learning_rate)
        return {"loss": float(loss), "q_value": float(q_value)}

    def _descend_each(self, rows: State, minibatches: tf.Tensor, learning_rate: tf.Tensor) -> list[tf.Tensor]:
        count = minibatches.shape[0]

        def step(index: tf.Tensor, loss_sum: tf.Tensor, q_sum: tf.Tensor) -> tuple:
            batch = nest.map_leaves(lambda leaf: tf.gather(leaf, minibatches[index]), rows)
            with tf.GradientTape() as tape:
                q_value = losses.of_action(self._online.with_noise(None)(batch["observation"]), batch["action"])[:, 0]
                loss = 0.5 * tf.reduce_mean(tf.square(q_value - batch["target"]))
            self._optimizer.apply(tape.gradient(loss, self._trained), learning_rate)
            return index + 1, loss_sum + loss, q_sum + tf.reduce_mean(q_value)

        _, loss_sum, q_sum = tf.while_loop(lambda index, *_: index < count, step, (0, 0.0, 0.0), parallel_iterations=1)
        return [loss_sum / count, q_sum / count]

    def _best_action_and_value(self, observation: nest.Nest, mask: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        outputs = self.policy.network.with_noise(None)(observation)
        best = losses.best_legal(outputs[:, :, 0], mask)
        return best, losses.of_action(outputs, best)[:, 0]

    def _latest_values(self) -> np.ndarray:
        return self._best(*self._rollout.latest())[1]

    def _epsilon(self) -> float:
        progress = min(1.0, self._steps / self.epsilon_decay_steps)
        return self.epsilon_start + progress * (self.epsilon_end - self.epsilon_start)

    def get_state(self) -> State:
        """A save does not wait for the update, and holds what that leaves."""
        return {
            "update": self._update.when_done(self._update.get_state),
            "learner": self._update.when_done(self._learners_variables),
            "rollout": self._rollout.get_state(),
            "rng": self._rng,
            "steps": self._steps,
            "has_background": self._has_background,
        }

    def set_state(self, state: State) -> None:
        self._update.set_state(state["update"])
        for name, variables in self._learners_variables().items():
            assign(variables, state["learner"][name])
        self._rollout.set_state(state["rollout"])
        self._rng, self._steps, self._has_background = state["rng"], state["steps"], state["has_background"]

    def _learners_variables(self) -> State:
        return {"online": self._online.variables, "optimizer": self._optimizer.variables}

    def describe(self) -> str:
        return self.policy.network.torso.describe()

    def adopt_policy(self) -> None:
        self._online.copy_from(self.policy.network)

    def check_steps(self, steps: int) -> None:
        self._optimizer.check_steps(steps)

    def _build_network(self, actions: int) -> QNetwork:
        rng = np.random.default_rng([self.seed, 1])  # Each starts with the same weights.
        return QNetwork(
            self.spec.observation,
            actions,
            1,
            rng,
            dueling=False,
            noisy=False,
            layer_norm=True,
            subtracts_background=self.subtract_background,
        )

    def _check_settings(self) -> int:
        """Returns the number of actions."""
        name, actions = type(self).__name__, self.spec.actions
        require(
            isinstance(actions, DiscreteActions) and self.spec.seats == 1,
            f"{name} needs discrete actions and one player. Use ACKTR for continuous actions, and DQN for turns.",
        )
        require_positive(self, "rollout_steps", "epochs", "minibatches", "reward_clip", "reward_scale")
        require_positive(self, "epsilon_decay_steps")
        require_fraction(self, "gamma", "q_lambda", "epsilon_start", "epsilon_end", "epsilon_eval")
        rows = self.rollout_steps * self.spec.envs
        require(self.minibatches <= rows, f"{name}.minibatches may be at most the {rows} steps of a rollout.")
        return actions.mask_size
