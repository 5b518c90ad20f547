"""What the commands that play a saved policy have in common."""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING

from runner.commands.flags import Parser, add_bindings_flag, add_build_flags, add_checkpoint_flags, whole_number
from runner.config.values import Binding
from runner.storage.run_folder import nearest_existing, require_usable_path
from runner.system.errors import require

if TYPE_CHECKING:
    from runner.playing.loading import Loaded


def add_play_flags(parser: Parser, episodes_help: str) -> None:
    add = parser.add_argument
    add_checkpoint_flags(parser)
    add("--episodes", type=whole_number, metavar="N", help=f"{episodes_help} (default: the run's Evaluation.episodes)")
    add("--seed", type=whole_number, metavar="N", default=0, help="of the episodes (default: 0)")
    add("--env", metavar="ID", help="play this environment (default: that of the run's evaluations)")
    add_bindings_flag(parser, "wins over the saved config")
    add_build_flags(parser)


def require_writable(folder: Path, flag: str) -> None:
    """Called before any playing, which may take long. `flag` begins the message."""
    require_usable_path(folder, flag)
    existing = nearest_existing(folder)
    require(os.access(existing, os.R_OK | os.W_OK), f"{flag}: you may not write to {existing}. Choose another.")


def load_from(flags: argparse.Namespace) -> "Loaded":
    from runner.playing.loading import load
    from runner.training.request import Request

    env = {} if flags.env is None else {"Evaluation.id": Binding(flags.env, "--env")}
    request = Request(bindings=flags.gin_bindings, shorthands=env, allow_imports=flags.allow_imports)
    return load(flags.path, flags.step, request, flags.device)
