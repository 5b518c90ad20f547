"""A user's agent: linear Q-learning in NumPy, which compiles nothing and so starts at once."""

import gin
import numpy as np
import toy_loss

import runner


class LinearPolicy(runner.Policy):
    per_action = ("weights",)

    def __init__(self, weights):
        self.variables = {"weights": weights}

    def __call__(self, observation, mask, carry, seed):
        q_values = observation @ self.variables["weights"]
        return runner.Decision(q_values.argmax(axis=1), carry, {"q_values": q_values})


@gin.configurable
class Toy(runner.Agent):
    backend = "numpy"
    harmless_parameters = ("chatty",)

    def __init__(self, spec, seed, learning_rate=0.05, initial_scale=0.1, horizon=float("inf"), chatty=False):
        self.rng = np.random.default_rng(seed)
        shape = (*spec.observation.shape, spec.actions.count)
        self.policy = LinearPolicy(self.rng.normal(0, initial_scale, shape).astype(np.float32))
        self.replay = runner.Replay(spec, n_step=2, gamma=0.9, reward_clip=None, prioritized=False)
        self.learning_rate = learning_rate
        self.steps = 0
        if chatty:
            print("Hello from the agent.")

    def act(self, step):
        self.steps += 1
        q_values = step.observation @ self.policy.variables["weights"]
        return (q_values + self.rng.normal(size=q_values.shape)).argmax(axis=1)

    def observe(self, step):
        self.replay.add(step)

    def learn(self):
        if self.steps % 10:
            return {}
        _, batch = self.replay.sample((8,), self.steps, self.rng)
        weights = self.policy.variables["weights"]
        target = batch.reward + batch.discount * (batch.observation_tn @ weights).max(axis=1)
        errors = toy_loss.error((batch.observation_t @ weights)[np.arange(8), batch.action_t], target)
        np.add.at(weights.T, batch.action_t, self.learning_rate * errors[:, None] * batch.observation_t / 8)
        return {"loss": np.mean(errors**2)}

    def get_state(self):
        return {"rng": self.rng, "replay": self.replay.get_state(), "steps": self.steps}

    def set_state(self, state):
        self.rng, self.steps = state["rng"], state["steps"]
        self.replay.set_state(state["replay"])
