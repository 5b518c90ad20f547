"""Turns what a restored run did into differences. A resume, a rehearsal and `check` all judge by it."""

from collections.abc import Callable, Iterable

from runner.fingerprint.verdict import WITNESS, Difference
from runner.fingerprint.witness import Mismatch, Witness, first_mismatch, unequal_logged
from runner.system.text import listing
from runner.training.second_process import NoOutcomeError, Outcome
from runner.walk.baseline import PREFIX as UNSAVED
from runner.walk.putting_back import Losses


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
