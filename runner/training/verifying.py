"""Plays a checkpoint's witness from the restored state, and says how that went."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from runner.fingerprint.witness import Mismatch, Witness
from runner.storage import witnesses
from runner.storage.checkpoint.files import Checkpoint
from runner.system.errors import last_words
from runner.training import proving
from runner.training.experiment import Experiment
from runner.training.second_process import Outcome, run_second_process
from runner.training.witnessing import Length, Recorder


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
    def missing(cls, why: str) -> "Proof":
        return cls({"outcome": "not compared"}, f"The resume was not compared with the run's first try: {why}.")


class Verifier:
    """`unrepeatable` is as in `Bookkeeping`. `witness` is None if the checkpoint has none."""

    def __init__(self, checkpoint: Checkpoint, experiment: Experiment, unrepeatable: list[str]) -> None:
        saved = witnesses.read(checkpoint)
        self.witness = Witness(**saved) if saved else None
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
        mismatch = played and proving.compare(self.witness, played, self._unrepeatable, again, may_round=may_round)
        return Trial(mismatch or None, failure, error)

    def proof(self, trial: Trial, *, is_changed: bool) -> Proof:
        assert self.witness
        steps, mismatch = f"the next {self.witness.in_words()},", trial.mismatch
        if mismatch and mismatch.is_rounding:
            outcome, words = "rounded", f"But for rounding, {steps} gave what they first did."
        elif mismatch or trial.failure:
            outcome, words = "differs", "The next steps differ from those that the run first took."
        elif is_changed:
            outcome, words = "same so far", f"With the change, {steps} gave the same bits."
        else:
            outcome, words = "verified", f"The resume was verified: {steps} gave the same bits."
        event = {"outcome": outcome, **self.witness.coverage} | ({"step": mismatch.step} if mismatch else {})
        return Proof(event, words)

    def _play_elsewhere(self, *, moves_clock: bool = False) -> Outcome:
        assert self.witness
        return run_second_process(
            self._experiment, self._checkpoint.path, len(self.witness.rows), moves_clock=moves_clock
        )
