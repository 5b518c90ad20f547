"""Decides whether a saved run may go on, and restores it."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from runner.config.reading import read_config
from runner.config.values import Binding
from runner.envs.probe import NOT_REPEATABLE
from runner.fingerprint import messages
from runner.fingerprint.verdict import (
    HELD_OUT_KEYS,
    REPLAY,
    Difference,
    Fingerprint,
    Severity,
    Verdict,
    accepted_attributes,
    is_accepted,
    judge,
)
from runner.interface.state import Place, State, name_of, walk
from runner.storage.checkpoint.catalog import Entry
from runner.storage.checkpoint.manifest import Record
from runner.storage.checkpoint.recovery import Recovered
from runner.system.console import say
from runner.system.text import listing
from runner.training.experiment import Experiment
from runner.training.initial_state import Start, restore_agent, restore_envs, say_new_episodes
from runner.training.request import Request

_TASK_KEYS = ("env.", "config.Environment.", "config.Atari.", "data.")
_ARITHMETIC_KEYS = ("cpu", "platform")


def verdict_on(recovered: Recovered, experiment: Experiment, fingerprint: Fingerprint, request: Request) -> Verdict:
    """Also applies the accepted changes to the recovered state, in memory."""
    record = recovered.checkpoint.record
    verdict = judge(Fingerprint.of(record), fingerprint, request.accept, request.strict)
    if verdict.of_class("fatal"):
        return verdict
    accepted = [each for each in verdict.differences if each.key in verdict.accepted]
    overridden = apply_changes(record, recovered.state, experiment, accepted)
    return dataclasses.replace(verdict, unacceptable=verdict.unacceptable | overridden)


def apply_changes(record: Record, state: State, experiment: Experiment, changes: list[Difference]) -> dict[str, str]:
    """Lets changed parameters take effect. Returns those that restoring `state` would override, each with the reason.

    A number that a parameter sets and training has left alone, as PyTorch's optimizers hold their learning rate, gets
    its new value in `state`.
    """
    bindings = read_config((), stored=record.config).bindings
    saved = dict(walk({"agent": state.get("agent", {})}))
    reasons = {}
    for change in changes:
        key = change.key.removeprefix("config.")
        if change.severity != "meaning" or key == change.key or change.key not in record.fingerprint:
            continue
        # A default is known only by its JSON form, which is exact for numbers alone.
        default = Binding(change.saved, "") if isinstance(change.saved, int | float) else None
        overridden = []
        for place, (old, new) in experiment.state_set_by(key, bindings.get(key, default)).items():
            if all(isinstance(each, int | float) for each in (old, new, saved.get(place))) and saved[place] == old:
                _replace(state, place, new)
            else:
                overridden.append(name_of(place))
        if overridden:
            names = listing(overridden, 1)
            reasons[change.key] = f"it only sets the initial value of {names}, which the checkpoint overwrites"
    return reasons


def _replace(tree: Any, place: Place, value: Any) -> None:
    for key in place[:-1]:
        tree = tree[key]
    tree[place[-1]] = value


def expects_other_play(record: Record, changed_keys: Iterable[str]) -> bool:
    """Whether the environment is known not to repeat itself, or one of these changes may have reached it."""
    is_changed = any(key.startswith((*_TASK_KEYS, "source.")) for key in changed_keys)
    return is_changed or record.fingerprint["env.probe"] == NOT_REPEATABLE


def resume(recovered: Recovered, experiment: Experiment, verdict: Verdict, request: Request) -> tuple[Start, Verdict]:
    """Restores the run in memory. What does not come back as it was is the last part of the verdict."""
    record, step = recovered.checkpoint.record, recovered.checkpoint.record.step
    accepts_replay = is_accepted(REPLAY, request.accept)
    is_expected = expects_other_play(record, verdict.accepted)
    # In a simulator, one bit of other rounding soon becomes another episode.
    rounds_otherwise = any(each.key in _ARITHMETIC_KEYS for each in verdict.of_class("numerics"))
    restore_agent(experiment, recovered.policy, recovered.state)
    attributes = record.bookkeeping.get("attributes", {})
    lost = experiment.attribute_watch.lost(attributes, recovered.state["agent"], experiment.agent)
    notes = restore_envs(experiment, recovered.state, may_differ=accepts_replay or is_expected)
    if notes:
        is_repeatable = record.fingerprint["env.probe"] != NOT_REPEATABLE
        severity: Severity = "meaning" if is_repeatable and not rounds_otherwise else "numerics"
        verdict = dataclasses.replace(
            verdict,
            differences=[Difference(REPLAY, "as played", "other results", severity), *verdict.differences],
            accepted=[*verdict.accepted, *([REPLAY] if accepts_replay or (is_expected and is_repeatable) else [])],
        )
    patterns = [*request.accept, *accepted_attributes(record)]
    verdict = dataclasses.replace(
        verdict,
        differences=[*(Difference(key, *values, "meaning") for key, values in lost.items()), *verdict.differences],
        accepted=[*verdict.accepted, *(key for key in lost if is_accepted(key, patterns))],
    )

    event: dict[str, Any] = {"event": "resume", "differences": [each.as_json() for each in verdict.differences]}
    if accepted := verdict.accepted_changes:
        event["accepted"] = [each.key for each in accepted]
    if verdict.of_class("numerics"):
        event["bits_may_differ_from_step"] = step
    if recovered.damaged:
        event["damaged"] = [path.name for path in recovered.damaged]
    event |= notes | recovered.notes
    is_other_task = any(each.key.startswith(_TASK_KEYS) for each in accepted)
    is_other_task |= any(each.key in HELD_OUT_KEYS for each in verdict.differences)
    goes_another_way = bool(accepted) or "bits_may_differ_from_step" in event

    def supersedes(policy: Entry) -> bool:
        return (policy.step > step and goes_another_way) or (policy.kind == "best" and is_other_task)

    return Start(step, event, recovered.checkpoint, list(recovered.damaged), supersedes), verdict


def say_differences(start: Start, verdict: Verdict) -> None:
    if accepted := verdict.accepted_changes:
        say(f"Accepted from step {start.step:,}, and recorded in the run's history:\n{messages.table(accepted)}")
    if numerics := verdict.of_class("numerics"):
        say(f"From step {start.step:,} the bits may differ from a run that never stopped:\n{messages.table(numerics)}")
    say_new_episodes(start.event)
