"""Finds the command that the arguments name, and parses its flags."""

import argparse
import importlib
from types import ModuleType

from runner import __version__
from runner.commands.flags import Parser
from runner.system.errors import UsageError, did_you_mean

_COMMANDS = {
    "status": ("DIR...", "show the step, state, score, speed and time left of the runs below a folder"),
    "inspect": ("PATH", "show a checkpoint's step, digest, config, fingerprint and history"),
    "verify": ("PATH", "read every byte against its checksum"),
    "diff": ("PATH [PATH]", "compare two checkpoints, or one with this machine"),
    "eval": ("PATH", "play a saved policy, and record a video"),
    "fork": ("PATH", "start a new run from a checkpoint"),
    "export": ("PATH", "write the policy alone: safetensors, and for TensorFlow a SavedModel"),
    "import": ("PATH", "start a run from a Dopamine checkpoint"),
    "sweep": ("...", "train many runs, here or on Slurm"),
    "report": ("DIR...", "draw curves and aggregate scores"),
    "prune": ("DIR...", "drop the replay of finished runs"),
    "check": ("--gin FILE", "test that your agent and environment resume bit for bit"),
}


def parse(arguments: list[str]) -> tuple[ModuleType, argparse.Namespace]:
    """Returns the command's module in `runner.commands`, and its flags. With no command named, it is train."""
    if arguments and not arguments[0].startswith("-"):
        name, *arguments = arguments
        if name not in _COMMANDS:
            hint = did_you_mean(name, _COMMANDS) or " To train, pass --gin FILE or --base_dir DIR."
            raise UsageError(f"There is no command {name}.{hint} The commands are {', '.join(_COMMANDS)}.")
        parser = Parser(name, _COMMANDS[name][1])
    else:
        name = "train"
        listing = "\n".join(f"  {f'{each} {usage}':18}{purpose}" for each, (usage, purpose) in _COMMANDS.items())
        description = "Trains an agent. The same command again resumes the run."
        parser = Parser("", description, epilog=f"other commands, each with its own --help:\n{listing}")
        parser.add_argument("--version", action="version", version=__version__)
    module = {"import": "import_", "report": "report.report"}.get(name, name)
    command = importlib.import_module(f"runner.commands.{module}")
    command.add_flags(parser)
    parser.add_argument("--json", action="store_true", help="print the result as one JSON value")
    return command, parser.parse(arguments)
