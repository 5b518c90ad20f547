"""Runs one command, and turns its outcome into output and an exit status."""

import argparse
import contextlib
import json
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import TextIO

from runner.commands import parser
from runner.commands.output import Output
from runner.mirror import places
from runner.system import stopping
from runner.system.console import say
from runner.system.errors import DivergedError, RestartRequired, RunnerError
from runner.system.text import parse_duration, with_aliases


def main(arguments: list[str], module: str = "runner") -> int:
    as_json = "--json" in arguments
    try:
        command, flags = parser.parse(arguments)
        flags.arguments = arguments
        with _stdout_to_stderr() if as_json else contextlib.nullcontext() as json_descriptor:
            output = _run(command, flags, json_descriptor)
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
    _finish(sys.stdout, f"{with_aliases(text)}\n" if text else "")
    _finish(sys.stderr, "")
    return output.exit_status


def _finish(stream: TextIO, text: str) -> None:
    try:
        stream.write(text)
        stream.flush()
    except OSError:  # As after `| head`. Python would try again as it exits, and replace our status by 120.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _run(command: ModuleType, flags: argparse.Namespace, json_descriptor: int | None) -> Output:
    if getattr(command, "TRAINS", False):
        max_seconds = None if flags.max_time is None else parse_duration(flags.max_time, "--max_time")
        with stopping.Stop(max_seconds, json_descriptor) as stop:
            return command.run(flags, stop)
    stopping.release_signals()
    with contextlib.ExitStack() as mirrors:

        def opened(path: Path | str) -> Path:
            return mirrors.enter_context(places.as_folder(path, command.READS))

        for name in ("path", "other", "folders") if hasattr(command, "READS") else ():
            if given := getattr(flags, name, None):
                setattr(flags, name, list(map(opened, given)) if isinstance(given, list) else opened(given))
        return command.run(flags)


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
