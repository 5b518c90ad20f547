"""DQN (Mnih et al., 2015), with a switch for each of the extensions that make up Rainbow."""

import dataclasses
import math
from collections.abc import Callable, Mapping

import gin
import numpy as np

from agents.dqn.heads import Categorical, Head, Scalar
from agents.dqn.learner import QLearner
from agents.dqn.network import QNetwork
from agents.dqn.pipeline import Pipeline
from agents.dqn.policy import QPolicy
from agents.optimizers import Adam, Optimizer
from runner import (
    Agent,
    ArraySpec,
    DiscreteActions,
    DivergedError,
    EnvSpec,
    Replay,
    State,
    TimeStep,
    UsageError,
    crossed,
    nest,
    require,
    require_fraction,
    require_positive,
    tensor_seed,
)

_NO_SEED = np.zeros(2, np.int32)


@gin.configurable(module="agents", denylist=["spec", "seed"])
@dataclasses.dataclass(eq=False)
class DQN(Agent):
    """Mnih et al. (2015). All periods count agent steps.

    If `pipelined`, rounds of `updates_per_round` updates run beside acting, so the acting weights and the priorities
    lag by a round. If not, it makes one update at a time, as the papers do. A `head` replaces the one that
    `distributional` chooses.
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
    pipelined: bool = True

    epsilon_start: float = 1.0
    epsilon_end: float = 0.01
    epsilon_decay_steps: int = 250_000
    epsilon_eval: float = 0.001

    head: Callable[[], Head] | None = None

    harmless_parameters = ("epsilon_eval",)

    def __post_init__(self) -> None:
        actions = self._check_settings()
        head = self.build_head()
        self._rng = np.random.default_rng(self.seed)
        acting, online, target = (self._build_network(actions, head) for _ in range(3))
        self.policy: QPolicy = QPolicy(acting, head, self.epsilon_eval)
        self._learner = QLearner(online, target, head, self.optimizer(online.variables), double=self.double)
        self._pipeline = Pipeline(self.policy, self._learner, head, lags=self.pipelined)
        self._replay = Replay(
            self.spec, self.n_step, self.gamma, self.reward_clip, self.prioritized, fields=self.replay_fields()
        )
        self._steps = 0
        self._steps_to_learn_from = 0.0
        self._last_round_step = 0

    def build_head(self) -> Head:
        """Override it to return a `Head` of your own."""
        if self.head is not None:
            return self.head()
        return Categorical() if self.distributional else Scalar()

    def replay_fields(self) -> Mapping[str, ArraySpec]:
        """Override it to return the replay's `fields`."""
        return {}

    def field_values(self, step: TimeStep) -> Mapping[str, np.ndarray]:
        """Returns their values for a `TimeStep`."""
        return {}

    def act(self, step: TimeStep) -> np.ndarray:
        explores = self._rng.random(len(step)) < self._epsilon()
        exploring = np.count_nonzero(explores)
        self._steps += len(step)
        self._steps_to_learn_from += min(len(step), max(0, self._steps - self.warmup_steps))
        if exploring == len(step):
            return self._random_actions(step.mask)
        noise_seed = tensor_seed(self._rng) if self.noisy else _NO_SEED
        greedy = self._pipeline.greedy_actions(*self._padded(step), noise_seed)[: len(step)]
        return np.where(explores, self._random_actions(step.mask), greedy) if exploring else greedy

    def _padded(self, step: TimeStep) -> tuple[nest.Nest, np.ndarray]:
        """The observations and masks, in as many rows each time, so that the network is compiled once."""
        if len(step) == self.spec.envs:
            return step.observation, step.mask
        rows = np.arange(self.spec.envs) % len(step)
        return nest.map_leaves(lambda leaf: leaf[rows], step.observation), step.mask[rows]

    def _random_actions(self, mask: np.ndarray) -> np.ndarray:
        return np.where(mask, self._rng.random(mask.shape), -1).argmax(axis=1)

    def observe(self, step: TimeStep) -> None:
        self._replay.add(step, **self.field_values(step))

    def learn(self) -> Mapping[str, float]:
        metrics: Mapping[str, float] = {}
        updates = self.updates_per_round if self.pipelined else 1
        for _ in range(self._rounds_due(updates)):
            ids, batches = self._replay.sample((updates, self.batch_size), self._steps, self._rng)
            learning_rate = self._learner.optimizer.learning_rate_at(self._steps)
            if result := self._pipeline.update(ids, batches, learning_rate, self._rng):
                if not math.isfinite(result["loss"]):
                    raise DivergedError("the loss")
                self._replay.update_priorities(result["ids"], result["errors"])
                metrics = {"loss": result["loss"], "q_value": result["q_value"], "epsilon": self._epsilon()}
            if crossed(self.target_update_every, self._last_round_step, self._steps):
                self._pipeline.copy_to_target()
            self._last_round_step = self._steps
        return metrics

    def _rounds_due(self, updates: int) -> int:
        """After the warm-up, each `update_every` steps earn one update."""
        rounds = 0
        while self._steps_to_learn_from >= self.update_every * updates:
            self._steps_to_learn_from -= self.update_every * updates
            rounds += 1
        return rounds

    def _epsilon(self) -> float:
        """Play is random during the warm-up; after it, epsilon falls linearly."""
        if self._steps < self.warmup_steps:
            return 1.0
        progress = min(1.0, (self._steps - self.warmup_steps) / self.epsilon_decay_steps)
        return self.epsilon_start + progress * (self.epsilon_end - self.epsilon_start)

    def get_state(self) -> State:
        return {
            **self._pipeline.get_state(),
            "replay": self._replay.get_state(),
            "rng": self._rng,
            "steps": self._steps,
            "steps_to_learn_from": self._steps_to_learn_from,
            "last_round_step": self._last_round_step,
        }

    def set_state(self, state: State) -> None:
        self._pipeline.set_state(state)
        self._replay.set_state(state["replay"])
        self._rng = state["rng"]
        self._steps = state["steps"]
        self._steps_to_learn_from = state["steps_to_learn_from"]
        self._last_round_step = state["last_round_step"]

    def describe(self) -> str:
        return self.policy.network.torso.describe()

    def adopt_policy(self) -> None:
        self._pipeline.adopt_acting_weights()

    def load_imported(
        self, steps: int, steps_to_wait: int, parts: State, errors: tuple[np.ndarray, float] | None
    ) -> dict[str, bool]:
        """For the runner: goes on from an agent of another library, once its weights and replay are in place.

        Args:
            parts: Its "target" and "optimizer" as arrays by name. Returns for each whether it fitted.
            errors: For the priorities: the error of each row that was observed, and the highest there has been.
        """
        self._steps = self._last_round_step = steps
        self._steps_to_learn_from = -float(steps_to_wait)
        if errors:
            self._replay.load_errors(*errors)
        return {name: self._learner.load_if_it_fits(name, arrays) for name, arrays in parts.items()}

    def check_steps(self, steps: int) -> None:
        self._learner.optimizer.check_steps(steps)
        self._replay.check_memory()

    def _build_network(self, actions: int, head: Head) -> QNetwork:
        rng = np.random.default_rng([self.seed, 1])  # Each starts with the same weights.
        return QNetwork(
            self.spec.observation, actions, head.outputs_per_action, rng, dueling=self.dueling, noisy=self.noisy
        )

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
