"""An experiment runner whose runs resume bit for bit, or say exactly why they cannot.

The public names are those in `__all__`; every module below this package is internal. They load on first use,
so that the command line can take charge of signals before anything slow is imported.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from runner.api import check, learn, load_policy, log, make_env, read_metrics, read_replay, record, resumable, train
    from runner.backends.tensorflow.compilation import compiled
    from runner.experience.buffer import Replay, Transitions
    from runner.interface.agent import Agent, Decision, Overlap, Policy, TimeStep, crossed
    from runner.interface.callback import Callback, RunInfo
    from runner.interface.restoring import assign
    from runner.interface.seeds import tensor_seed
    from runner.interface.specs import ArraySpec, ContinuousActions, DiscreteActions, EnvSpec, MultiDiscreteActions
    from runner.interface.state import Blob, State
    from runner.system import nest
    from runner.system.console import say
    from runner.system.errors import (
        BusyError,
        DivergedError,
        RefusedError,
        RunnerError,
        StoppedError,
        StorageError,
        UsageError,
        require,
        require_fraction,
        require_positive,
    )
    from runner.system.machine import memory_bytes
    from runner.system.text import format_bytes

__version__ = "0.7.2"
__all__ = [
    "Agent",
    "ArraySpec",
    "Blob",
    "BusyError",
    "Callback",
    "ContinuousActions",
    "Decision",
    "DiscreteActions",
    "DivergedError",
    "EnvSpec",
    "MultiDiscreteActions",
    "Overlap",
    "Policy",
    "RefusedError",
    "Replay",
    "RunInfo",
    "RunnerError",
    "State",
    "StoppedError",
    "StorageError",
    "TimeStep",
    "Transitions",
    "UsageError",
    "assign",
    "check",
    "compiled",
    "crossed",
    "format_bytes",
    "learn",
    "load_policy",
    "log",
    "make_env",
    "memory_bytes",
    "nest",
    "read_metrics",
    "read_replay",
    "record",
    "require",
    "require_fraction",
    "require_positive",
    "resumable",
    "say",
    "tensor_seed",
    "train",
]
# Searched in this order, the quick ones first. The replay is last, since loading it takes names in gin.
_MODULES = (
    *("system.errors", "system.console", "system.text", "system.machine", "interface.callback", "api"),
    *("interface.specs", "interface.state", "interface.agent", "interface.seeds", "interface.restoring"),
    *("backends.tensorflow.compilation", "experience.buffer"),
)


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # So that a type checker reports a misspelt name.

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'runner' has no attribute {name!r}")
        if name == "nest":
            return importlib.import_module("runner.system.nest")
        modules = (importlib.import_module(f"runner.{module}") for module in _MODULES)
        return globals().setdefault(name, next(getattr(each, name) for each in modules if hasattr(each, name)))
