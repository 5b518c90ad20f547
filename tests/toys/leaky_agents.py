"""The toy agent, with the mistakes that `check` is there to find."""

import time

import gin
import numpy as np
from toy_agent import Toy


@gin.configurable
class Forgetful(Toy):
    calls = 0

    def act(self, step):
        self.calls += 1
        actions = super().act(step)
        return 1 - actions if self.calls % 7 == 0 else actions


@gin.configurable
class Global(Toy):
    def act(self, step):
        return super().act(step) ^ np.random.randint(2)


@gin.configurable
class Clocked(Toy):
    def get_state(self):
        return super().get_state() | {"time": time.time() if self.steps >= 20 else 0.0}


@gin.configurable
class Dropping(Toy):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.notes = {}

    def act(self, step):
        if self.steps == 10:
            self.notes["early"] = 1
        return super().act(step)

    def get_state(self):
        return super().get_state() | {"notes": self.notes}


@gin.configurable
class WithoutReplay(Toy):
    def get_state(self):
        return {"rng": self.rng, "steps": self.steps}

    def set_state(self, state):
        self.rng, self.steps = state["rng"], state["steps"]


@gin.configurable
class Timed(Toy):
    unsaved_attributes = ("last_time",)

    def act(self, step):
        self.last_time = time.time()
        return super().act(step)
