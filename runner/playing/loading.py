"""Rebuilds the policy of a checkpoint or an export. It takes no lock and writes nothing."""

import contextlib
import dataclasses
import os
import shlex
from pathlib import Path

from runner.config.binding import allow_imports_flag
from runner.envs.simulator import Statistics
from runner.fingerprint import messages
from runner.fingerprint.verdict import Difference, Fingerprint, Verdict, judge
from runner.playing.anonymize import REGISTERED_KWARGS
from runner.playing.faithfulness import make_faithful
from runner.storage.checkpoint import locate
from runner.storage.checkpoint.files import Checkpoint
from runner.system import spared_files
from runner.system.console import say
from runner.system.errors import RefusedError
from runner.training.experiment import Experiment
from runner.training.fingerprinting import take_fingerprint, with_usage_of
from runner.training.policy_state import include_modules
from runner.training.request import Request


@dataclasses.dataclass(frozen=True)
class Loaded:
    """`experiment` holds the saved weights, and `changes` are what may make them play otherwise than they did."""

    checkpoint: Checkpoint
    experiment: Experiment
    fingerprint: Fingerprint
    changes: list[Difference]
    statistics: Statistics
    needs: list[str]  # The parts of the agent's state that it reads, and that only a whole checkpoint holds.

    @property
    def selection_score(self) -> float | None:
        """If it was kept as its run's best policy, the evaluation return for which it was."""
        return self.checkpoint.record.bookkeeping.get("score")


def load(path: Path, step: int | str | None, request: Request, device: str | None) -> Loaded:
    checkpoint, saved = locate.read(path, step, lambda found: (found, found.read_saved_policy()))
    config = request.config_from(checkpoint)
    include_modules(saved.found)
    with spared_files.until_kept(), contextlib.chdir(os.getcwd()):  # The environment may change the working folder.
        experiment = Experiment(config, device, "play")
        experiment.envs.close()
    fingerprint = with_usage_of(checkpoint.record, take_fingerprint(experiment))
    verdict = judge(Fingerprint.of(checkpoint.record), fingerprint)
    changes = require_fit(checkpoint, verdict, request)
    with experiment.builder.computing():
        experiment.policy_state.load(saved.weights, saved.found)
        needs = make_faithful(checkpoint, saved, experiment, verdict) if not changes else []
    return Loaded(checkpoint, experiment, fingerprint, changes, saved.statistics, needs)


def require_fit(checkpoint: Checkpoint, verdict: Verdict, request: Request) -> list[Difference]:
    """Refuses a policy that does not fit. Prints and returns the changes that may make it play otherwise."""
    differences = [each for each in verdict.differences if _concerns_play(each.key)]
    if not checkpoint.record.history:  # An export leaves these out.
        differences = [each for each in differences if each.key != REGISTERED_KWARGS or each.saved]
    if any(each.severity == "fatal" for each in differences):
        raise RefusedError(_refusal(checkpoint, differences, is_rebound=bool(request.bindings)))
    if changes := [each for each in differences if each.severity == "meaning"]:
        say(f"The policy still fits, but was trained under other conditions:\n{messages.table(changes)}")
    return changes


def _concerns_play(key: str) -> bool:
    return key.startswith("state.policy") or not key.startswith("state.")


def _refusal(checkpoint: Checkpoint, differences: list[Difference], *, is_rebound: bool) -> str:
    shown = [each for each in differences if each.severity != "harmless"]
    if is_rebound:
        way_out = "leave out --gin_bindings"
    else:
        way_out = "install the versions of the environment and the agent that it was trained with"
    return (
        f"Cannot play {checkpoint.path}: the saved policy does not fit.\n{messages.table(shown)}\n"
        f"To play it:  {way_out}\n"
        f"To train on with the layers that still fit:  python -m runner fork {shlex.quote(str(checkpoint.path))} "
        f"--base_dir NEW{allow_imports_flag(checkpoint.record.config)} --weights_only"
    )
