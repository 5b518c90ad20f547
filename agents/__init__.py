"""The shipped agents. `import agents` in a gin file makes their names known.

The public names are those in `__all__`; every module below this package is internal.
"""

from agents.dqn import DQN
from agents.optimizers import Adam, RMSProp
from agents.rainbow import C51, Rainbow

__all__ = ["C51", "DQN", "Adam", "RMSProp", "Rainbow"]
