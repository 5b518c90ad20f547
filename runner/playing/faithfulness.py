"""Sees whether a loaded policy decides as the live one did when it was saved."""

import contextlib
from collections.abc import Sequence

import numpy as np

from runner.envs.probe import NOT_REPEATABLE
from runner.fingerprint.verdict import Verdict
from runner.interface.packing import leaf_digests
from runner.storage.checkpoint.files import Checkpoint, SavedPolicy
from runner.system.errors import RefusedError, UsageError
from runner.system.text import listing
from runner.training.experiment import Experiment
from runner.training.initial_state import restore_agent
from runner.training.policy_state import DECISIONS, unsaved_names

# A change of any other parameter, such as `epsilon_eval`, may be meant to change the decisions.
_NOT_OF_THE_POLICY = ("Run.", "Evaluation.", "Checkpoints.", "Environment.")
_TOLERANCE = 1e-3
# Other rounding may tip a close decision.
_ROWS_THAT_MAY_TIP = 3
_UNSEEN = "something that the runner cannot see, such as a cache or a native library's state"


def make_faithful(checkpoint: Checkpoint, saved: SavedPolicy, experiment: Experiment, verdict: Verdict) -> list[str]:
    """Restores the whole agent if the policy needs that, and then returns the names of what it may need.

    Raises RefusedError if nothing makes it decide as it did.
    """
    if not experiment.policy_state.is_users or not _should_decide_alike(experiment, verdict):
        return []
    if DECISIONS not in saved.found:
        if checkpoint.is_whole and not saved.found:  # Before version 0.5, only the weights were saved with a policy.
            _restore_agent(checkpoint, saved, experiment)
        return []
    if _decides_alike(saved, experiment, verdict):
        return []
    names = _restore_agent(checkpoint, saved, experiment) if checkpoint.is_whole else []
    if checkpoint.is_whole and _decides_alike(saved, experiment, verdict):
        return unsaved_names(saved.found) or [f"what the agent's get_state gives as {listing(names)}, or part of it"]
    whole = "" if checkpoint.is_whole else " If the run has a whole checkpoint, that may play without this change."
    raise RefusedError(f"Cannot play {checkpoint.path}: {why_unfaithful(unsaved_names(saved.found))}{whole}")


def why_unfaithful(names: Sequence[str]) -> str:
    return (
        "its policy alone does not decide as it did in training. Beside policy.variables, it reads "
        f"{listing(names) or _UNSEEN}.\nKeep all that it reads in policy.variables, or in plain attributes."
    )


def _should_decide_alike(experiment: Experiment, verdict: Verdict) -> bool:
    keys = [each.key for each in verdict.differences]
    parameters = [key.removeprefix("config.").rpartition("/")[2] for key in keys if key.startswith("config.")]
    is_shown_the_same = experiment.probe.behaviour != NOT_REPEATABLE and "env.probe" not in keys
    return is_shown_the_same and all(each.startswith(_NOT_OF_THE_POLICY) for each in parameters)


def _decides_alike(saved: SavedPolicy, experiment: Experiment, verdict: Verdict) -> bool:
    then, now = saved.found[DECISIONS], experiment.policy_state.decisions(*experiment.probe.shown)
    differs = ~np.isclose(now, then, rtol=_TOLERANCE, atol=_TOLERANCE)
    if experiment.backend.name != "numpy" and any(each.key == "device" for each in verdict.differences):
        differs = differs[:, 1:]  # Each device draws other numbers from a seed, so only the diagnostics can agree.
    return int(differs.any(axis=1).sum()) <= _ROWS_THAT_MAY_TIP * verdict.may_round


def _restore_agent(checkpoint: Checkpoint, saved: SavedPolicy, experiment: Experiment) -> list[str]:
    """Returns the parts of its `get_state` that this has changed."""
    built = leaf_digests(experiment.agent.get_state())
    with contextlib.suppress(UsageError):  # It does not fit this machine's memory.
        restore_agent(experiment, saved.weights, checkpoint.read_state())
        experiment.policy_state.load(saved.weights, saved.found)
    now = leaf_digests(experiment.agent.get_state())
    return sorted({name.partition(".")[0] for name, digest in now.items() if built.get(name) != digest})
