"""Plays a checkpoint's witness from the restored state, and turns what it gives into differences.

A resume, a rehearsal and `check` all judge by it.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from runner.fingerprint.verdict import WITNESS, Difference
from runner.fingerprint.witness import Mismatch, Witness, first_mismatch, unequal_logged
from runner.storage.checkpoint import Checkpoint
from runner.storage.saved_run import SavedRun
from runner.system.errors import last_words
from runner.system.text import listing
from runner.training.experiment import Experiment
from runner.training.second_process import NoOutcomeError, Outcome, run_second_process
from runner.training.stepping import Length, Recorder
from runner.walk.baseline import PREFIX as UNSAVED
from runner.walk.putting_back import Losses


class Plays(Protocol):
    """A `Player`, or the run's own `Loop`."""

    def record(self, length: Length) -> Recorder: ...

    def play(self, recorder: Recorder) -> object: ...


class Trial(NamedTuple):
    """`failure` is the exception that ended it early, in words, and `error` the exception if it was raised here."""

    mismatch: Mismatch | None
    failure: str = ""
    error: Exception | None = None


class Proof(NamedTuple):
    """What the history and the user are told."""

    event: dict[str, Any]
    in_words: str

    @classmethod
    def of(cls, witness: Witness, trial: Trial, *, is_changed: bool) -> "Proof":
        steps, mismatch = f"the next {witness.in_words()},", trial.mismatch
        if mismatch and mismatch.is_rounding:
            outcome, words = "rounded", f"But for rounding, {steps} gave what they first did."
        elif mismatch or trial.failure:
            outcome, words = "differs", "The next steps differ from those that the run first took."
        elif is_changed:
            outcome, words = "same so far", f"With the change, {steps} gave the same bits."
        else:
            outcome, words = "verified", f"The resume was verified: {steps} gave the same bits."
        event = {"outcome": outcome, **witness.coverage} | ({"step": mismatch.step} if mismatch else {})
        return cls(event, words)

    @classmethod
    def missing(cls, why: str) -> "Proof":
        return cls({"outcome": "not compared"}, f"The resume was not compared with the run's first try: {why}.")


def witness_of(checkpoint: Checkpoint) -> Witness | None:
    saved = SavedRun.around(checkpoint).witness_of(checkpoint)
    return Witness(**saved) if saved else None


class Verifier:
    """`unrepeatable` is as in `Bookkeeping`. `witness` is None if the checkpoint has none."""

    def __init__(self, checkpoint: Checkpoint, experiment: Experiment, unrepeatable: list[str]) -> None:
        self.witness = witness_of(checkpoint)
        self._checkpoint, self._experiment, self._unrepeatable = checkpoint, experiment, unrepeatable

    def try_it(self, player: Callable[[], Plays] | None, *, may_round: bool, is_changed: bool = False) -> Trial:
        """Without a player it uses a second process, and may raise NoOutcomeError.

        If the run `is_changed` on purpose, nothing is learned from how it differs.
        """
        assert self.witness
        failure, error = "", None
        if player:
            plays = player()
            recorder = plays.record(Length(least=len(self.witness.rows)))
            try:
                plays.play(recorder)
            except Exception as raised:
                failure, error = last_words(raised), raised
            played: Witness | None = recorder.witness
        else:
            outcome = self._play_elsewhere()
            played, failure = outcome.played, outcome.failure
        again = None if is_changed else self._play_elsewhere
        mismatch = played and compare(self.witness, played, self._unrepeatable, again, may_round=may_round)
        return Trial(mismatch or None, failure, error)

    def _play_elsewhere(self, *, moves_clock: bool = False) -> Outcome:
        assert self.witness
        return run_second_process(
            self._experiment, self._checkpoint.path, len(self.witness.rows), moves_clock=moves_clock
        )


def lost_state(losses: Losses) -> list[Difference]:
    return [Difference(UNSAVED + name, why, None, "meaning") for name, why in losses.lost.items()]


def compare(
    witness: Witness,
    played: Witness,
    unrepeatable: list[str],
    play_again: Callable[..., Outcome] | None,
    *,
    may_round: bool,
) -> Mismatch | None:
    """A logged value may come from the clock. That shows when a resume with its clock moved gives yet another.

    Args:
        unrepeatable: The names of such values, to which it adds.
    """
    mismatch = first_mismatch(witness, played, unrepeatable, may_round=may_round)
    if mismatch is None or mismatch.logged is None or mismatch.is_rounding or play_again is None:
        return mismatch
    try:
        again = play_again(moves_clock=True).played
    except NoOutcomeError:  # Then the actions and the weights must speak for the run.
        again = witness
    unrepeatable += [name for name in unequal_logged(played, again or played) if name not in unrepeatable]
    return first_mismatch(witness, played, unrepeatable, may_round=may_round)


def other_play(cause: Mismatch | str, losses: Losses, varying: Iterable[str]) -> Difference:
    """`cause` may be an exception in words. The attributes that may be to blame are named."""
    text = cause.in_words() if isinstance(cause, Mismatch) else f"playing on fails with {cause}"
    suspects = losses.suspects | dict.fromkeys(varying, "it differs at every build")
    if suspects:
        text += f". Not restored: {listing((f'{name} ({what})' for name, what in suspects.items()), 4)}"
    is_rounding = isinstance(cause, Mismatch) and cause.is_rounding
    return Difference(WITNESS, "as first played", text, "numerics" if is_rounding else "meaning")
