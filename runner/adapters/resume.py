"""Decides whether a loop that is not ours may go on, and notes the witness by which its next resume will."""

import dataclasses
import time
from collections.abc import Callable, Container, Mapping
from typing import Any

import numpy as np

from runner.adapters.journal import arrays_in
from runner.adapters.settings import Settings
from runner.adapters.state import LoopState
from runner.fingerprint import messages
from runner.fingerprint.verdict import REPLAY, WITNESS, Difference, Fingerprint
from runner.fingerprint.witness import Witness, first_mismatch
from runner.interface.restoring import assign
from runner.interface.state import FOUND
from runner.storage.saved_run import Recovered, SavedRun
from runner.system.console import say
from runner.system.text import listing
from runner.training import verifying
from runner.training.request import Request
from runner.training.resume import Judged
from runner.training.stepping import WeightsWatch, mark, mark_of_actions
from runner.training.verifying import Proof, Trial
from runner.walk.baseline import PREFIX as UNSAVED

_ENOUGH_ROWS, _MAX_ROWS, _SECONDS = 250, 4096, 1.0
# One iteration may hold many updates, which amplify rounding. So only the rows just after another bit are judged.
_ROWS_JUDGED_AFTER_ROUNDING = 8
_NOTHING = [0, None]
_GRAPH = f"{UNSAVED}graph"
AS_PLAIN_DATA = "Keep it as plain data, such as a number in place of an iterator, or a list in place of a table."


class Recorder:
    """Notes the steps and the weights of the next iterations: as many as are `rows` long, or else about a second's."""

    def __init__(self, step: int, envs: int, weights: Callable[[], Mapping[str, np.ndarray]], rows: int = 0) -> None:
        self.witness = Witness(step, envs)
        self.is_done = False
        self._weights, self._rows, self._watch = weights, rows, WeightsWatch(weights())
        self._iterations, self._moved, self._began = 0, 0.0, time.monotonic()

    def so_far(self) -> dict[str, Any]:
        """As JSON values. It may be called from another thread."""
        return vars(dataclasses.replace(self.witness, rows=list(self.witness.rows)))

    def after_a_step(self, actions: Any, observations: Any, outcome: Any, episodes: int) -> None:
        if len(self.witness.rows) < _MAX_ROWS:
            taken = arrays_in(actions)
            row = {"actions": mark_of_actions(taken[0]) if len(taken) == 1 else mark(taken)}
            row |= {"observations": mark(arrays_in(observations)), "rewards": mark(arrays_in(outcome))}
            self.witness.rows.append(row)
            self.witness.episodes += episodes

    def after_an_iteration(self, *, has_envs: bool) -> None:
        witness, self._iterations = self.witness, self._iterations + 1
        if not has_envs:
            witness.rows.append(dict.fromkeys(("actions", "observations", "rewards"), _NOTHING))
        rows = len(witness.rows)
        is_enough = (witness.updates and rows >= _ENOUGH_ROWS) or time.monotonic() - self._began >= _SECONDS
        self.is_done = rows >= (self._rows or _MAX_ROWS) or (not self._rows and bool(rows and is_enough))
        if rows and "weights" not in witness.rows[-1] and (self.is_done or self._iterations.bit_count() == 1):
            witness.rows[-1] = row = witness.rows[-1] | self._watch.look(self._weights())
            witness.updates, self._moved = witness.updates + (row["moved"] != self._moved), row["moved"]


class OwnResume(Judged):
    """Call `restore`, and then `conclude` once the loop has played as many rows as the `witness` has."""

    def __init__(self, recovered: Recovered, fingerprint: Fingerprint, typed: Container[str], request: Request) -> None:
        saved, changed = recovered.checkpoint.record.fingerprint, recovered.state.get(FOUND, {}).get("changed", ())
        as_saved = {key: saved[key] for key in changed if key in saved and key not in typed}
        super().__init__(recovered, fingerprint._replace(values=fingerprint.values | as_saved), request)
        self._built_with = {key: value for key, value in saved.items() if key not in as_saved}
        self.witness = verifying.witness_of(recovered.checkpoint)
        self._proof = Proof.missing("the checkpoint has no witness")

    def restore(self, state: LoopState, settings: Settings, weights: Mapping[str, Any] | None) -> None:
        """`weights` are those that a pruned run may be given, if they are all that the user's code needs then."""
        recovered = self._recovered
        if self._is_pruned:
            if weights is None or not self.is_finished:
                self._add([Difference("state", "pruned", "needed", "fatal")])
                self.verdict = dataclasses.replace(self.verdict, unacceptable={"state": "it is gone"})
            elif not self.verdict.obstacles:
                assign(dict(weights), recovered.policy)
            return
        state.logs.set_state(recovered.state[FOUND]["logs"])
        if self.verdict.obstacles:
            return
        is_changed = bool(self.verdict.accepted_changes)
        if strays := state.restore_envs(recovered.state, when_needed=self.is_finished):
            self._notes = {"not_replayed": strays, "bits_may_differ_from_step": self.step}
            self._add(
                [Difference(REPLAY, "as played", "other results", "numerics" if self._rounds_otherwise else "meaning")]
            )
            self.witness, self._proof = None, Proof.missing("it cannot give the same bits")
        self._losses = state.restore(recovered.policy, recovered.state, keeps_constants=not is_changed)
        if not is_changed and (names := settings.restore_chance(self._built_with)):
            say(f"These were built with other values, and have their saved ones again: {listing(names, 3)}.")
        if not self.is_finished:
            self._add(verifying.lost_state(self._losses))

    @property
    def without_graph(self) -> list[Any]:
        return self._losses.without_graph

    def note_a_missed_graph(self) -> None:
        cause = "a backward pass needs a graph of gradients from before the save"
        self._add([Difference(_GRAPH, cause, None, "meaning")])

    def conclude(self, played: Witness | None) -> None:
        if self.witness and played and played.rows:
            is_changed, shown = bool(self.verdict.accepted_changes), self.witness
            mismatch = first_mismatch(shown, played, (), may_round=False)
            if mismatch and self.verdict.may_round:
                rows = (mismatch.step - shown.step) // shown.envs + _ROWS_JUDGED_AFTER_ROUNDING
                mismatch = first_mismatch(
                    shown, dataclasses.replace(played, rows=played.rows[:rows]), (), may_round=True
                )
            if mismatch and not is_changed:
                self._add([verifying.other_play(mismatch, self._losses, ())])
            shorter = played if len(played.rows) < len(shown.rows) else shown
            self._proof = Proof.of(shorter, Trial(mismatch), is_changed=is_changed)
        self.event = self._event()

    def refusal(self, run: SavedRun) -> str | None:
        verdict, keys = self.verdict, [each.key for each in self.verdict.obstacles]
        if not keys:
            return None
        lines = messages.causes(run, self._recovered.checkpoint, verdict)
        if _GRAPH in keys:
            lines.append("Let each iteration end with its backward pass, or compute the graph anew for it.")
        elif any(key.startswith(UNSAVED) for key in keys):
            lines.append(AS_PLAIN_DATA)
        if "seed" in keys:
            lines.append(f"To go on:  give it the seed {self._record.fingerprint['seed']}")
        if WITNESS in keys:
            lines.append(messages.FOR_WITNESS)
        if all(each.severity == "numerics" for each in verdict.obstacles):
            lines.append("To go on although results may round differently:  leave out strict=True")
        elif self._is_pruned:
            lines.append(f"It was pruned. Its weights are in {self._recovered.checkpoint}.")
        elif not verdict.unacceptable.keys() & keys:
            lines.append(f"To go on with the change, which is recorded:  pass accept={[*verdict.accepted, *keys]}")
        return "\n".join([*lines, "To start again:  use another base_dir, or move this one away"])
