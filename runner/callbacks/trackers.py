"""Callbacks that copy a run's log to an experiment tracker.

Each starts this module as a process, which follows the log and sends the steps that the tracker lacks. A tracker's
client has threads that draw from the global generators, and calls that wait for the network, and neither may reach
training.
"""

import bisect
import dataclasses
import importlib
import importlib.util
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, ClassVar, NamedTuple, Protocol

import gin

from runner.interface.callback import LABELS, Callback, Outcome, RunInfo
from runner.system.console import say
from runner.system.errors import needs_package, require
from runner.system.helper_process import Helper, Orders
from runner.system.secrets import without_secrets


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
        self._uploader = Helper(__name__, task, defaults=_NO_TELEMETRY, stdout=2, cwd=self._folder)

    def on_end(self, outcome: Outcome) -> None:
        if self._uploader is None:
            return
        self._uploader.send(outcome)
        if self._uploader.status(SECONDS_TO_END[outcome]) != 0:
            say(f"{type(self).__name__} does not have the whole log. The same command sends the rest.")
        self._uploader.end()


# A stopped job may have only seconds left, and its next start sends the rest.
SECONDS_TO_END = {"finished": 300, "stopped": 10, "crashed": 30}
_NO_TELEMETRY = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}

_POLL_SECONDS = 1.0
_RETRY_SECONDS = (1, 2, 5, 15, 60)
_TRIES_AFTER_THE_END = 3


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


class Point(NamedTuple):
    """All that was logged at one step, under names such as "eval/return"."""

    step: int
    time: float
    values: dict[str, float]


class Client(Protocol):
    """A connection to the tracked run. `next_step` is the first step that the tracker does not have."""

    next_step: int

    def send(self, points: list[Point]) -> None: ...

    def close(self, outcome: Outcome) -> None: ...


class _Log:
    """Begins at about `first_step`, which it finds by bisection."""

    def __init__(self, file: BinaryIO, first_step: float) -> None:
        self._file = file
        self.newest: Point | None = None
        start = bisect.bisect_left(range(file.seek(0, os.SEEK_END)), first_step, key=self._step_of_next_line)
        if file.seek(start):
            file.readline()

    def _step_of_next_line(self, place: int) -> float:
        self._file.seek(place)
        rest, text = self._file.readline(), self._file.readline()
        return json.loads(text)["step"] if rest.endswith(b"\n") and text.endswith(b"\n") else math.inf

    def new_points(self) -> Iterator[Point]:
        """All but the newest, which may still get a line. A tracker takes each step only once."""
        while (text := self._file.readline()).endswith(b"\n"):
            line = json.loads(text)
            if self.newest and self.newest.step != line["step"]:
                yield self.newest
            if not self.newest or self.newest.step != line["step"]:
                self.newest = Point(line["step"], line.get("time", time.time()), {})
            for name, value in line.items():
                if name not in LABELS and isinstance(value, int | float):
                    self.newest.values[f"{line['kind']}/{name}"] = value
        self._file.seek(-len(text), os.SEEK_CUR)


def _upload(connect: Callable[[], Client], run: RunInfo, orders: Orders) -> None:
    client = connect()
    with run.log.open("rb") as file:
        log, outcome = _Log(file, client.next_step), None
        while outcome is None:
            orders.arrived.wait(_POLL_SECONDS)
            outcome, points = orders.latest, list(log.new_points())
            if outcome == "finished" and log.newest:
                points.append(log.newest)
            client.send([point for point in points if point.step >= client.next_step])
    client.close(outcome)


def _main() -> int:
    """Its one command is the run's outcome."""
    orders = Orders()
    task = orders.task
    run = RunInfo(**task["run"] | {name: Path(task["run"][name]) for name in ("path", "log")})
    module = importlib.import_module(f"runner.callbacks.{task['package']}_client")
    failures = tries_after_the_end = 0
    while tries_after_the_end < _TRIES_AFTER_THE_END:
        tries_after_the_end += orders.latest is not None
        try:
            _upload(lambda: module.Client(run, **task["options"]), run, orders)
            return 0
        except Exception as error:
            if not failures:
                cause = without_secrets(str(error))
                say(f"Cannot log to {task['package']}: {cause}\nTraining goes on, and the log is sent once that works.")
            orders.arrived.wait(_RETRY_SECONDS[min(failures, len(_RETRY_SECONDS) - 1)])
            failures += 1
    return 1


if __name__ == "__main__":
    sys.exit(_main())
