"""`verify`: every byte against its checksum."""

import argparse
import os

from runner.commands.flags import Parser, add_checkpoint_flags
from runner.commands.output import Output
from runner.storage.checkpoint import catalog, locate, recovery
from runner.system.errors import DamageError

READS = ()


def add_flags(parser: Parser) -> None:
    add_checkpoint_flags(parser)


def run(flags: argparse.Namespace) -> Output:
    """Given a run, checks all its checkpoints."""
    chosen = locate.locate(flags.path, flags.step)
    folders = [chosen]
    if flags.step is None and not locate.is_within(flags.path, chosen):
        folders = [entry.path for entry in catalog.entries(chosen.parent.parent)] or folders
    found = {folder: recovery.damage_of(folder) for folder in folders}
    found = {folder: problems for folder, problems in found.items() if os.path.lexists(folder)}  # Else pruned.
    if not found:
        return run(flags)
    lines = [
        "\n  ".join([f"{folder}: {'DAMAGED' if problems else 'intact'}", *problems])
        for folder, problems in found.items()
    ]
    intact = not any(found.values())
    checkpoints = [{"path": str(folder), "problems": problems} for folder, problems in found.items()]
    status = 0 if intact else DamageError.exit_status
    return Output({"intact": intact, "checkpoints": checkpoints}, "\n".join(lines), status)
