"""C51 and Rainbow: DQN with other defaults. Every parameter of DQN is theirs too, as in `Rainbow.gamma`."""

import dataclasses

import gin

from agents.dqn.agent import DQN


@gin.configurable(module="agents", denylist=["spec", "seed"])
@dataclasses.dataclass(eq=False)
class C51(DQN):
    """DQN with a `Categorical` head (Bellemare et al., 2017)."""

    distributional: bool = True


@gin.configurable(module="agents", denylist=["spec", "seed"])
@dataclasses.dataclass(eq=False)
class Rainbow(DQN):
    """DQN with all its extensions turned on (Hessel et al., 2018). The noisy layers do the exploring."""

    double: bool = True
    dueling: bool = True
    noisy: bool = True
    n_step: int = 3
    prioritized: bool = True
    distributional: bool = True

    epsilon_start: float = 0.0
    epsilon_end: float = 0.0
