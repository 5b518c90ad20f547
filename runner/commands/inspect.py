"""`inspect`: what one checkpoint is."""

import argparse
import textwrap
from typing import Any

from runner.commands.flags import Parser, add_checkpoint_flags
from runner.commands.output import Output
from runner.fingerprint import messages, provenance
from runner.fingerprint.verdict import is_own_source
from runner.storage.finding import open_checkpoint
from runner.storage.layout import CODE, archived_diff
from runner.storage.saved_run import SavedRun
from runner.system.text import format_bytes, listing, printable

READS = (CODE,)


def add_flags(parser: Parser) -> None:
    add_checkpoint_flags(parser)


def run(flags: argparse.Namespace) -> Output:
    checkpoint = open_checkpoint(flags.path, flags.step)
    record = checkpoint.record
    size = format_bytes(sum(entry.bytes for entry in checkpoint.manifest.files.values()))
    archived = SavedRun.around(checkpoint).code()
    diff_hashes = [each["diff"] for event in record.history for each in event.get("git", ()) if each["diff"]]
    diffs = {
        each: archived[name].decode(errors="replace")
        for each in diff_hashes
        if (name := archived_diff(each)) in archived
    }
    value = {
        "format": checkpoint.manifest.format,
        "step": record.step,
        "path": str(checkpoint),
        "digest": checkpoint.manifest.digest,
        "policy_only": not checkpoint.is_whole,
        "fingerprint": record.fingerprint,
        "config": record.config,
        "history": record.history,
        "diffs": diffs,
    }
    shown = {key: messages.show(key, value) for key, value in record.fingerprint.items()}
    hidden = ("config.", "built.", "state.", "env.probe")
    shown = {
        key: text
        for key, text in shown.items()
        if not key.startswith(hidden) and not is_own_source(key, record.fingerprint)
    }
    holds = "full training state" if checkpoint.is_whole else "policy alone"
    lines = [
        f"{checkpoint}: {holds}, {size}, format {value['format']}",
        f"step    {record.step:,}",
        f"digest  {checkpoint.manifest.digest}",
        "config",
        textwrap.indent(record.config.rstrip(), "  "),
        "fingerprint (--json adds defaults, state shapes, the probe and the runner's own source)",
        *(f"  {key:22}  {text}" for key, text in shown.items()),
        "history",
        *(line for event in record.history for line in (_describe_event(event), *_describe_provenance(event))),
    ]
    for diff_hash, diff in diffs.items():
        lines += [f"diff {diff_hash} (--json has all of it)", *provenance.excerpt(diff.splitlines())]
    return Output(value, "\n".join(lines))


def _describe_provenance(event: dict[str, Any]) -> list[str]:
    lines = [event[key] for key in ("sweep_command", "command") if key in event]
    for each in event.get("git", ()):
        state = f"with changes to {listing(each['changed'])}" if each["changed"] else "with no changes"
        diff = f" (diff {each['diff']})" if each["diff"] else ""
        lines.append(f"{each['name']} at commit {each['commit'] or 'none'}, {state}{diff}")
    return [f"    {printable(line)}" for line in lines]


def _describe_event(event: dict[str, Any]) -> str:
    line = f"  {event['time']}  {event['event']} at step {event['step']:,} on {event['host']}, {event['device']}"
    if witness := event.get("witness"):
        line += f"; {witness['outcome']}" + (f" over {witness['steps']:,} steps" if "steps" in witness else "")
    notes = {
        "parent_step": "from the parent's step",
        "dopamine_iteration": "from Dopamine's iteration",
        "imported": "imported",
        "from_mirror": "from the mirror:",
        "damaged_in_mirror": "damaged in the mirror: steps",
        "accepted": "accepted",
        "damaged": "set aside as damaged:",
        "new_episodes_in_envs": "new episodes in environments",
        "bits_may_differ_from_step": "bits may differ from step",
    }
    values = {key: ", ".join(map(str, each)) if isinstance(each, list) else each for key, each in event.items()}
    return line + "".join(f"; {label} {values[key]}" for key, label in notes.items() if key in event)
