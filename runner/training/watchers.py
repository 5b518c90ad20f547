"""What looks at a run without changing it: its evaluations, its callbacks, and the record of where it came from."""

from pathlib import Path
from typing import NamedTuple

from runner.callbacks.calling import Callbacks
from runner.callbacks.remote import Caller
from runner.callbacks.trackers import Tracker
from runner.envs.simulator import Family
from runner.fingerprint.provenance import Provenance
from runner.fingerprint.verdict import PARAMETER_BEHIND
from runner.interface.callback import RunInfo
from runner.storage import run_folder
from runner.storage.checkpoint.manifest import Record, name_of_run
from runner.system.console import say
from runner.training.experiment import Experiment
from runner.training.held_out import evaluation_family
from runner.training.request import Request


class Watchers(NamedTuple):
    """`name` is that of the config files, if any were given."""

    evaluated_in: Family
    callbacks: Callbacks
    provenance: Provenance
    name: str

    @property
    def may_stop_the_run(self) -> bool:
        return any(not isinstance(each, Tracker) for each in self.callbacks.members)


def watchers_of(experiment: Experiment, request: Request) -> Watchers:
    family = experiment.family
    if experiment.evaluation.held_out and experiment.evaluation.every:
        family = evaluation_family(experiment, experiment.envs.statistics())
        say(f"Evaluations play {family.protocol}.")
    elif experiment.evaluation.held_out:
        say("Evaluation.every is not set, so only the command `eval` will play the environment for evaluations.")
    callers = [] if request.caller is None else [Caller(request.caller)]
    callbacks = Callbacks([*experiment.run.callbacks, *callers], "Run.callbacks")
    if request.debug:  # The scratch copy has the id of the real run.
        callbacks.members = [each for each in callbacks.members if not isinstance(each, Tracker)]
    provenance = Provenance(request.arguments, {*request.files, *experiment.config.files})
    return Watchers(family, callbacks, provenance, run_folder.name_of_configs(request.files))


def run_info(run: Path, record: Record) -> RunInfo:
    values = record.fingerprint
    config = {parameter: values[key] for key, parameter in PARAMETER_BEHIND.items() if key in values}
    config |= {key.removeprefix("config."): value for key, value in values.items() if key.startswith("config.")}
    return RunInfo(run, run / run_folder.METRICS, record.run, name_of_run(record), record.step, config)


def update_trackers(run: Path, record: Record, callbacks: Callbacks) -> None:
    """For a run that is finished already. It may have been killed before its trackers had the whole log."""
    callbacks.members = [each for each in callbacks.members if isinstance(each, Tracker)]
    callbacks.start(run_info(run, record))
    callbacks.end("finished")
