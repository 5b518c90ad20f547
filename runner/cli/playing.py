"""What the commands that play a saved policy have in common."""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING

from runner.checkpoint import catalog
from runner.cli.flags import Parser, add_build_flags, add_checkpoint_flags, whole_number
from runner.errors import require

if TYPE_CHECKING:
    from runner.playing.loading import Loaded


def add_play_flags(parser: Parser, episodes_help: str) -> None:
    add = parser.add_argument
    add_checkpoint_flags(parser)
    add("--episodes", type=whole_number, metavar="N", help=f"{episodes_help} (default: the run's Evaluation.episodes)")
    add("--seed", type=whole_number, metavar="N", default=0, help="of the episodes (default: 0)")
    add("--gin_bindings", metavar="'Name.param=value'", action="append", default=[], help="wins over the saved config")
    add_build_flags(parser)


def require_writable(folder: Path, flag: str) -> None:
    """Called before any playing, which may take long. `flag` begins the message."""
    existing = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    require(os.path.isdir(existing), f"{flag}: {existing} is not a folder. Choose another.")
    require(os.access(existing, os.R_OK | os.W_OK), f"{flag}: you may not write to {existing}. Choose another.")
    for outer in (folder.resolve(), *folder.resolve().parents):
        is_pruned = outer.name == catalog.CHECKPOINTS and catalog.entries(outer.parent)
        require(not is_pruned, f"{flag} lies among a run's checkpoints, which get pruned. Choose another.")


def load_from(flags: argparse.Namespace) -> "Loaded":
    from runner.playing.loading import load
    from runner.request import Request

    request = Request(bindings=flags.gin_bindings, allow_imports=flags.allow_imports)
    return load(flags.path, flags.step, request, flags.device)
