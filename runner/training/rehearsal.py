"""Saves a run into a scratch folder, and has a fresh process resume it and play the steps that the run took next."""

import contextlib
import functools
import resource
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from runner.envs.probe import NOT_REPEATABLE
from runner.fingerprint.usage import USAGE
from runner.fingerprint.verdict import REPLAY, Difference
from runner.fingerprint.witness import Mismatch, Witness
from runner.interface.state import FOUND, State, snapshot
from runner.storage.checkpoint.bookkeeping import Bookkeeping
from runner.storage.checkpoint.files import write_checkpoint
from runner.storage.checkpoint.manifest import Record
from runner.system import machine
from runner.training import proving
from runner.training.experiment import Experiment
from runner.training.second_process import NoOutcomeError, Outcome, run_second_process
from runner.training.witnessing import Length, Player
from runner.walk.held import differing

_SECONDS_TO_REPLAY = 120.0
LENGTH = Length(1, 1000, 20_000, 5.0)


class Findings(NamedTuple):
    differences: list[Difference]
    mismatch: Mismatch | None


def experience_of(bookkeeping: Bookkeeping) -> list[str]:
    """What the run has lived through, either of which may have changed state that nothing else does."""
    return ["an update"] * bookkeeping.has_updated + ["an episode's end"] * bookkeeping.has_ended_an_episode


def unsavable_in(state: State) -> list[str]:
    """The names of what has changed in the agent, and could not be saved."""
    return list(state.get(FOUND, {}).get("changes", {}).get("unsaved", ()))


class Rehearsal:
    """Saves into a scratch folder. Call `finish` once the player's next steps have made the `recorder` done."""

    def __init__(self, experiment: Experiment, player: Player, length: Length = LENGTH) -> None:
        self._experiment = experiment
        self._scratch = tempfile.TemporaryDirectory(prefix="rehearsal-")
        self._folder, self._obstacle = Path(self._scratch.name), ""
        self.unsavable: list[str] = []
        USAGE.own_folders.append(self._folder)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        if 3 * peak > machine.memory_bytes():
            self._obstacle = "there is not enough memory for two copies of the run"
        else:
            state, policy = snapshot(experiment.get_state(player.step)), experiment.policy_arrays()
            self.unsavable = unsavable_in(state)
            try:
                write_checkpoint(self._folder, Record(player.step, "", "", {}, [], [], [], {}), policy, state, None)
            except OSError as error:
                self._obstacle = f"{self._folder} cannot be written: {error.strerror}"
        self.recorder = player.record(length)

    def finish(self, bookkeeping: Bookkeeping, should_stop: Callable[[], object] = lambda: False) -> Findings:
        """Notes in `bookkeeping` what differs in every process. Raises NoOutcomeError if it could not be held."""
        experiment, witness = self._experiment, self.recorder.witness

        resume = functools.partial(
            run_second_process,
            experiment,
            self._folder,
            len(witness.rows),
            patience=_SECONDS_TO_REPLAY,
            should_stop=should_stop,
        )
        with contextlib.closing(self):
            if self._obstacle:
                raise NoOutcomeError(self._obstacle)
            outcome = resume()
            bookkeeping.varying = sorted({*bookkeeping.varying, *differing(experiment.held, outcome.held)})
            if lost := proving.lost_state(outcome.losses):
                return Findings(lost, None)
            if experiment.probe.behaviour == NOT_REPEATABLE:
                raise NoOutcomeError("the environment does not repeat itself")
            return findings_of(outcome, witness, bookkeeping, resume)

    def close(self) -> None:
        self._scratch.cleanup()


def findings_of(
    outcome: Outcome, witness: Witness, bookkeeping: Bookkeeping, again: Callable[..., Outcome]
) -> Findings:
    if not outcome.is_replayed:
        return Findings([Difference(REPLAY, "as played", "other results", "meaning")], None)
    mismatch = None
    if outcome.played:
        mismatch = proving.compare(witness, outcome.played, bookkeeping.unrepeatable, again, may_round=False)
    cause = mismatch or outcome.failure
    return Findings([proving.other_play(cause, outcome.losses, bookkeeping.varying)] if cause else [], mismatch)


def summary(witness: Witness, experience: list[str]) -> str:
    """For one that found nothing. `experience` is that of the run at the stop."""
    covered = {"an update": witness.updates, "an episode's end": witness.episodes}
    missing = [name for name, count in covered.items() if not count or name not in experience]
    text = f"stopped at step {witness.step:,} and resumed in a fresh process, it gave the same {witness.in_words()}."
    return text + (f"\nIt could not cover {' or '.join(missing)} on both sides of the stop." if missing else "")
