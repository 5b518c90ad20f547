"""What looks at a run without changing it: its evaluations, its callbacks, and the record of where it came from."""

from pathlib import Path
from typing import NamedTuple

from runner.callbacks.calling import Callbacks
from runner.callbacks.remote import Caller
from runner.callbacks.trackers import Tracker
from runner.fingerprint.provenance import Provenance
from runner.fingerprint.tasks import task_of, title_of
from runner.fingerprint.verdict import PARAMETER_BEHIND, Fingerprint
from runner.interface.callback import RunInfo
from runner.storage import run_folder
from runner.storage.checkpoint.manifest import Record, name_of_run
from runner.system.console import say
from runner.system.text import printable
from runner.training.evaluation import Arena
from runner.training.experiment import Experiment
from runner.training.held_out import arenas_of
from runner.training.request import Request


class Watchers(NamedTuple):
    """`name` is that of the config files, if any were given."""

    arenas: list[Arena]
    callbacks: Callbacks
    provenance: Provenance
    name: str

    @property
    def may_stop_the_run(self) -> bool:
        return any(not isinstance(each, Tracker) for each in self.callbacks.members)


def watchers_of(experiment: Experiment, fingerprint: Fingerprint, request: Request) -> Watchers:
    task = task_of("train", fingerprint.values, fingerprint.customized)
    if task.kwargs or task.wrappers:
        say(f"Training plays {printable(task)}.")
    arenas = []
    if experiment.evaluation.every:
        arenas = arenas_of(experiment, fingerprint, experiment.envs.statistics(), experiment.evaluations)
    for arena in arenas:
        if arena.settings.held_out:
            say(f"{title_of(arena.source)} plays {arena.family.protocol}.")
    if not arenas and any(each.held_out for each in experiment.evaluations.values()):
        say("Evaluation.every is not set, so only the command `eval` will play the environment for evaluations.")
    callers = [] if request.caller is None else [Caller(request.caller)]
    callbacks = Callbacks([*experiment.run.callbacks, *callers], "Run.callbacks")
    if request.debug:  # The scratch copy has the id of the real run.
        callbacks.members = [each for each in callbacks.members if not isinstance(each, Tracker)]
    provenance = Provenance(request.arguments, {*request.files, *experiment.config.files})
    return Watchers(arenas, callbacks, provenance, run_folder.name_of_configs(request.files))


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
