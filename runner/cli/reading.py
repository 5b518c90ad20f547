"""The commands that only read. They take no lock, so they work on a live run."""

import argparse
import os
import textwrap
from pathlib import Path
from typing import Any

from runner.checkpoint import catalog, locate
from runner.checkpoint.files import Checkpoint
from runner.checkpoint.manifest import FORMAT
from runner.cli.output import Output
from runner.errors import DamageError, RefusedError
from runner.fingerprint import report
from runner.fingerprint.verdict import Fingerprint, judge
from runner.units import format_bytes


def inspect(flags: argparse.Namespace) -> Output:
    checkpoint = locate.open_checkpoint(flags.path, flags.step)
    record = checkpoint.record
    size = format_bytes(sum(entry.bytes for entry in checkpoint.manifest.files.values()))
    value = {
        "format": FORMAT,
        "step": record.step,
        "path": str(checkpoint.path),
        "digest": checkpoint.manifest.digest,
        "policy_only": not checkpoint.is_whole,
        "fingerprint": record.fingerprint,
        "config": record.config,
        "history": record.history,
    }
    shown = {key: report.show(key, value) for key, value in record.fingerprint.items()}
    shown = {key: text for key, text in shown.items() if not key.startswith(("config.", "state.", "env.probe"))}
    lines = [
        f"{checkpoint.path}: {'whole state' if checkpoint.is_whole else 'policy alone'}, {size}, format {FORMAT}",
        f"step    {record.step:,}",
        f"digest  {checkpoint.manifest.digest}",
        "config",
        textwrap.indent(record.config.rstrip(), "  "),
        "fingerprint (--json adds defaults, state shapes and the probe)",
        *(f"  {key:22}  {text}" for key, text in shown.items()),
        "history",
        *map(_describe_event, record.history),
    ]
    return Output(value, "\n".join(lines))


def _describe_event(event: dict[str, Any]) -> str:
    line = f"  {event['time']}  {event['event']} at step {event['step']:,} on {event['host']}, {event['device']}"
    notes = {
        "parent_step": "from the parent's step",
        "accepted": "accepted",
        "damaged": "set aside",
        "new_episodes_in_envs": "new episodes in environments",
        "bits_may_differ_from_step": "bits may differ from step",
    }
    return line + "".join(f"; {label} {event[key]}" for key, label in notes.items() if key in event)


def verify(flags: argparse.Namespace) -> Output:
    """Given a run, checks all its checkpoints."""
    chosen = locate.locate(flags.path, flags.step)
    folders = [chosen]
    if flags.step is None and not flags.path.resolve().is_relative_to(chosen.resolve()):
        folders = [entry.path for entry in catalog.entries(chosen.parent.parent)]
    found = {folder: _damage(folder) for folder in folders}
    found = {folder: problems for folder, problems in found.items() if os.path.lexists(folder)}  # Else pruned.
    if not found:
        return verify(flags)
    lines = [
        "\n  ".join([f"{folder}: {'DAMAGED' if problems else 'intact'}", *problems])
        for folder, problems in found.items()
    ]
    intact = not any(found.values())
    checkpoints = [{"path": str(folder), "problems": problems} for folder, problems in found.items()]
    status = 0 if intact else DamageError.exit_status
    return Output({"intact": intact, "checkpoints": checkpoints}, "\n".join(lines), status)


def _damage(folder: Path) -> list[str]:
    try:
        return Checkpoint.open(folder).damage()
    except DamageError as error:
        return [error.message]


def diff(flags: argparse.Namespace) -> Output:
    saved = locate.open_checkpoint(flags.path, flags.step)
    if flags.other:
        other = locate.open_checkpoint(flags.other, None)
        current, sides = Fingerprint.of(other.record), ("first", "second")
        pair = zip(sides, (saved, other), strict=True)
        lines = [f"{side}: {each.path}, digest {each.manifest.digest[:16]}" for side, each in pair]
    else:
        current, sides, lines = _fingerprint_here(saved, flags), ("saved", "here"), [f"saved: {saved.path}"]

    verdict = judge(Fingerprint.of(saved.record), current, strict=flags.strict)
    for severity in ("fatal", "meaning", "numerics", "harmless"):
        if differences := verdict.of_class(severity):
            lines += [severity, report.table(differences, sides=sides)]
    value = verdict.as_json()
    lines.append(f"verdict: {value['verdict']}{'' if verdict.differences else ', with no differences'}")
    return Output(value, "\n".join(lines), RefusedError.exit_status if verdict.obstacles else 0)


def _fingerprint_here(saved: Checkpoint, flags: argparse.Namespace) -> Fingerprint:
    # Only this needs the emulators and TensorFlow.
    from runner.experiment import Experiment
    from runner.fingerprint.collect import take_fingerprint
    from runner.request import Request

    return take_fingerprint(Experiment(Request(allow_imports=flags.allow_imports).config_from(saved), flags.device))
