"""An experiment runner whose runs resume bit for bit, or say exactly why they cannot.

The public names are those in `__all__`; every module below this package is internal. They load on first use,
so that the command line can take charge of signals before anything slow is imported.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runner.api import check, load_policy, make_env, read_metrics, read_replay, train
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

__version__ = "0.6.0"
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
    "load_policy",
    "make_env",
    "memory_bytes",
    "nest",
    "read_metrics",
    "read_replay",
    "require",
    "require_fraction",
    "require_positive",
    "say",
    "tensor_seed",
    "train",
]
_NAMES_BY_MODULE = {
    "api": "check load_policy make_env read_metrics read_replay train",
    "backends.tensorflow.compilation": "compiled",
    "interface.agent": "Agent Decision Overlap Policy TimeStep crossed",
    "interface.callback": "Callback RunInfo",
    "interface.seeds": "tensor_seed",
    "interface.specs": "ArraySpec ContinuousActions DiscreteActions EnvSpec MultiDiscreteActions",
    "interface.restoring": "assign",
    "interface.state": "Blob State",
    "experience.buffer": "Replay Transitions",
    "system.console": "say",
    "system.errors": "BusyError DivergedError RefusedError RunnerError StoppedError StorageError UsageError "
    "require require_fraction require_positive",
    "system.machine": "memory_bytes",
    "system.text": "format_bytes",
}


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name == "nest":
        return importlib.import_module("runner.system.nest")
    for module, names in _NAMES_BY_MODULE.items():
        if name in names.split():
            return getattr(importlib.import_module(f"runner.{module}"), name)
    raise AttributeError(f"module 'runner' has no attribute {name!r}")
