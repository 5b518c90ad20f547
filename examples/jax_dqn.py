"""DQN in JAX with Optax, for vector observations and discrete actions.

scripts/run --gin examples/jax_dqn.gin
"""

import dataclasses
import functools
import itertools
from typing import Any

import gin
import jax
import jax.numpy as jnp
import numpy as np
import optax

import runner

Params = list[dict[str, jax.Array]]


def init(key: jax.Array, widths: list[int]) -> Params:
    initializer = jax.nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
    layers = zip(jax.random.split(key, len(widths) - 1), itertools.pairwise(widths), strict=True)
    return [{"kernel": initializer(key, shape), "bias": jnp.zeros(shape[1])} for key, shape in layers]


@jax.jit
def q_values(params: Params, x: jax.Array) -> jax.Array:
    for layer in params[:-1]:
        x = jax.nn.relu(x @ layer["kernel"] + layer["bias"])
    return x @ params[-1]["kernel"] + params[-1]["bias"]


@jax.jit
def explore(params: Params, key: jax.Array, observation: jax.Array, mask: jax.Array, epsilon: float) -> tuple:
    key, coin, die = jax.random.split(key, 3)
    is_random = jax.random.uniform(coin, (len(mask), 1)) < epsilon
    scores = jnp.where(is_random, jax.random.uniform(die, mask.shape), q_values(params, observation))
    return key, jnp.where(mask, scores, -jnp.inf).argmax(1)


def td_loss(params: Params, target_params: Params, batch: runner.Transitions) -> jax.Array:
    q_tn = jnp.where(batch.mask_tn, q_values(target_params, batch.observation_tn), -1e9)
    q_t = jnp.take_along_axis(q_values(params, batch.observation_t), batch.action_t[:, None], 1)[:, 0]
    return optax.huber_loss(q_t, batch.reward + batch.discount * q_tn.max(1)).mean()


@functools.partial(jax.jit, static_argnums=0)
def descend(optimizer: Any, params: Params, target_params: Params, opt_state: Any, batch: runner.Transitions) -> tuple:
    loss, gradients = jax.value_and_grad(td_loss)(params, target_params, batch)
    updates, opt_state = optimizer.update(gradients, opt_state)
    return optax.apply_updates(params, updates), opt_state, loss


class Greedy(runner.Policy):
    """The runner saves `variables`, and evaluates `__call__`."""

    per_action = ("2.kernel", "2.bias")

    def __init__(self, params: Params) -> None:
        self.variables = params

    def __call__(self, observation: jax.Array, mask: jax.Array, carry: Any, seed: jax.Array) -> runner.Decision:
        values = q_values(self.variables, observation)
        return runner.Decision(jnp.where(mask, values, -jnp.inf).argmax(1), carry, {"q_values": values})


@gin.configurable(denylist=["spec", "seed"])
@dataclasses.dataclass(eq=False)
class JaxDQN(runner.Agent):
    backend = "jax"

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
        self.key, init_key = jax.random.split(jax.random.key(self.seed))
        self.policy = Greedy(init(init_key, [observation.shape[0], self.hidden, self.hidden, actions.count]))
        self.target_params = self.policy.variables
        self.optimizer = optax.chain(optax.clip_by_global_norm(10), optax.adam(self.learning_rate))
        self.opt_state = self.optimizer.init(self.policy.variables)
        self.replay = runner.Replay(self.spec, gamma=self.gamma)
        self.rng = np.random.default_rng(self.seed)
        self.steps = 0

    def act(self, step: runner.TimeStep) -> np.ndarray:
        epsilon = max(self.epsilon_end, 1 - self.steps / self.epsilon_decay_steps)
        self.steps += len(step)
        self.key, actions = explore(self.policy.variables, self.key, step.observation, step.mask, epsilon)
        return np.asarray(actions)

    def observe(self, step: runner.TimeStep) -> None:
        self.replay.add(step)

    def learn(self) -> dict[str, float]:
        before, metrics = self.steps - self.spec.envs, {}
        for step in range(max(before, self.warmup_steps) + 1, self.steps + 1):
            if step % self.update_every == 0:
                _, batch = self.replay.sample(self.batch_size, step, self.rng)
                metrics = {"loss": self.update(batch)}
            if step % self.target_update_every == 0:
                self.target_params = self.policy.variables
        return metrics

    def update(self, batch: runner.Transitions) -> float:
        self.policy.variables, self.opt_state, loss = descend(
            self.optimizer, self.policy.variables, self.target_params, self.opt_state, batch
        )
        return float(loss)

    def adopt_policy(self) -> None:
        self.target_params = self.policy.variables
