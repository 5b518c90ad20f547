"""One run in MLflow, found again by a tag that holds the run's own id."""

import contextlib
import fcntl
import hashlib
import os
import re
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import mlflow
from mlflow.entities import Metric, Param

from runner.interface.callback import Outcome, RunInfo

if TYPE_CHECKING:
    from runner.callbacks.trackers import Point

_ID_TAG, _NAME_TAG = "runner_id", "runner_name"
# Logged with each point, in the same transaction, so that it tells how far the store has come.
_STEP = "step"
_STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "crashed": "FAILED"}
_MAX_METRICS_PER_CALL, _MAX_NAME, _MAX_VALUE = 1000, 250, 6000


class Client:
    def __init__(self, run: RunInfo, experiment: str | None) -> None:
        name = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "rl-runner"
        with _alone_on_this_machine(address := mlflow.get_tracking_uri()):
            _make_database_if_new(address)
            self._store = store = mlflow.MlflowClient()
            known = store.get_experiment_by_name(name)
            experiment_id = known.experiment_id if known else store.create_experiment(name)
        found = store.search_runs([experiment_id], f"tags.{_ID_TAG} = '{run.id}'")
        tags = {_ID_TAG: run.id, _NAME_TAG: run.name}
        tracked = found[0] if found else store.create_run(experiment_id, tags=tags, run_name=run.path.name)
        self._id = tracked.info.run_id
        self.next_step = int(tracked.data.metrics.get(_STEP, -1)) + 1
        store.update_run(self._id, "RUNNING")
        # MLflow lets no parameter change, so each keeps its first value.
        parameters = {_valid(key): str(value)[:_MAX_VALUE] for key, value in run.config.items()}
        store.log_batch(
            self._id, params=[Param(*each) for each in parameters.items() if each[0] not in tracked.data.params]
        )

    def send(self, points: "list[Point]") -> None:
        batch: list[Metric] = []
        for step, time, values in points:
            if len(batch) + len(values) >= _MAX_METRICS_PER_CALL:
                self._store.log_batch(self._id, batch)
                batch = []
            named = {_metric_name(name): value for name, value in values.items()} | {_STEP: step}
            batch += [Metric(name, value, round(time * 1000), step) for name, value in named.items()]
        self._store.log_batch(self._id, batch)

    def close(self, outcome: Outcome) -> None:
        self._store.set_terminated(self._id, _STATUSES[outcome])


@contextlib.contextmanager
def _alone_on_this_machine(address: str) -> Iterator[None]:
    """A client that connects may migrate the database, without a lock. Two that do so at once ruin it."""
    name = hashlib.sha256(f"{os.getuid()} {address}".encode()).hexdigest()
    with Path(tempfile.gettempdir(), f"rl-runner-mlflow-{name[:16]}.lock").open("a") as file:
        with contextlib.suppress(OSError):  # Some file systems have no locks.
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _make_database_if_new(address: str) -> None:
    """An SQLite file appears only once it is whole: this process may be killed, and another node may do the same."""
    if not address.startswith("sqlite:///"):
        return
    from sqlalchemy import make_url  # mlflow-skinny, which can talk to a server, lacks it.

    url = make_url(address)
    if not (database := Path(url.database or "").resolve()).exists():
        database.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=database.parent, prefix=".tmp-", ignore_cleanup_errors=True) as scratch:
            staged = Path(scratch, "mlflow.db")
            mlflow.MlflowClient(str(url.set(database=str(staged))))
            # Where it cannot be linked, MLflow makes it in place.
            with contextlib.suppress(OSError):
                os.link(staged, database)


def _valid(name: str) -> str:
    return re.sub(r"[^\w./ -]|/(?=[./]|$)", "_", name)[:_MAX_NAME]


def _metric_name(name: str) -> str:
    """Names such as "x>0" and "x<0" must not become one."""
    return name if _valid(name) == name else f"{_valid(name)[: _MAX_NAME - 9]}-{zlib.crc32(name.encode()):08x}"
