"""Decides whether a saved run may go on, and restores it."""

import dataclasses
from pathlib import Path
from typing import Any

from runner.checkpoint import catalog
from runner.checkpoint.manifest import Record
from runner.checkpoint.recovery import Recovered
from runner.config.reading import read_config
from runner.config.values import Binding
from runner.console import say
from runner.experiment import Experiment
from runner.fingerprint import report
from runner.fingerprint.verdict import Difference, Fingerprint, Verdict, judge
from runner.request import Request
from runner.start import Start, restore


def verdict_on(record: Record, experiment: Experiment, fingerprint: Fingerprint, request: Request) -> Verdict:
    verdict = judge(Fingerprint.of(record), fingerprint, request.accept, request.strict)
    if verdict.of_class("fatal"):
        return verdict
    accepted = [each for each in verdict.differences if each.key in verdict.accepted]
    return dataclasses.replace(verdict, unacceptable=verdict.unacceptable | overridden(record, experiment, accepted))


def overridden(record: Record, experiment: Experiment, differences: list[Difference]) -> dict[str, str]:
    """The changed parameters that restored state would override, each with the reason."""
    saved = read_config((), stored=record.config).bindings
    reasons = {}
    for difference in differences:
        key = difference.key.removeprefix("config.")
        if difference.severity == "meaning" and key != difference.key and difference.key in record.fingerprint:
            # A default is known only by its JSON form, which is exact for numbers alone.
            default = Binding(difference.saved, "") if isinstance(difference.saved, int | float) else None
            if leaves := experiment.state_set_by(key, saved.get(key, default)):
                more = f" and {len(leaves) - 1} more" if len(leaves) > 1 else ""
                reasons[difference.key] = f"it gives {leaves[0]}{more} a first value, which the saved one replaces"
    return reasons


def resume(recovered: Recovered, experiment: Experiment, verdict: Verdict) -> Start:
    step = recovered.checkpoint.record.step
    event: dict[str, Any] = {
        "event": "resume",
        "differences": [each.as_json() for each in verdict.differences],
    }
    if accepted := [each for each in verdict.of_class("meaning") if each.key in verdict.accepted]:
        say(f"Accepted from step {step:,}, and recorded in the run's history:\n{report.table(accepted)}")
        event["accepted"] = [each.key for each in accepted]
    if numerics := verdict.of_class("numerics"):
        say(f"From step {step:,} the bits may differ from a run that never stopped:\n{report.table(numerics)}")
        event["bits_may_differ_from_step"] = step
    if recovered.damaged:
        event["damaged"] = [path.name for path in recovered.damaged]
    event |= restore(experiment, recovered.policy, recovered.state)
    superseded = _superseded(
        recovered.checkpoint.path.parent.parent, step, accepted, "bits_may_differ_from_step" in event
    )
    return Start(step, event, recovered.checkpoint, list(recovered.damaged), superseded)


def _superseded(run: Path, step: int, accepted: list[Difference], may_differ: bool) -> list[Path]:
    """Policies from a future that will now not come about, and a best one that was scored on another task."""
    is_other_task = any(each.key.startswith(("env.", "config.Environment.", "config.Atari.")) for each in accepted)
    return [
        entry.path
        for entry in catalog.entries(run)
        if entry.kind != "step"
        and ((entry.step > step and (accepted or may_differ)) or (entry.kind == "best" and is_other_task))
    ]
