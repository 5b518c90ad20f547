"""`verify`: every byte against its checksum."""

import argparse
import os

from runner.commands.flags import Parser, add_checkpoint_flags
from runner.commands.output import Output
from runner.storage.checkpoint import damage_of
from runner.storage.finding import is_within, locate
from runner.storage.saved_run import SavedRun
from runner.system.errors import DamageError

READS = ()


def add_flags(parser: Parser) -> None:
    add_checkpoint_flags(parser)


def run(flags: argparse.Namespace) -> Output:
    """Given a run, checks all its checkpoints."""
    chosen = locate(flags.path, flags.step)
    folders = [chosen]
    if flags.step is None and not is_within(flags.path.path, chosen.path):
        saved = SavedRun(chosen.at(chosen.path.parent.parent))
        folders = [chosen.at(entry.path) for entry in saved.entries()] or folders
    found = {folder: damage_of(folder) for folder in folders}
    found = {folder: problems for folder, problems in found.items() if os.path.lexists(folder.path)}  # Else pruned.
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
