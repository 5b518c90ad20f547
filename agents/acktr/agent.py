"""ACKTR (Wu et al., 2017), and A2C: the same agent with a first-order optimizer."""

import dataclasses
import math
from collections.abc import Callable, Mapping

import gin
import numpy as np

from agents.acktr.learner import Learner, Sequences, Targets
from agents.acktr.network import ActorCritic
from agents.acktr.normalizers import ObservationNormalizer, RewardScaler
from agents.acktr.policy import ActorCriticPolicy
from agents.device_plan import planned
from agents.kfac.blocks import Weights
from agents.kfac.optimizer import KFAC
from agents.networks.torso import LEAST_BATCH_ROWS
from agents.optimizers import Optimizer, RMSProp
from agents.rollout import Rollout, advantages
from runner import (
    Agent,
    DivergedError,
    EnvSpec,
    State,
    TimeStep,
    assign,
    nest,
    require,
    require_fraction,
    require_positive,
    tensor_seed,
)


@gin.configurable(module="agents", denylist=["spec", "seed"])
@dataclasses.dataclass(eq=False)
class ACKTR(Agent):
    """Wu et al. (2017). Each update uses `rollout_steps` steps of every environment."""

    spec: EnvSpec
    seed: int

    optimizer: Callable[..., Optimizer] = KFAC
    rollout_steps: int = 20
    gamma: float = 0.99
    gae_lambda: float = 1.0
    value_weight: float = 0.5
    entropy_weight: float = 0.01
    value_std: float = 0.5
    value_in_kl: bool = False

    reward_clip: float | None = 1.0
    normalize_observations: bool = False
    normalize_rewards: bool = False
    normalize_advantages: bool = False
    greedy_eval: bool = False

    harmless_parameters = ("greedy_eval",)
    takes_multi_discrete_actions = True

    def __post_init__(self) -> None:
        self._check_settings()
        self._rng = np.random.default_rng(self.seed)
        network = ActorCritic(self.spec, np.random.default_rng([self.seed, 1]))
        normalizer = ObservationNormalizer(self.spec.observation, enabled=self.normalize_observations)
        self.policy: ActorCriticPolicy = ActorCriticPolicy(network, normalizer, greedy=self.greedy_eval)
        # oneDNN is faster than XLA on a batch of images, but very slow on a single one.
        self._explore = planned(
            self.policy.explore, convolves=network.is_convolutional and self.spec.envs >= LEAST_BATCH_ROWS
        )
        self._learner = Learner(
            self.policy,
            self.optimizer(Weights(network.variables, network.blocks)),
            value_weight=self.value_weight,
            entropy_weight=self.entropy_weight,
            value_std=self.value_std,
            value_in_kl=self.value_in_kl,
        )
        self._reward_scaler = RewardScaler(self.spec.envs, self.gamma)
        self._carry = self.policy.initial_carry(self.spec.envs)
        self._rollout = Rollout.empty(self.spec, self.rollout_steps, self._carry)
        self._steps = 0

    def act(self, step: TimeStep) -> np.ndarray:
        first = self._rollout.begin_step(step)
        carry = nest.map_leaves(lambda leaf: np.where(first[:, None], 0, leaf), self._carry)
        action, value, self._carry = self._explore(*self._rollout.latest(), carry, tensor_seed(self._rng))
        if not (np.isfinite(action).all() and np.isfinite(value).all()):
            raise DivergedError("the network's output")
        self._rollout.add_step(step.stream, action, value)
        self._steps += len(step)
        return action[step.stream]

    def observe(self, step: TimeStep) -> None:
        self._rollout.observe(step, self._latest_values)

    def _latest_values(self) -> np.ndarray:
        """The value of each stream's latest row, with the recurrent state of the episode in which it last acted."""
        return self._explore(*self._rollout.latest(), self._carry, np.zeros(2, np.int32))[1]

    def learn(self) -> Mapping[str, float]:
        rollout = self._rollout
        if not rollout.is_full:
            return {}
        advantage = advantages(rollout, self._rewards(), self._latest_values(), self.gamma, self.gae_lambda)
        returns, acted = advantage + rollout.value, rollout.acted
        if self.normalize_advantages:
            advantage = (advantage - advantage[acted].mean()) / (advantage[acted].std() + 1e-8)

        observation = nest.map_leaves(lambda leaf: leaf[:-1], rollout.observation)
        sequences = Sequences(observation, rollout.mask[:-1], rollout.first[:-1], rollout.carry)
        rate = self._learner.optimizer.learning_rate_at(self._steps - int(acted.sum()))
        metrics = self._learner.update(sequences, Targets(rollout.action, advantage, returns), acted, rate, self._rng)
        if not math.isfinite(metrics["loss"]):
            raise DivergedError("the loss")
        metrics |= {"value": float(rollout.value[acted].mean()), "learning_rate": rate}
        rollout.restart(self._carry)
        return metrics

    def _rewards(self) -> np.ndarray:
        reward = self._rollout.reward
        if self.reward_clip is not None:
            reward = np.clip(reward, -self.reward_clip, self.reward_clip)
        return (
            self._reward_scaler(reward, self._rollout.ended, self._rollout.acted) if self.normalize_rewards else reward
        )

    def get_state(self) -> State:
        return {
            "optimizer": self._learner.optimizer.variables,
            "rollout": self._rollout.get_state(),
            "reward_scaler": self._reward_scaler.get_state(),
            "carry": self._carry,
            "rng": self._rng,
            "steps": self._steps,
        }

    def set_state(self, state: State) -> None:
        assign(self._learner.optimizer.variables, state["optimizer"])
        self._rollout.set_state(state["rollout"])
        self._reward_scaler.set_state(state["reward_scaler"])
        self._carry = state["carry"]
        self._rng = state["rng"]
        self._steps = state["steps"]

    def describe(self) -> str:
        return self.policy.network.torso.describe()

    def check_steps(self, steps: int) -> None:
        self._learner.optimizer.check_steps(steps)

    def _check_settings(self) -> None:
        name = type(self).__name__
        require(
            self.spec.seats == 1,
            f"{name} needs environments with one player, but this one has {self.spec.seats} who take turns. "
            "Use DQN, C51 or Rainbow for it.",
        )
        require_positive(self, "rollout_steps", "value_std", "reward_clip")
        require_fraction(self, "gamma", "gae_lambda")
        for weight in ("value_weight", "entropy_weight"):
            require(getattr(self, weight) >= 0, f"{name}.{weight} must be 0 or more, not {getattr(self, weight)}.")
        require(
            not self.normalize_advantages or self.rollout_steps * self.spec.envs > 1,
            f"{name}.normalize_advantages needs more than one step in a rollout. Raise {name}.rollout_steps.",
        )


@gin.configurable(module="agents", denylist=["spec", "seed"])
@dataclasses.dataclass(eq=False)
class A2C(ACKTR):
    """ACKTR with RMSProp: the synchronous form of A3C (Mnih et al., 2016)."""

    optimizer: Callable[..., Optimizer] = RMSProp
    rollout_steps: int = 5
