"""Starts a new run from another run's checkpoint, with all of its state that still fits."""

import contextlib
import dataclasses
import hashlib
import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from runner.config.values import Config
from runner.envs.lookup import with_rules_of
from runner.fingerprint import messages
from runner.fingerprint.taking import with_usage_of
from runner.fingerprint.verdict import Fingerprint, Verdict, judge
from runner.interface.packing import as_saved
from runner.interface.state import (
    NodeCopy,
    Place,
    State,
    TensorCopy,
    TupleCopy,
    as_array,
    is_tensor,
    layout,
    name_of,
    walk,
)
from runner.storage.checkpoint import Checkpoint, SavedPolicy
from runner.storage.finding import holds_run, is_within, open_checkpoint, read_checkpoint
from runner.storage.layout import Location
from runner.storage.record import Record
from runner.storage.saved_run import SavedRun
from runner.system.console import say
from runner.system.errors import RefusedError, UsageError, require
from runner.system.text import listing
from runner.training.agent import load_weights, weights_of
from runner.training.changes import apply_changes, expects_other_play
from runner.training.experiment import Experiment
from runner.training.initial_state import Origin, Start, begin, restore, say_new_episodes
from runner.training.request import Request


@dataclasses.dataclass(frozen=True)
class Fork(Origin):
    path: Location
    step: int | str | None
    weights_only: bool
    base_dir: Path
    # What `path` is relative to, as the environment may change the working folder.
    working_folder: Path = dataclasses.field(default_factory=Path.cwd)

    def parent(self) -> Checkpoint:
        return open_checkpoint(self.path, self.step)

    @property
    def _parent_place(self) -> str:
        """Tells later whether a PATH that is gone was this one. It is a hash, as a run holds no paths."""
        path, run = (self.working_folder / each for each in (self.path.path, self.base_dir))
        name = str(self.path) if self.path.stand_in else os.path.relpath(path, run)
        return hashlib.sha256(os.fsencode(name)).hexdigest()[:16]

    def config(self, request: Request, run: SavedRun) -> Config:
        if not request.fresh and holds_run(run):  # The parent may be gone by now.
            return super().config(request, run)
        if not request.files:
            return request.config_from(self.parent())
        given = request.given_config()
        return given if self.weights_only else with_rules_of(self.parent().record.fingerprint, given)

    def require_made(self, run: SavedRun, record: Record) -> None:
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
            is_pinned = isinstance(self.step, int) or is_within(self.path.path, parent.path)
            is_this_fork = is_this_fork and origin["parent_run"] == parent.record.run
            is_this_fork = is_this_fork and (not is_pinned or origin["parent_step"] == parent.record.step)
        require(is_this_fork, f"{run} already holds a run that is not this fork. Use another --base_dir, or --fresh.")
        say(f"{run} was forked from step {origin['parent_step']:,} already.")

    def start(self, experiment: Experiment) -> Start:
        fingerprint = experiment.fingerprint
        with contextlib.chdir(self.working_folder):
            parent, (policy, statistics, _), state = read_checkpoint(self.path, self.step, self._read)
        verdict = judge(Fingerprint.of(parent.record), with_usage_of(parent.record, fingerprint))
        changes = [each for each in verdict.of_class("fatal", "meaning") if not each.key.startswith("state.")]
        say(f"Forking {parent}" + (f", with these changes:\n{messages.table(changes)}" if changes else "."))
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
            _transfer_weights(policy, experiment, *meanings)
            experiment.agent.adopt_policy()
            return Start(begin(experiment, statistics).step, event)
        return Start(
            parent.record.step,
            event | _transfer_state(parent.record, policy, state | {"statistics": statistics}, experiment, verdict),
        )

    def _read(self, parent: Checkpoint) -> tuple[Checkpoint, SavedPolicy, State | None]:
        require(
            self.weights_only or parent.is_whole,
            f"{parent} holds the policy alone, with no replay or optimizer. Add --weights_only.",
        )
        return parent, parent.read_saved_policy(), None if self.weights_only else parent.read_state()


def _transfer_state(
    record: Record, policy: Mapping[str, np.ndarray], state: State, experiment: Experiment, verdict: Verdict
) -> dict[str, Any]:
    """Restores every leaf that still fits. The others keep the value of a newly built agent.

    `state` also has the wrappers' `statistics`.
    """
    if misfits := [each for each in verdict.of_class("fatal") if each.key.startswith("env.")]:
        raise RefusedError(
            f"The saved replay does not fit this environment.\n{messages.table(misfits)}\n"
            "To keep the layers that still fit:  add --weights_only"
        )
    changed = {each.key: each for each in verdict.differences}
    renewed = [key.removeprefix("state.") for key in changed if key.startswith("state.")]
    if not renewed:  # A new shape shifts all random initial values, so comparing new agents would show nothing.
        for key, why in apply_changes(record, state, experiment, verdict.differences).items():
            say(f"{key} may have no effect on the fork: {why}.")

    emptied: list[str] = []
    has_new_weights = any(name.startswith("policy.") for name in renewed)

    def merge(new: Any, saved: Any, place: Place) -> Any:
        if isinstance(new, list) and isinstance(saved, list) and new:
            merged = merge(dict(enumerate(new)), dict(enumerate(saved)), place)
            return TupleCopy(merged.values(), new.form) if isinstance(new, TupleCopy) else list(merged.values())
        if isinstance(new, dict) and isinstance(saved, dict):
            # Leaves that only the saved tree has were dropped by the agent, or else grew during training.
            grown = {key: saved[key] for key in saved if key not in new and not was_built((*place, key))}
            # PyTorch's optimizers make their moments at the first step, in shapes that may no longer fit.
            if has_new_weights and place[:1] == ("agent",) and any(is_tensor(leaf) for _, leaf in walk(grown)):
                emptied.append(name_of(place))
                grown = {}
            merged = {key: merge(new[key], saved.get(key, new[key]), (*place, key)) for key in new} | grown
            return NodeCopy(merged, new.form) if isinstance(new, NodeCopy) else merged
        is_random = isinstance(new, np.random.Generator) or (isinstance(new, TensorCopy) and " key " in new.form)
        is_reseeded = is_random and "seed" in changed
        return new if is_reseeded or name_of(place) in renewed else saved

    def was_built(place: Place) -> bool:
        return any(f"{name}.".startswith(f"{name_of(place)}.") for name in renewed)

    new = as_saved(experiment.agent_tree())
    merged = merge(
        new, {"policy": dict(policy), **{name: state[name] for name in ("agent", "parts") if name in state}}, ()
    )
    initialized = [name for name in renewed if name in layout(new)] + emptied
    dropped = [name for name in renewed if changed[f"state.{name}"].current is None]

    journals = [] if "envs" in renewed or "env.id" in changed else state["envs"]
    generators = None if "seed" in changed else state["global_generators"]
    kept = state | {
        "agent": merged["agent"],
        "parts": merged.get("parts", {}),
        "envs": journals,
        "global_generators": generators,
    }
    may_differ = expects_other_play(record, [key for key, each in changed.items() if each.severity == "meaning"])
    weights = {name: as_array(each) for name, each in merged["policy"].items()}
    notes, losses = restore(
        experiment,
        weights,
        kept,
        may_differ=may_differ,
        keeps_generators="seed" not in changed,
        keeps_constants=not verdict.of_class("meaning", "fatal"),
    )
    initialized += [name for name in losses.lost if name not in initialized]
    if losses.lost and has_new_weights:  # Among them may be a copy of the policy's weights.
        experiment.agent.adopt_policy()
    for label, names in (("Initialized", initialized), ("Dropped", dropped)):
        if names:
            say(f"{label}: {', '.join(names)}")
    say("Everything else is kept." if renewed or initialized else "All state is kept.")
    if losses.overwritten:
        say(f"The saved state overwrites the initial value of {listing(losses.overwritten)}.")
    if journals:
        say_new_episodes(notes, is_batch=experiment.envs.is_batch)
    else:
        say("The environments start anew, but for the statistics of any normalizing wrappers.")
    if "seed" in changed and journals and not experiment.envs.restore_points.reseed_after_steps:
        # Nothing else would ever bring the new seed to these environments.
        for index in range(len(experiment.envs.simulators)):
            experiment.envs.cut(index, reseed=True)
        experiment.agent.observe(experiment.envs.waiting())
    return notes | {"initialized": initialized}


def _transfer_weights(
    saved: Mapping[str, np.ndarray], experiment: Experiment, saved_actions: Any, actions: Any
) -> None:
    """Loads the layers that fit. The actions are those of the two fingerprints, and are matched by meaning."""
    policy, axis = experiment.agent.policy, experiment.backend.output_axis
    weights = {name: as_array(variable).copy() for name, variable in weights_of(policy).items()}
    by_meaning = isinstance(actions, list) and isinstance(saved_actions, list) and actions != saved_actions
    shared = [meaning for meaning in actions if meaning in saved_actions] if by_meaning else []
    outcome: dict[str, list[str]] = {"Kept": [], "Kept for the shared actions": [], "Initialized": []}
    for name, new in weights.items():
        old, result = saved.get(name), "Initialized"
        if old is not None and by_meaning and name in policy.per_action:
            new, old = np.moveaxis(new, axis, -1), np.moveaxis(old, axis, -1)  # Views.
            block = new.shape[-1] // len(actions)
            if shared and old.shape == (*new.shape[:-1], block * len(saved_actions)):
                for meaning in shared:
                    to, source = block * actions.index(meaning), block * saved_actions.index(meaning)
                    new[..., to : to + block] = old[..., source : source + block]
                result = "Kept for the shared actions"
        elif old is not None and (old.shape, old.dtype) == (new.shape, new.dtype):
            weights[name], result = old, "Kept"
        outcome[result].append(name)

    if weights and len(outcome["Initialized"]) == len(weights):
        raise RefusedError(
            f"No saved layer fits this agent's policy.\n  saved: {layout(dict(saved))}\n  here: {layout(weights)}\n"
            "Fork with the network that was saved, or start a run of its own."
        )
    load_weights(policy, weights)
    outcome["Dropped"] = [name for name in saved if name not in weights]
    for label, names in outcome.items():
        if names:
            say(f"{label}: {', '.join(names)}")
    if by_meaning:
        new_actions = [meaning for meaning in actions if meaning not in shared]
        say(f"Shared actions: {' '.join(shared) or 'none'}. New actions: {' '.join(new_actions) or 'none'}.")
