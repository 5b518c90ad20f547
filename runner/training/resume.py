"""Decides whether a saved run may go on: compares its fingerprint, restores it in memory, and plays its witness."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

from runner.envs.probe import NOT_REPEATABLE
from runner.fingerprint import messages
from runner.fingerprint.usage import MISSING, USAGE
from runner.fingerprint.verdict import (
    HELD_OUT_KEYS,
    REPLAY,
    WITNESS,
    Difference,
    Fingerprint,
    Severity,
    accepted_attributes,
    is_accepted,
    judge,
)
from runner.fingerprint.witness import Witness
from runner.storage import witnesses
from runner.storage.checkpoint.bookkeeping import Bookkeeping
from runner.storage.checkpoint.catalog import Entry
from runner.storage.checkpoint.migration import attributes_left_out
from runner.storage.checkpoint.recovery import Recovered
from runner.system import stopping
from runner.system.console import say
from runner.system.errors import RunnerError
from runner.training import proving
from runner.training.accepted_changes import TASK_KEYS, apply_changes, expects_other_play
from runner.training.experiment import Experiment
from runner.training.initial_state import Start, held_at_the_save, restore, say_new_episodes
from runner.training.request import Request
from runner.training.second_process import NoOutcomeError, Outcome, run_second_process
from runner.training.witnessing import Length, Player
from runner.walk.held import differing
from runner.walk.losses import Losses

_ARITHMETIC_KEYS = ("cpu", "platform")
_SECONDS_TO_REPLAY_FOR_A_REFUSAL = 30.0

# Plays at least this many rows from the restored state. It is given a function to call with its witness at once, as
# that shows how far it came if it raises.
Play = Callable[[int, Callable[[Witness], None]], None]


class Resume:
    """`verdict` is that of the fingerprints at first, and `restore_and_verify` adds to it. Nothing here writes."""

    def __init__(
        self, recovered: Recovered, experiment: Experiment, fingerprint: Fingerprint, request: Request
    ) -> None:
        self._recovered, self._experiment, self._request = recovered, experiment, request
        self._record = record = recovered.checkpoint.record
        self.bookkeeping = Bookkeeping.read(record.bookkeeping)
        self.verdict = judge(Fingerprint.of(record), fingerprint, request.accept, request.strict)
        if not self.verdict.of_class("fatal"):
            accepted = [each for each in self.verdict.differences if each.key in self.verdict.accepted]
            self._cannot_take_effect(apply_changes(record, recovered.state, experiment, accepted))
        self._patterns = [*request.accept, *accepted_attributes(record)]
        self._notes: dict[str, Any] = {}
        self._losses = Losses()
        self._proof: dict[str, Any] = {"outcome": "not compared"}
        self.proof_in_words = ""
        saved = witnesses.read(recovered.checkpoint)
        self._witness = Witness(**saved) if saved and saved["rows"] else None

    def restore_and_verify(self, play: Play | None) -> None:
        """Without `play`, the witness is played in a second process, and the experiment stays at the saved step."""
        missing = [each for each in self.verdict.obstacles if each.current == MISSING and each.key.startswith("data.")]
        if obstacles := [each for each in self.verdict.obstacles if each not in missing]:
            if all(each.key.startswith("source.") and each.severity == "meaning" for each in obstacles):
                self._try_the_edit()
            return
        try:
            self._compare_held()
            if self._has_only(missing):
                self._restore()
            if self._has_only(missing):
                self._verify(play)
        except Exception:
            if not self._look_again_for(missing):
                raise
        self._look_again_for(missing)

    def play_in_memory(self, rows: int, show: Callable[[Witness], None]) -> None:
        """A `Play` for a run that will not train."""
        player = Player(self._experiment, self._record.step)
        recorder = player.record(Length(least=rows))
        show(recorder.witness)
        player.play(recorder)

    @property
    def start(self) -> Start:
        verdict, recovered, step = self.verdict, self._recovered, self._record.step
        event: dict[str, Any] = {"event": "resume", "differences": [each.as_json() for each in verdict.differences]}
        event["witness"] = self._proof
        if accepted := verdict.accepted_changes:
            event["accepted"] = [each.key for each in accepted]
        if verdict.of_class("numerics"):
            event["bits_may_differ_from_step"] = step
        if recovered.damaged:
            event["damaged"] = [path.name for path in recovered.damaged]
        event |= self._notes | recovered.notes
        is_other_task = any(each.key.startswith(TASK_KEYS) for each in accepted)
        is_other_task |= any(each.key in HELD_OUT_KEYS for each in verdict.differences)
        goes_another_way = bool(accepted) or "bits_may_differ_from_step" in event

        def supersedes(policy: Entry) -> bool:
            return (policy.step > step and goes_another_way) or (policy.kind == "best" and is_other_task)

        return Start(step, event, recovered.checkpoint, list(recovered.damaged), supersedes)

    def say_outcome(self) -> None:
        step = self._record.step
        say(self.proof_in_words)
        if accepted := self.verdict.accepted_changes:
            say(f"Accepted from step {step:,}, and recorded in the run's history:\n{messages.table(accepted)}")
        if numerics := self.verdict.of_class("numerics"):
            shown = messages.short_table(numerics)
            say(f"From step {step:,} the bits may differ from a run that never stopped:\n{shown}")
        say_new_episodes(self._notes)

    @property
    def _is_repeatable(self) -> bool:
        return NOT_REPEATABLE not in (self._record.fingerprint["env.probe"], self._experiment.probe.behaviour)

    def _has_only(self, obstacles: list[Difference]) -> bool:
        return all(each in obstacles for each in self.verdict.obstacles)

    def _add(self, differences: Iterable[Difference], *, is_expected: bool = False) -> None:
        new = list(differences)
        accepted = [each.key for each in new if is_expected or is_accepted(each.key, self._patterns)]
        self.verdict = dataclasses.replace(
            self.verdict, differences=[*new, *self.verdict.differences], accepted=[*self.verdict.accepted, *accepted]
        )

    def _cannot_take_effect(self, reasons: dict[str, str]) -> None:
        self.verdict = dataclasses.replace(self.verdict, unacceptable=self.verdict.unacceptable | reasons)

    def _look_again_for(self, missing: list[Difference]) -> bool:
        """A cache that the run has made again with the same content is no difference. Returns whether any is left."""
        now = USAGE.look_up({each.key: each.saved for each in missing}) if missing else {}
        left = {
            each.key: dataclasses.replace(each, current=now[each.key])
            for each in missing
            if now[each.key] != each.saved
        }
        differences = (left.get(each.key) if each.key in now else each for each in self.verdict.differences)
        self.verdict = dataclasses.replace(self.verdict, differences=list(filter(None, differences)))
        return bool(left)

    @functools.cached_property
    def _changed_numbers(self) -> list[str]:
        """The names under which the newly built agent and environment hold other numbers than those of the save did."""
        saved = held_at_the_save(self._recovered.state)
        names = differing(saved, self._experiment.held, may_round=self.verdict.may_round)
        return [name for name in names if name not in self.bookkeeping.varying]

    @functools.cached_property
    def _changed_data(self) -> list[str]:
        """Without those that follow from the config, and those that differ at every build, as the time does."""
        if not self._changed_numbers:
            return []
        try:
            again = run_second_process(self._experiment, config=self._record.config).held
        except NoOutcomeError:
            return self._changed_numbers
        saved, unlike_ours = held_at_the_save(self._recovered.state), differing(again, self._experiment.held)
        unlike_saved = differing(again, saved, may_round=self.verdict.may_round)
        varying = [name for name in self._changed_numbers if name in unlike_ours and name in unlike_saved]
        self.bookkeeping.varying = sorted({*self.bookkeeping.varying, *varying})
        return [name for name in self._changed_numbers if name not in unlike_ours]

    def _compare_held(self) -> None:
        if not self.verdict.accepted_changes:  # An accepted change may well give other numbers.
            saved, here = held_at_the_save(self._recovered.state), self._experiment.held
            self._add(
                Difference(f"data.{name}", "".join(saved[name][:2]), "".join(here[name][:2]), "meaning")
                for name in self._changed_data
            )

    def _restore(self, patience: float = math.inf) -> None:
        recovered, verdict = self._recovered, self.verdict
        accepts_replay = is_accepted(REPLAY, self._request.accept)
        is_expected = expects_other_play(self._record, verdict.accepted)
        restored = restore(
            self._experiment,
            recovered.policy,
            recovered.state,
            may_differ=accepts_replay or is_expected,
            # Otherwise a replay that outlasts --max_time would leave no way on.
            patience=stopping.seconds_left() / 2 if accepts_replay else patience,
            keeps_constants=not verdict.accepted_changes,
        )
        self._notes, self._losses = restored
        self._losses.lost |= attributes_left_out(self._record, self._experiment.agent)
        if self._notes:
            # In a simulator, one bit of other rounding soon becomes another episode.
            rounds_otherwise = any(each.key in _ARITHMETIC_KEYS for each in verdict.of_class("numerics"))
            severity: Severity = "meaning" if self._is_repeatable and not rounds_otherwise else "numerics"
            other = "given up" if self._experiment.envs.gave_up_replay else "other results"
            self._add(
                [Difference(REPLAY, "as played", other, severity)], is_expected=is_expected and self._is_repeatable
            )
        self._add(proving.lost_state(self._losses))
        if verdict.accepted_changes and (overwritten := self._overwritten_edits()):
            why = f"it only sets the initial value of {overwritten[0]}, which the checkpoint overwrites"
            self._cannot_take_effect(dict.fromkeys((each.key for each in verdict.accepted_changes), why))

    def _overwritten_edits(self) -> list[str]:
        def among(names: Iterable[str]) -> list[str]:
            starts = tuple(f"{name}{end}" for name in names for end in ".[")
            return [name for name in self._losses.overwritten if f"{name}.".startswith(starts)]

        if not among(self._changed_numbers):
            return []
        _ = self._changed_data  # Finds those that differ at every build.
        return among(name for name in self._changed_numbers if name not in self.bookkeeping.varying)

    def _verify(self, play: Play | None) -> None:
        witness, shown, failure = self._witness, list[Witness](), ""
        if self._request.debug or self._notes or witness is None:
            why = "the checkpoint has no witness" if witness is None else "it cannot give the same bits"
            self.proof_in_words = f"The resume was not compared with the run as it first went on, since {why}."
            return
        is_expected = bool(self.verdict.accepted_changes)
        again = functools.partial(
            run_second_process, self._experiment, self._recovered.checkpoint.path, len(witness.rows)
        )
        error: Exception | None = None
        try:
            if play:
                play(len(witness.rows), shown.append)
            else:
                outcome = again()
                shown, failure = [outcome.played or Witness(0, 0)], outcome.failure
        except NoOutcomeError as cause:
            self.proof_in_words = f"The resume was not compared in a second process: {cause}"
            return
        except Exception as raised:
            error, failure = raised, f"{type(raised).__name__}: {raised}".splitlines()[0]

        def no_second_opinion() -> Outcome:
            raise NoOutcomeError

        mismatch = shown and proving.compare(
            witness,
            shown[0],
            list(self.bookkeeping.unrepeatable) if is_expected else self.bookkeeping.unrepeatable,
            no_second_opinion if is_expected else again,
            may_round=self.verdict.may_round,
        )
        if not is_expected and (mismatch or (failure and (self._losses.suspects or not error))):
            difference = proving.other_play(mismatch or failure, self._suspects)
            self._add([difference if self._is_repeatable else dataclasses.replace(difference, severity="numerics")])
        if error and not any(each.key == WITNESS for each in self.verdict.obstacles):
            raise error
        self._note_proof(witness, mismatch or None, bool(failure))

    @property
    def _suspects(self) -> dict[str, str]:
        varying = dict.fromkeys(
            [*self.bookkeeping.varying, *self._experiment.probe.varying], "it differs at every build"
        )
        return self._losses.suspects | varying

    def _note_proof(self, witness: Witness, mismatch: Any, has_failed: bool) -> None:
        if mismatch and mismatch.is_rounding:
            outcome, words = "rounded", f"The next {witness.in_words()}, agree with the first time but for rounding."
        elif mismatch or has_failed:
            outcome, words = "differs", "The next steps differ from those that the run first took."
        elif self.verdict.accepted_changes:
            outcome, words = "same so far", f"With the change, the next {witness.in_words()}, gave the same bits."
        else:
            outcome, words = "verified", f"The resume was verified: the next {witness.in_words()}, gave the same bits."
        self._proof = {"outcome": outcome, **witness.coverage} | ({"step": mismatch.step} if mismatch else {})
        self.proof_in_words = words

    def _try_the_edit(self) -> None:
        """Notes, for the refusal, whether the edited code still gives the same bits."""
        verdict, witness, note = (
            self.verdict,
            self._witness,
            "The edit was not tried, since the checkpoint has no witness.",
        )
        if witness:
            shown: list[Witness] = []
            try:
                self._restore(_SECONDS_TO_REPLAY_FOR_A_REFUSAL)
                if not self._notes:
                    self.play_in_memory(len(witness.rows), shown.append)
                note = self._note_on_edit(witness, shown)
            except Exception as error:
                cause = error.summary if isinstance(error, RunnerError) else f"{type(error).__name__}: {error}"
                note = f"With the edit, playing the witness fails with {cause.splitlines()[0]}"
        self.verdict = dataclasses.replace(verdict, note=note)

    def _note_on_edit(self, witness: Witness, shown: list[Witness]) -> str:
        if self._experiment.envs.gave_up_replay:
            return "The edit was not tried on the witness, since replaying the environments would take long."
        if not shown:
            return "With the edit, the run gives other bits: the saved actions give other observations or rewards."
        with contextlib.suppress(NoOutcomeError):
            again = functools.partial(
                run_second_process, self._experiment, self._recovered.checkpoint.path, len(witness.rows)
            )
            if mismatch := proving.compare(witness, shown[0], self.bookkeeping.unrepeatable, again, may_round=False):
                return f"With the edit, the witness gives other bits: {mismatch.in_words()}."
        return f"With the edit, the witness still gave the same bits for {witness.in_words()}. It may matter later."
