"""A user's agent for continuous actions, with a recurrent policy that counts the steps of each episode."""

import gin
import numpy as np
import tensorflow as tf

import runner


class CountingPolicy(runner.Policy):
    def __init__(self, size):
        self.variables = {"gain": tf.Variable(tf.ones(size))}

    def initial_carry(self, rows):
        return {"count": np.zeros((rows, 1), np.float32)}

    def __call__(self, observation, mask, carry, seed):
        return runner.Decision(carry["count"] * self.variables["gain"], {"count": carry["count"] + 1}, {})


@gin.configurable
class Walker(runner.Agent):
    def __init__(self, spec, seed):
        self.policy, self.shape = CountingPolicy(spec.actions.shape), spec.actions.shape
        self.rng, self.seen = np.random.default_rng(seed), 0.0

    def act(self, step):
        return self.rng.normal(np.sin(self.seen), size=(len(step), *self.shape))

    def observe(self, step):
        self.seen += float(step.observation.sum())

    def learn(self):
        return {"seen": self.seen}

    def get_state(self):
        return {"rng": self.rng, "seen": self.seen}

    def set_state(self, state):
        self.rng, self.seen = state["rng"], state["seen"]
