"""One run in MLflow, found again by a tag that holds the run's own id."""

import os
import re
from typing import TYPE_CHECKING

import mlflow
from mlflow.entities import Metric, Param

from runner.interface.callback import Outcome, RunInfo

if TYPE_CHECKING:
    from runner.callbacks.uploader import Point

_ID_TAG, _NAME_TAG = "runner_id", "runner_name"
# Logged with each point, in the same transaction, so that it tells how far the store has come.
_STEP = "step"
_STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "crashed": "FAILED"}
_MAX_METRICS_PER_CALL, _MAX_NAME, _MAX_VALUE = 1000, 250, 6000


class Client:
    def __init__(self, run: RunInfo, experiment: str | None) -> None:
        self._store = store = mlflow.MlflowClient()
        name = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "rl-runner"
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
            named = {_valid(name): value for name, value in values.items()} | {_STEP: step}
            batch += [Metric(name, value, round(time * 1000), step) for name, value in named.items()]
        self._store.log_batch(self._id, batch)

    def close(self, outcome: Outcome) -> None:
        self._store.set_terminated(self._id, _STATUSES[outcome])


def _valid(name: str) -> str:
    return re.sub(r"[^\w./ -]|/(?=[./]|$)", "_", name)[:_MAX_NAME]
