"""The shipped agents. `import agents` in a gin file makes their names known.

The public names are those in `__all__`; every module below this package is internal.
"""

from runner.system.errors import naming_missing_packages

with naming_missing_packages("`import agents`, for the shipped agents,"):
    from agents.acktr.agent import A2C, ACKTR
    from agents.dqn.agent import DQN
    from agents.dqn.heads import Categorical, Head, QuantileRegression, Scalar
    from agents.dqn.rainbow import C51, Rainbow
    from agents.optimizers import Adam, RMSProp
    from agents.pqn import PQN
    from runner import Transitions

__all__ = [
    "A2C",
    "ACKTR",
    "C51",
    "DQN",
    "PQN",
    "Adam",
    "Categorical",
    "Head",
    "QuantileRegression",
    "RMSProp",
    "Rainbow",
    "Scalar",
    "Transitions",
]
