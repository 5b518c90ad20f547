"""DQN (Mnih et al., 2015), with a switch for each of the extensions that make up Rainbow."""

import dataclasses
import math
from collections.abc import Callable, Mapping

import gin
import numpy as np

from agents.dqn.heads import Categorical, Head, Scalar
from agents.dqn.learner import QLearner
from agents.dqn.network import QNetwork
from agents.dqn.numpy_acting import NumpyFunction
from agents.dqn.policy import QPolicy
from agents.dqn.support_watch import SupportWatch
from agents.optimizers import Adam, Optimizer
from runner import (
    Agent,
    ArraySpec,
    DiscreteActions,
    DivergedError,
    EnvSpec,
    Overlap,
    Replay,
    State,
    TimeStep,
    UsageError,
    compiled,
    crossed,
    require,
    require_fraction,
    require_positive,
    tensor_seed,
)

_NO_SEED = np.zeros(2, np.int32)


@gin.configurable(module="agents", denylist=["spec", "seed"])
@dataclasses.dataclass(eq=False)
class DQN(Agent):
    """Learns in rounds of `updates_per_round` gradient steps, which run beside the next steps of acting.

    The acting weights and the priorities take up a round's results when the next round starts, so they lag by
    one round. All periods count agent steps.
    """

    spec: EnvSpec
    seed: int

    double: bool = False
    dueling: bool = False
    noisy: bool = False
    n_step: int = 1
    prioritized: bool = False
    distributional: bool = False

    optimizer: Callable[..., Optimizer] = Adam
    gamma: float = 0.99
    reward_clip: float | None = 1.0
    batch_size: int = 32
    warmup_steps: int = 20_000
    update_every: float = 4.0
    updates_per_round: int = 4
    target_update_every: int = 8000

    epsilon_start: float = 1.0
    epsilon_end: float = 0.01
    epsilon_decay_steps: int = 250_000
    epsilon_eval: float = 0.001

    harmless_parameters = ("epsilon_eval",)

    def __post_init__(self) -> None:
        actions = self._check_settings()
        head = self.build_head()
        self._rng = np.random.default_rng(self.seed)
        acting, online, target = (
            QNetwork(
                self.spec.observation,
                actions,
                head.outputs_per_action,
                np.random.default_rng([self.seed, 1]),
                dueling=self.dueling,
                noisy=self.noisy,
            )
            for _ in range(3)
        )
        self.policy: QPolicy = QPolicy(acting, head, self.epsilon_eval)
        self._greedy = NumpyFunction(self.policy.noisy_greedy)
        self._copy_to_acting = compiled(lambda: acting.copy_from(online), xla=False)
        self._learner = QLearner(online, target, head, self.optimizer(online.variables), double=self.double)
        self._replay = Replay(
            self.spec, self.n_step, self.gamma, self.reward_clip, self.prioritized, fields=self.replay_fields()
        )
        self._support_watch = SupportWatch(head) if isinstance(head, Categorical) else None
        self._round = Overlap()
        self._steps = 0
        self._steps_to_learn_from = 0.0
        self._last_round_step = 0

    def build_head(self) -> Head:
        """A variant overrides this for its own outputs and loss, and the next two for its own columns of replay."""
        return Categorical() if self.distributional else Scalar()

    def replay_fields(self) -> Mapping[str, ArraySpec]:
        return {}

    def field_values(self, step: TimeStep) -> Mapping[str, np.ndarray]:
        return {}

    def act(self, step: TimeStep) -> np.ndarray:
        explores = self._rng.random(len(step)) < self._epsilon()
        exploring = np.count_nonzero(explores)
        self._steps += len(step)
        if exploring == len(step):
            return self._random_actions(step.mask)
        greedy = self._greedy(step.observation, step.mask, tensor_seed(self._rng) if self.noisy else _NO_SEED)
        return np.where(explores, self._random_actions(step.mask), greedy) if exploring else greedy

    def _random_actions(self, mask: np.ndarray) -> np.ndarray:
        return np.where(mask, self._rng.random(mask.shape), -1).argmax(axis=1)

    def observe(self, step: TimeStep) -> None:
        self._replay.add(step, **self.field_values(step))

    def learn(self) -> Mapping[str, float]:
        self._steps_to_learn_from += min(self.spec.envs, max(0, self._steps - self.warmup_steps))
        metrics: Mapping[str, float] = {}
        while self._steps_to_learn_from >= self.update_every * self.updates_per_round:
            self._steps_to_learn_from -= self.update_every * self.updates_per_round
            metrics = self._next_round()
        return metrics

    def _next_round(self) -> Mapping[str, float]:
        # Whatever needs nothing of the last round comes first, while that may still be running.
        ids, batches = self._replay.sample((self.updates_per_round, self.batch_size), self._steps, self._rng)
        targets = self._learner.target_outputs(batches, tensor_seed(self._rng))
        finished = self._round.collect()
        if finished is not None and not math.isfinite(finished["loss"]):
            raise DivergedError("the loss")
        if self._support_watch:
            self._support_watch.look(batches, targets)

        self._copy_to_acting()
        self._greedy.forget_variables()
        if crossed(self.target_update_every, self._last_round_step, self._steps):
            self._learner.target.copy_from(self._learner.online)
        self._last_round_step = self._steps
        learning_rate = self._learner.optimizer.learning_rate_at(self._steps)
        seed = tensor_seed(self._rng)
        self._round.start(lambda: {"ids": ids, **self._learner.update(batches, targets, seed, learning_rate)})

        if finished is None:
            return {}
        self._replay.update_priorities(finished["ids"], finished["errors"])
        return {"loss": finished["loss"], "q_value": finished["q_value"], "epsilon": self._epsilon()}

    def _epsilon(self) -> float:
        """Play is random during the warm-up; after it, epsilon falls linearly."""
        if self._steps < self.warmup_steps:
            return 1.0
        progress = min(1.0, (self._steps - self.warmup_steps) / self.epsilon_decay_steps)
        return self.epsilon_start + progress * (self.epsilon_end - self.epsilon_start)

    def get_state(self) -> State:
        return {
            "round": self._round.when_done(self._round.get_state),
            "learner": self._round.when_done(self._learner.get_state),
            "replay": self._replay.get_state(),
            "rng": self._rng,
            "steps": self._steps,
            "steps_to_learn_from": self._steps_to_learn_from,
            "last_round_step": self._last_round_step,
        }

    def set_state(self, state: State) -> None:
        self._greedy.forget_variables()
        self._round.set_state(state["round"])
        self._learner.set_state(state["learner"])
        self._replay.set_state(state["replay"])
        self._rng = state["rng"]
        self._steps = state["steps"]
        self._steps_to_learn_from = state["steps_to_learn_from"]
        self._last_round_step = state["last_round_step"]

    def describe(self) -> str:
        return self.policy.network.torso.describe()

    def adopt_policy(self) -> None:
        self._greedy.forget_variables()
        self._learner.online.copy_from(self.policy.network)
        self._learner.target.copy_from(self.policy.network)

    def check_steps(self, steps: int) -> None:
        self._learner.optimizer.check_steps(steps)
        self._replay.check_memory()

    def _check_settings(self) -> int:
        """Returns the number of actions."""
        name = type(self).__name__
        if not isinstance(self.spec.actions, DiscreteActions):
            raise UsageError(
                f"{name} needs discrete actions, but this environment takes a continuous vector of "
                f"{self.spec.actions.shape[0]}. Choose one with discrete actions, such as CartPole-v1 or an "
                "Atari game, or discretize this one with Environment.wrappers."
            )
        require_positive(self, "n_step", "reward_clip", "batch_size", "update_every", "updates_per_round")
        require_positive(self, "target_update_every", "epsilon_decay_steps")
        require_fraction(self, "gamma", "epsilon_start", "epsilon_end", "epsilon_eval")
        least = self.n_step * self.spec.streams
        require(
            self.warmup_steps >= least,
            f"{name}.warmup_steps must be at least {least}, so that every environment completes "
            f"{name}.n_step = {self.n_step} steps before learning starts.",
        )
        return self.spec.actions.count
