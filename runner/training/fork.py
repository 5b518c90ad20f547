"""Starts a new run from another run's checkpoint."""

import contextlib
import dataclasses
import hashlib
import os
import shlex
from pathlib import Path

from runner.config.values import Config
from runner.fingerprint import messages
from runner.fingerprint.verdict import Fingerprint, judge
from runner.interface.state import State
from runner.storage import run_folder
from runner.storage.checkpoint import locate
from runner.storage.checkpoint.files import Checkpoint, SavedPolicy
from runner.storage.checkpoint.manifest import Record
from runner.system.console import say
from runner.system.errors import UsageError, require
from runner.system.text import with_aliases
from runner.training.experiment import Experiment
from runner.training.fingerprinting import with_usage_of
from runner.training.fork_state import transfer_state, transfer_weights
from runner.training.initial_state import Origin, Start, begin
from runner.training.request import Request, with_revision_of


@dataclasses.dataclass(frozen=True)
class Fork(Origin):
    path: Path
    step: int | str | None
    weights_only: bool
    base_dir: Path
    # What `path` is relative to, as the environment may change the working folder.
    working_folder: Path = dataclasses.field(default_factory=Path.cwd)

    def parent(self) -> Checkpoint:
        return locate.open_checkpoint(self.path, self.step)

    @property
    def _parent_place(self) -> str:
        """Tells later whether a PATH that is gone was this one. It is a hash, as a run holds no paths."""
        path, run = (self.working_folder / each for each in (self.path, self.base_dir))
        url = with_aliases(str(path))
        return hashlib.sha256(os.fsencode(os.path.relpath(path, run) if url == str(path) else url)).hexdigest()[:16]

    def config(self, request: Request) -> Config:
        run = request.base_dir
        if run and not request.fresh and run_folder.holds_run(run):  # The parent may be gone by now.
            return request.given_config() if request.files else request.saved_config(run)
        if not request.files:
            return request.config_from(self.parent())
        given = request.given_config()
        return given if self.weights_only else with_revision_of(self.parent().record, given)

    def require_made(self, run: Path, record: Record) -> None:
        origin = record.history[0]
        is_this_fork = origin["event"] == "fork" and origin["weights_only"] == self.weights_only
        try:
            parent = self.parent()
        except UsageError:  # It may have been pruned or deleted since.
            require(
                origin.get("parent_place") == self._parent_place,
                f"There is no checkpoint at {self.path}, and nothing shows that {run} was forked from there. "
                f"Check the path, or resume that run as it is:  python -m runner --base_dir {shlex.quote(str(run))}",
            )
        else:
            # A run folder means its latest checkpoint, which may have moved on.
            is_pinned = isinstance(self.step, int) or locate.is_within(self.path, parent.path)
            is_this_fork = is_this_fork and origin["parent_run"] == parent.record.run
            is_this_fork = is_this_fork and (not is_pinned or origin["parent_step"] == parent.record.step)
        require(is_this_fork, f"{run} already holds a run that is not this fork. Use another --base_dir, or --fresh.")
        say(f"{run} was forked from step {origin['parent_step']:,} already.")

    def start(self, experiment: Experiment, fingerprint: Fingerprint) -> Start:
        with contextlib.chdir(self.working_folder):
            parent, (policy, statistics, _), state = locate.read(self.path, self.step, self._read)
        verdict = judge(Fingerprint.of(parent.record), with_usage_of(parent.record, fingerprint))
        changes = [each for each in verdict.of_class("fatal", "meaning") if not each.key.startswith("state.")]
        say(f"Forking {parent.path}" + (f", with these changes:\n{messages.table(changes)}" if changes else "."))
        event = {
            "event": "fork",
            "parent_run": parent.record.run,
            "parent_place": self._parent_place,
            "parent_step": parent.record.step,
            "parent_digest": parent.manifest.digest,
            "weights_only": self.weights_only,
            "differences": [each.as_json() for each in changes],
        }
        if state is None:
            meanings = (parent.record.fingerprint["env.actions"], fingerprint.values["env.actions"])
            transfer_weights(policy, experiment, *meanings)
            experiment.agent.adopt_policy()
            return Start(begin(experiment, statistics).step, event)
        return Start(
            parent.record.step,
            event | transfer_state(parent.record, policy, state | {"statistics": statistics}, experiment, verdict),
        )

    def _read(self, parent: Checkpoint) -> tuple[Checkpoint, SavedPolicy, State | None]:
        require(
            self.weights_only or parent.is_whole,
            f"{parent.path} holds the policy alone, with no replay or optimizer. Add --weights_only.",
        )
        return parent, parent.read_saved_policy(), None if self.weights_only else parent.read_state()
