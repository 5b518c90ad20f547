"""Rehearses a resume early in a run, so that nobody learns days later that it cannot be resumed."""

import time
from collections.abc import Callable, Sequence

from runner.fingerprint import messages
from runner.fingerprint.verdict import is_accepted
from runner.interface.state import State
from runner.storage.checkpoint.bookkeeping import Bookkeeping
from runner.system.console import say
from runner.system.errors import RefusedError
from runner.system.text import listing
from runner.training import rehearsal
from runner.training.experiment import Experiment
from runner.training.rehearsal import Rehearsal
from runner.training.second_process import NoOutcomeError
from runner.training.witnessing import Player

# A run that ends sooner is quicker to repeat than to rehearse.
_STEPS_BEFORE, _SECONDS_BEFORE = 2000, 5.0
# It waits this long for a first update and a first episode's end, and is held again when they have come.
_SECONDS_TO_WAIT = 120.0


class EarlyWarning:
    """Call `after_a_step` after each. `accept` is as in `Request`."""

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
            self._experience = rehearsal.experience_of(self._bookkeeping)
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
        names = rehearsal.unsavable_in(state)
        new = [name for name in names if self._unsavable is not None and name not in self._unsavable]
        if new and self._bookkeeping.rehearsed is not None:
            say(f"{listing(new)} has changed and cannot be saved. Unless set_state covers it, a resume is refused.")
        self._unsavable = {*(self._unsavable or ()), *names}

    def close(self) -> None:
        if self._rehearsal:
            self._player.drop(self._rehearsal.recorder)
            self._rehearsal.close()

    def _is_due(self) -> bool:
        experience = rehearsal.experience_of(self._bookkeeping)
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
        say(f"Rehearsed: {rehearsal.summary(witness, self._experience)}")
        if varying := [*self._bookkeeping.varying, *self._experiment.probe.varying]:
            say(f"These differ at every build, and must not influence training: {listing(varying)}.")
