"""Decides whether a saved run may go on: compares its fingerprint, restores it in memory, and plays its witness."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

from runner.envs.probe import NOT_REPEATABLE
from runner.fingerprint import messages
from runner.fingerprint.taking import with_usage_of
from runner.fingerprint.tasks import task_of
from runner.fingerprint.usage import MISSING, USAGE
from runner.fingerprint.verdict import (
    HELD_OUT_KEYS,
    REPLAY,
    WITNESS,
    Difference,
    Fingerprint,
    Severity,
    Verdict,
    accepted_attributes,
    is_accepted,
    judge,
)
from runner.storage.layout import Entry
from runner.storage.migration import attributes_left_out
from runner.storage.record import Bookkeeping, is_pruned
from runner.storage.saved_run import Recovered, SavedRun
from runner.system import stopping
from runner.system.console import say
from runner.system.errors import RunnerError, last_words
from runner.system.text import listing
from runner.training import verifying
from runner.training.changes import TASK_KEYS, ChangedData, apply_changes, expects_other_play
from runner.training.ending import how_it_ended
from runner.training.experiment import Experiment
from runner.training.initial_state import Start, restore, say_new_episodes
from runner.training.request import Request
from runner.training.second_process import NoOutcomeError
from runner.training.stepping import Player
from runner.training.verifying import Plays, Proof, Verifier
from runner.walk.putting_back import Losses

_ARITHMETIC_KEYS = ("cpu", "platform")
_SECONDS_TO_REPLAY_FOR_A_REFUSAL = 30.0


class Judged(Start):
    """A start from a saved run. Its `verdict` is that of the fingerprints at first. Nothing here writes."""

    verdict: Verdict
    fingerprint: Fingerprint

    def __init__(self, recovered: Recovered, fingerprint: Fingerprint, request: Request) -> None:
        self._recovered, self._request = recovered, request
        self._record = record = recovered.checkpoint.record
        saved, fingerprint = Bookkeeping.read(record.bookkeeping), with_usage_of(record, fingerprint)
        verdict = judge(Fingerprint.of(record), fingerprint, request.accept, request.strict)
        super().__init__(record.step, {}, saved, recovered, verdict, fingerprint=fingerprint)
        self._is_pruned, self._was_scored = is_pruned(record.history), saved.is_scored and not saved.evaluation_due
        self._patterns = [*request.accept, *accepted_attributes(record)]
        self._notes: dict[str, Any] = {}
        self._losses = Losses()
        self._proof = Proof.missing("it cannot give the same bits")

    def announce(self, run: SavedRun, *, dry_run: bool) -> None:
        step, verdict = self.step, self.verdict
        say(f"Resuming {run} at step {step:,}.\n{self._proof.in_words}")
        if accepted := verdict.accepted_changes:
            say(f"Accepted from step {step:,}, and recorded in the run's history:\n{messages.table(accepted)}")
        if numerics := verdict.of_class("numerics"):
            shown = messages.short_table(numerics)
            say(f"From step {step:,} the bits may differ from a run that never stopped:\n{shown}")

    def _add(self, differences: Iterable[Difference], *, is_expected: bool = False) -> None:
        new = list(differences)
        accepted = [each.key for each in new if is_expected or is_accepted(each.key, self._patterns)]
        self.verdict = dataclasses.replace(
            self.verdict, differences=[*new, *self.verdict.differences], accepted=[*self.verdict.accepted, *accepted]
        )

    def _event(self) -> dict[str, Any]:
        verdict, recovered = self.verdict, self._recovered
        event: dict[str, Any] = {"event": "resume", "differences": [each.as_json() for each in verdict.differences]}
        event["witness"] = self._proof.event
        if accepted := verdict.accepted_changes:
            event["accepted"] = [each.key for each in accepted]
        if verdict.of_class("numerics"):
            event["bits_may_differ_from_step"] = self.step
        if recovered.damaged:
            event["damaged"] = [path.name for path in recovered.damaged]
        if verdict.differences:  # Tells under which of the two configs the evaluation of this very step is played.
            event["was_scored"] = self._was_scored
        return event | self._notes | recovered.notes

    @property
    def _rounds_otherwise(self) -> bool:
        """In a simulator, one bit of other rounding soon becomes another episode."""
        return any(each.key in _ARITHMETIC_KEYS for each in self.verdict.of_class("numerics"))


class Resume(Judged):
    """That of an experiment. `restore_and_verify` adds to the verdict."""

    def __init__(self, recovered: Recovered, experiment: Experiment, request: Request) -> None:
        super().__init__(recovered, experiment.fingerprint, request)
        self._experiment = experiment
        record, saved, goal = self._record, self.bookkeeping, experiment.goal
        self.is_finished = saved.is_trained(self.step, goal) if self._is_pruned else saved.is_finished(self.step, goal)
        self.bookkeeping = saved.going_on(self.step, goal)
        if not self.verdict.of_class("fatal"):
            accepted = [each for each in self.verdict.differences if each.key in self.verdict.accepted]
            self._cannot_take_effect(apply_changes(record, recovered.state, experiment, accepted))
        self._verifier = Verifier(recovered.checkpoint, experiment, self.bookkeeping.unrepeatable)

    def restore_and_verify(self, loop: Callable[[], Plays] | None) -> None:
        """Without a loop, the witness is played in a second process, and the experiment stays at the saved step."""
        if self.is_finished or self._is_pruned:
            return
        missing = [each for each in self.verdict.obstacles if each.current == MISSING and each.key.startswith("data.")]
        if obstacles := [each for each in self.verdict.obstacles if each not in missing]:
            if all(each.key.startswith("source.") and each.severity == "meaning" for each in obstacles):
                verdict = self.verdict  # Trying the edit adds to it.
                self.verdict = dataclasses.replace(verdict, note=self._try_the_edit())
            return
        try:
            if not self.verdict.accepted_changes:  # Such a change may well give other numbers.
                is_other = any(each.key in ("device", "cores") for each in self.verdict.differences)
                self._add(self._changed_data.differences(is_other_hardware=is_other))
            if self._has_only(missing):
                self._restore()
            if self._has_only(missing) and not self._notes and not self._request.debug:
                self._verify(self._player_in_memory if self._request.dry_run else loop)
        except Exception:
            if not self._look_again_for(missing):
                raise
        self._look_again_for(missing)
        self.event = self._event()

    def refusal(self, run: SavedRun) -> str | None:
        if self.verdict.obstacles:
            return messages.refusal(run, self._recovered.checkpoint, self.verdict, self._experiment.config)
        if self._is_pruned and not self.is_finished:
            steps = self._experiment.run.steps
            self._add([Difference("state", "pruned", f"needed to reach step {steps:,}", "fatal")])
            self._cannot_take_effect({"state": "it is gone"})
            return messages.refusal_of_pruned(run, self._record, steps)
        return None

    def announce(self, run: SavedRun, *, dry_run: bool) -> None:
        step, verdict = self.step, self.verdict
        if self.is_finished:
            how = ", and pruned." if self._is_pruned else how_it_ended(step, self.bookkeeping, self._experiment.goal)
            say(f"{run} is finished, at step {step:,}{how}")
            if any(each.key in HELD_OUT_KEYS or "/Evaluation." in each.key for each in verdict.differences):
                say("Nothing was evaluated. To score its policy there, use `eval` with --env or --gin_bindings.")
        elif dry_run:
            say(f"Would resume {run} at step {step:,}.\n{messages.table(verdict.differences)}".strip())
            say(self._proof.in_words)
        else:
            super().announce(run, dry_run=False)
            say_new_episodes(self._notes, is_batch=self._experiment.envs.is_batch)

    def supersedes(self, policy: Entry) -> bool:
        goes_another_way = "accepted" in self.event or "bits_may_differ_from_step" in self.event
        return (policy.step > self.step and goes_another_way) or (policy.kind == "best" and self._is_other_task)

    def _player_in_memory(self) -> Player:
        """For a run that will not train."""
        return Player(self._experiment, self.step)

    @property
    def _is_other_task(self) -> bool:
        fingerprints = Fingerprint.of(self._record), self.fingerprint
        then, now = (task_of("eval", each.values, each.customized).wrappers for each in fingerprints)
        return (
            then != now
            or any(each.key.startswith(TASK_KEYS) for each in self.verdict.accepted_changes)
            or any(each.key in HELD_OUT_KEYS for each in self.verdict.differences)
        )

    @property
    def _is_repeatable(self) -> bool:
        return NOT_REPEATABLE not in (self._record.fingerprint["env.probe"], self._experiment.probe.behaviour)

    def _has_only(self, obstacles: list[Difference]) -> bool:
        return all(each in obstacles for each in self.verdict.obstacles)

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
    def _changed_data(self) -> ChangedData:
        return ChangedData(self._recovered, self._experiment, self.bookkeeping, self.verdict.may_round)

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
            severity: Severity = "meaning" if self._is_repeatable and not self._rounds_otherwise else "numerics"
            other = "given up" if self._experiment.envs.gave_up_replay else "other results"
            self._add(
                [Difference(REPLAY, "as played", other, severity)], is_expected=is_expected and self._is_repeatable
            )
        self._add(verifying.lost_state(self._losses))
        if verdict.accepted_changes and (overwritten := self._changed_data.edited_among(self._losses.overwritten)):
            why = f"it only sets the initial value of {overwritten[0]}, which the checkpoint overwrites"
            self._cannot_take_effect(dict.fromkeys((each.key for each in verdict.accepted_changes), why))

    def _verify(self, player: Callable[[], Plays] | None) -> None:
        is_changed = bool(self.verdict.accepted_changes)
        try:
            if self._verifier.witness is None:
                raise NoOutcomeError("the checkpoint has no witness")
            trial = self._verifier.try_it(player, may_round=self.verdict.may_round, is_changed=is_changed)
        except NoOutcomeError as cause:
            self._proof = Proof.missing(str(cause))
            return
        # An exception is the resume's doing only if something was not restored.
        is_blamed = not trial.error or (self._losses.suspects and not isinstance(trial.error, RunnerError))
        if not is_changed and (cause_of_it := trial.mismatch or (is_blamed and trial.failure)):
            varying = [*self.bookkeeping.varying, *self._experiment.probe.varying]
            difference = verifying.other_play(cause_of_it, self._losses, varying)
            self._add([difference if self._is_repeatable else dataclasses.replace(difference, severity="numerics")])
            harmless = [each.key for each in self.verdict.of_class("harmless") if each.key.startswith("config.")]
            if harmless and self._changed_data.follows_the_config:
                note = f"The agent or the environment has read {listing(harmless)}, which has changed."
                self.verdict = dataclasses.replace(self.verdict, note=note)
        if trial.error and not any(each.key == WITNESS for each in self.verdict.obstacles):
            raise trial.error
        self._proof = Proof.of(self._verifier.witness, trial, is_changed=is_changed)

    def _try_the_edit(self) -> str:
        """For the refusal: whether the edited code still gives the same bits."""
        if self._verifier.witness is None:
            return "The edit was not tried, since the checkpoint has no witness."
        try:
            self._restore(_SECONDS_TO_REPLAY_FOR_A_REFUSAL)
        except Exception as error:
            return f"With the edit, restoring the run fails with {last_words(error)}"
        if self._experiment.envs.gave_up_replay:
            return "The edit was not tried on the witness, since replaying the environments would take long."
        if self._notes:
            return "With the edit, the run gives other bits: the saved actions give other observations or rewards."
        mismatch, failure, _ = self._verifier.try_it(self._player_in_memory, may_round=False)
        if mismatch or failure:
            return f"With the edit, the witness gives other bits: {mismatch.in_words() if mismatch else failure}."
        steps = self._verifier.witness.in_words()
        return f"With the edit, the witness still gave the same bits for {steps}. It may matter later."
