"""Rehearses a resume early in a run, so that nobody learns days later that it cannot be resumed.

The run is saved into a scratch folder. A fresh process resumes it there, and plays the steps that the run took next.
"""

import contextlib
import functools
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from runner.envs.probe import NOT_REPEATABLE
from runner.fingerprint import messages
from runner.fingerprint.usage import USAGE
from runner.fingerprint.verdict import REPLAY, Difference, is_accepted
from runner.fingerprint.witness import Mismatch, Witness
from runner.interface.state import FOUND, State, snapshot
from runner.storage.checkpoint import write_checkpoint
from runner.storage.record import Bookkeeping, Record
from runner.system import machine
from runner.system.console import say
from runner.system.errors import RefusedError
from runner.system.text import listing
from runner.training import verifying
from runner.training.experiment import Experiment
from runner.training.second_process import NoOutcomeError, Outcome, run_second_process
from runner.training.stepping import Length, Player
from runner.walk.held import differing

_SECONDS_TO_REPLAY = 120.0
LENGTH = Length(1, 1000, 20_000, 5.0)

# A run that ends sooner is quicker to repeat than to rehearse.
_STEPS_BEFORE, _SECONDS_BEFORE = 2000, 5.0
# It waits this long for a first update and a first episode's end, and is held again when they have come.
_SECONDS_TO_WAIT = 120.0


class Findings(NamedTuple):
    differences: list[Difference]
    mismatch: Mismatch | None


def experience_of(bookkeeping: Bookkeeping) -> list[str]:
    """What the run has lived through, either of which may have changed state that nothing else does."""
    return ["an update"] * bookkeeping.has_updated + ["an episode's end"] * bookkeeping.has_ended_an_episode


def _unsavable_in(state: State) -> list[str]:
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
            self.unsavable = _unsavable_in(state)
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
            if lost := verifying.lost_state(outcome.losses):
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
        mismatch = verifying.compare(witness, outcome.played, bookkeeping.unrepeatable, again, may_round=False)
    cause = mismatch or outcome.failure
    return Findings([verifying.other_play(cause, outcome.losses, bookkeeping.varying)] if cause else [], mismatch)


def summary(witness: Witness, experience: list[str]) -> str:
    """For one that found nothing. `experience` is that of the run at the stop."""
    covered = {"an update": witness.updates, "an episode's end": witness.episodes}
    missing = [name for name, count in covered.items() if not count or name not in experience]
    text = f"stopped at step {witness.step:,} and resumed in a fresh process, it gave the same {witness.in_words()}."
    return text + (f"\nIt could not cover {' or '.join(missing)} on both sides of the stop." if missing else "")


class EarlyWarning:
    """Holds a run's rehearsal. Call `after_a_step` after each. `accept` is as in `Request`."""

    def __init__(self, experiment: Experiment, player: Player, bookkeeping: Bookkeeping, accept: Sequence[str]) -> None:
        self._experiment, self._player, self._bookkeeping, self._accept = experiment, player, bookkeeping, accept
        self._first_step, self._began = player.step, time.monotonic()
        self._rehearsal: Rehearsal | None = None
        self._experience: list[str] = []  # The run's, when the rehearsal saved it.
        self._unsavable: set[str] | None = None

    def after_a_step(self, should_stop: Callable[[], object]) -> None:
        """Raises RefusedError if a resume would not be exact."""
        if self._rehearsal is None and self._is_due():
            self._rehearsal = Rehearsal(self._experiment, self._player)
            self._experience = experience_of(self._bookkeeping)
        elif self._rehearsal and self._rehearsal.recorder.is_done and not should_stop():
            held, self._rehearsal = self._rehearsal, None
            try:
                self._judge(held, should_stop)
            except NoOutcomeError as error:
                if should_stop():
                    return
                say(f"A resume could not be rehearsed: {str(error).rstrip('.')}.")
            self._bookkeeping.rehearsed = self._experience

    def after_a_save(self, state: State) -> None:
        """Names what cannot be saved and has begun to change only since the rehearsal."""
        names = _unsavable_in(state)
        new = [name for name in names if self._unsavable is not None and name not in self._unsavable]
        if new and self._bookkeeping.rehearsed is not None:
            say(f"{listing(new)} has changed and cannot be saved. Unless set_state covers it, a resume is refused.")
        self._unsavable = {*(self._unsavable or ()), *names}

    def close(self) -> None:
        if self._rehearsal:
            self._player.drop(self._rehearsal.recorder)
            self._rehearsal.close()

    def _is_due(self) -> bool:
        experience = experience_of(self._bookkeeping)
        if not self._experiment.rehearses or self._bookkeeping.rehearsed == experience:
            return False
        steps, seconds = self._player.step - self._first_step, time.monotonic() - self._began
        is_worth_it = steps >= _STEPS_BEFORE or seconds >= _SECONDS_BEFORE
        return is_worth_it and (len(experience) == 2 or seconds >= _SECONDS_TO_WAIT)

    def _judge(self, held: Rehearsal, should_stop: Callable[[], object]) -> None:
        found, witness = held.finish(self._bookkeeping, should_stop).differences, held.recorder.witness
        self._unsavable = {*(self._unsavable or ()), *held.unsavable}
        if refused := [each for each in found if not is_accepted(each.key, self._accept)]:
            raise RefusedError(messages.failed_rehearsal(witness.step, refused))
        if found:
            say(f"A resume would not be exact, as you accepted:\n{messages.table(found)}")
            return
        say(f"Rehearsed: {summary(witness, self._experience)}")
        if varying := [*self._bookkeeping.varying, *self._experiment.probe.varying]:
            say(f"These differ at every build, and must not influence training: {listing(varying)}.")
