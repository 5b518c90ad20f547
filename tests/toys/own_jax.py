"""A policy gradient in JAX, on environments in other processes."""

import hashlib

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax

import runner

envs = gym.make_vec("CartPole-v1", 2, "async", {"context": "fork"})
envs = runner.record(envs)
key = jax.random.key(0)
params = {"kernel": jax.random.normal(key, (4, 2)) / 10, "bias": jnp.zeros(2)}
optimizer = optax.adam(0.01)
opt_state = optimizer.init(params)


@jax.jit
def act(params, key, obs):
    key, own = jax.random.split(key)
    return key, jax.random.categorical(own, obs @ params["kernel"] + params["bias"])


@jax.jit
def update(params, opt_state, seen, taken, alive):
    def loss(params):
        logits = seen @ params["kernel"] + params["bias"]
        return (optax.softmax_cross_entropy_with_integer_labels(logits, taken) * (alive - 0.9)).mean()

    changes, opt_state = optimizer.update(jax.grad(loss)(params), opt_state)
    return optax.apply_updates(params, changes), opt_state


obs, _ = envs.reset(seed=0)
for _iteration in runner.resumable(range(10), globals(), base_dir="run", checkpoint_every=64):
    rows = []
    for _ in range(16):
        key, action = act(params, key, obs)
        next_obs, _, terminated, _, _ = envs.step(np.asarray(action))
        rows.append((obs, action, ~terminated))
        obs = next_obs
    params, opt_state = update(params, opt_state, *map(np.stack, zip(*rows, strict=True)))
envs.close()
print("weights", hashlib.sha256(np.asarray(params["kernel"]).tobytes()).hexdigest())
