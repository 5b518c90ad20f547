"""An experiment runner whose runs resume bit for bit, or say exactly why they cannot.

The public names are those in `__all__`; every module below this package is internal. They load on first use,
so that the command line can take charge of signals before anything slow is imported.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runner.agent import Agent, Decision, Policy, TimeStep
    from runner.api import check, load_policy, read_metrics, train
    from runner.compilation import compiled
    from runner.errors import (
        BusyError,
        DivergedError,
        RefusedError,
        RunnerError,
        StoppedError,
        StorageError,
        UsageError,
    )
    from runner.overlap import Overlap
    from runner.seeds import tensor_seed
    from runner.specs import ArraySpec, ContinuousActions, DiscreteActions, EnvSpec, MultiDiscreteActions
    from runner.state import Blob, State, assign

__version__ = "0.2.0"
__all__ = [
    "Agent",
    "ArraySpec",
    "Blob",
    "BusyError",
    "ContinuousActions",
    "Decision",
    "DiscreteActions",
    "DivergedError",
    "EnvSpec",
    "MultiDiscreteActions",
    "Overlap",
    "Policy",
    "RefusedError",
    "RunnerError",
    "State",
    "StoppedError",
    "StorageError",
    "TimeStep",
    "UsageError",
    "assign",
    "check",
    "compiled",
    "load_policy",
    "read_metrics",
    "tensor_seed",
    "train",
]


def __getattr__(name: str) -> Any:
    if name in __all__:
        for home in ("errors", "api", "specs", "state", "seeds", "overlap", "agent", "compilation"):
            module = importlib.import_module(f"runner.{home}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module 'runner' has no attribute {name!r}")
