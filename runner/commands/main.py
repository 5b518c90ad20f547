"""Finds the command that the arguments name, runs it, and turns its outcome into output and an exit status."""

import argparse
import contextlib
import importlib
import json
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import NamedTuple, TextIO

from runner import __version__
from runner.commands.flags import Parser
from runner.commands.output import Output
from runner.system import stopping
from runner.system.console import say
from runner.system.errors import (
    DivergedError,
    RestartRequired,
    RunnerError,
    UsageError,
    did_you_mean,
    naming_missing_packages,
)
from runner.system.text import parse_duration


class _Command(NamedTuple):
    module: str  # In this folder.
    usage: str
    purpose: str


# With none of these named, the command is `train`.
_COMMANDS = {
    "status": _Command(
        "cluster.status", "DIR...", "show the step, state, score, speed and time left of the runs below a folder"
    ),
    "inspect": _Command("inspect", "PATH", "show a checkpoint's step, digest, config, fingerprint and history"),
    "verify": _Command("verify", "PATH", "read every byte against its checksum"),
    "diff": _Command("diff", "PATH [PATH]", "compare two checkpoints, or one with this machine"),
    "eval": _Command("eval.command", "PATH", "play a saved policy, and record a video"),
    "fork": _Command("fork", "PATH", "start a new run from a checkpoint"),
    "export": _Command("export", "PATH", "write the policy alone: safetensors, and for TensorFlow a SavedModel"),
    "import": _Command("dopamine.command", "PATH", "start a run from a Dopamine checkpoint"),
    "sweep": _Command("cluster.sweep", "...", "train many runs, here or on Slurm"),
    "report": _Command("report.command", "DIR...", "draw curves and aggregate scores"),
    "prune": _Command("cluster.prune", "DIR...", "drop the replay of finished runs"),
    "check": _Command("check", "--gin FILE", "test that your agent and environment resume bit for bit"),
}


def main(arguments: list[str], module: str = "runner") -> int:
    as_json = "--json" in arguments
    try:
        command, flags = parse(arguments)
        with (
            naming_missing_packages("This command"),
            _stdout_to_stderr() if as_json else contextlib.nullcontext() as json_descriptor,
        ):
            if getattr(command, "TRAINS", False):
                max_seconds = None if flags.max_time is None else parse_duration(flags.max_time, "--max_time")
                with stopping.Stop(max_seconds, json_descriptor) as stop:
                    output = command.run(flags, stop)
            else:
                stopping.release_signals()
                with paths_opened(command, flags):
                    output = command.run(flags)
    except RunnerError as error:
        say(error.message)
        diverged = {"diverged": error.what} if isinstance(error, DivergedError) else {}
        output = Output({"error": error.message, **diverged}, exit_status=error.exit_status)
    except RestartRequired as restart:
        os.execve(sys.executable, [sys.executable, "-m", module, *arguments], os.environ | restart.variables)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        # A fault in an agent or an environment: whoever fixes it needs the traceback.
        say(f"{traceback.format_exc()}Crashed. The last checkpoint, if there is one, is intact.")
        output = Output({"error": f"{type(error).__name__}: {error}"}, exit_status=1)

    text = json.dumps(output.value, indent=2) if as_json else output.text
    _finish(sys.stdout, f"{text}\n" if text else "")
    _finish(sys.stderr, "")
    return output.exit_status


def parse(arguments: list[str]) -> tuple[ModuleType, argparse.Namespace]:
    """Returns the command's module, and its flags."""
    if arguments and not arguments[0].startswith("-"):
        name, *given = arguments
        if name not in _COMMANDS:
            hint = did_you_mean(name, _COMMANDS) or " To train, pass --gin FILE or --base_dir DIR."
            raise UsageError(f"There is no command {name}.{hint} The commands are {', '.join(_COMMANDS)}.")
        module, parser = _COMMANDS[name].module, Parser(name, _COMMANDS[name].purpose)
    else:
        listing = "\n".join(f"  {f'{name} {each.usage}':18}{each.purpose}" for name, each in _COMMANDS.items())
        description = "Trains an agent. The same command again resumes the run."
        parser = Parser("", description, epilog=f"other commands, each with its own --help:\n{listing}")
        parser.add_argument("--version", action="version", version=__version__)
        module, given = "train", arguments
    command = importlib.import_module(f"runner.commands.{module}")
    command.add_flags(parser)
    parser.add_argument("--json", action="store_true", help="print the result as one JSON value")
    parser.set_defaults(arguments=arguments)
    return command, parser.parse(given)


@contextlib.contextmanager
def paths_opened(command: ModuleType, flags: argparse.Namespace) -> Iterator[None]:
    """Turns each path or URL in the flags of a command that `READS` into a `Location`."""
    from runner.mirror import view

    with contextlib.ExitStack() as mirrors:

        def opened(path: Path | str) -> object:
            return mirrors.enter_context(view.opened(path, command.READS))

        for name in ("path", "other", "folders") if hasattr(command, "READS") else ():
            if given := getattr(flags, name, None):
                setattr(flags, name, list(map(opened, given)) if isinstance(given, list) else opened(given))
        yield


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[int]:
    """Keeps whatever an agent or an emulator prints out of the JSON. Yields the real standard output."""
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        yield original
    finally:
        _finish(sys.stdout, "")
        os.dup2(original, 1)
        os.close(original)


def _finish(stream: TextIO, text: str) -> None:
    try:
        stream.write(text)
        stream.flush()
    except OSError:  # As after `| head`. Python would try again as it exits, and replace our status by 120.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
