"""The toy agent, drawing from a global generator."""

import gin
import numpy as np
from toy_agent import Toy


@gin.configurable
class Global(Toy):
    def act(self, step):
        return super().act(step) ^ np.random.randint(2)
