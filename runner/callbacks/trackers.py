"""Callbacks that copy a run's log to an experiment tracker.

Each starts `uploader` in a process of its own. A tracker's client has threads that draw from the global generators,
and calls that wait for the network, and neither may reach training.
"""

import dataclasses
import importlib.util
import os
from typing import ClassVar

import gin

from runner.interface.callback import Callback, Outcome, RunInfo
from runner.system.console import say
from runner.system.errors import needs_package, require
from runner.system.helper_process import Helper

# A stopped job may have only seconds left, and its next start sends the rest.
SECONDS_TO_END = {"finished": 300, "stopped": 10, "crashed": 30}
_NO_TELEMETRY = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}


class Tracker(Callback):
    """`package` is its client, and also names the module in `runner.callbacks` that uses it."""

    package: ClassVar[str]
    _uploader: Helper | None = None

    def __post_init__(self) -> None:
        name = type(self).__name__
        if not importlib.util.find_spec(self.package):
            raise needs_package(f"The callback {name}", self.package)
        for key, value in vars(self).items():
            require(value != "", f"{name}.{key} is empty. Give a name, or leave it unset.")
        self._options = dict(vars(self))
        self._folder = os.getcwd()

    def on_start(self, run: RunInfo) -> None:
        task = {"package": self.package, "options": self._options, "run": vars(run)}
        self._uploader = Helper("runner.callbacks.uploader", task, defaults=_NO_TELEMETRY, stdout=2, cwd=self._folder)

    def on_end(self, outcome: Outcome) -> None:
        if self._uploader is None:
            return
        self._uploader.send(outcome)
        if self._uploader.status(SECONDS_TO_END[outcome]) != 0:
            say(f"{type(self).__name__} does not have the whole log. The same command sends the rest.")
        self._uploader.end()


@gin.configurable(module="runner")
@dataclasses.dataclass
class WandB(Tracker):
    """Weights & Biases. What is None is left to its own settings, such as WANDB_PROJECT."""

    project: str | None = None
    entity: str | None = None
    tags: tuple[str, ...] = ()

    package = "wandb"


@gin.configurable(module="runner")
@dataclasses.dataclass
class MLflow(Tracker):
    """MLflow. Its store is not a parameter but MLFLOW_TRACKING_URI, as that may hold a password."""

    experiment: str | None = None

    package = "mlflow"
