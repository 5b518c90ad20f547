"""An agent that takes a random legal action, and counts the rows that it is given."""

import gin
import numpy as np

import runner


class FirstLegal(runner.Policy):
    def __init__(self):
        self.variables = {"rows": np.zeros(()), "reward": np.zeros(())}

    def __call__(self, observation, mask, carry, seed):
        return runner.Decision(mask.argmax(axis=1), carry, {})


@gin.configurable
class Tally(runner.Agent):
    backend = "numpy"

    def __init__(self, spec, seed, is_rigid=False):
        self.policy, self.rng, self.rows = FirstLegal(), np.random.default_rng(seed), spec.envs * is_rigid

    def act(self, step):
        self.policy.variables["rows"] += len(step)
        return (step.mask * self.rng.random((self.rows or len(step), step.mask.shape[1]))).argmax(axis=1)

    def observe(self, step):
        self.policy.variables["reward"] += step.reward.sum()

    def learn(self):
        return {}
