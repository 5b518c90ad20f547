"""Moves what still fits from a checkpoint into an agent that has changed."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from runner.fingerprint import messages
from runner.fingerprint.verdict import Verdict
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
from runner.storage.checkpoint.manifest import Record
from runner.system.console import say
from runner.system.errors import RefusedError
from runner.system.text import listing
from runner.training.accepted_changes import apply_changes, expects_other_play
from runner.training.agent_state import load_weights, weights_of
from runner.training.experiment import Experiment
from runner.training.initial_state import restore, say_new_episodes


def transfer_state(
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
    say("Everything else is kept, the replay included." if renewed or initialized else "All state is kept.")
    if losses.overwritten:
        say(f"The saved state overwrites the initial value of {listing(losses.overwritten)}.")
    if journals:
        say_new_episodes(notes)
    else:
        say("The environments start anew, but for the statistics of any normalizing wrappers.")
    if "seed" in changed and journals and not experiment.envs.restore_points.reseed_after_steps:
        # Nothing else would ever bring the new seed to these environments.
        for index in range(experiment.envs.spec.envs):
            experiment.envs.cut(index, reseed=True)
        experiment.agent.observe(experiment.envs.waiting())
    return notes | {"initialized": initialized}


def transfer_weights(saved: Mapping[str, np.ndarray], experiment: Experiment, saved_actions: Any, actions: Any) -> None:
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
    for label, names in outcome.items():
        if names:
            say(f"{label}: {', '.join(names)}")
    if by_meaning:
        new_actions = [meaning for meaning in actions if meaning not in shared]
        say(f"Shared actions: {' '.join(shared) or 'none'}. New actions: {' '.join(new_actions) or 'none'}.")
