"""The commands and their flags."""

import argparse
import math
from pathlib import Path
from typing import Any, NoReturn

from runner import __version__
from runner.errors import UsageError, did_you_mean

_PATH_HELP = "a run folder, a checkpoint folder, or any file inside one"
_COMMANDS = {
    "inspect": "show a checkpoint's step, digest, config, fingerprint and history",
    "verify": "read every byte against its checksum",
    "diff": "compare two checkpoints, or one with this machine",
    "fork": "start a new run from a checkpoint",
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str, **options: Any) -> None:
        self._flags: list[str] = []
        prog = f"python -m runner {command}".strip()
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(prog, None, description, formatter_class=formatter, allow_abbrev=False, **options)

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        self._flags += [name for name in names if name.startswith("--")]
        return super().add_argument(*names, **options)

    def parse(self, arguments: list[str]) -> argparse.Namespace:
        parsed, unknown = self.parse_known_args(arguments)
        if unknown:
            hint = did_you_mean(unknown[0].partition("=")[0], self._flags) if unknown[0][:1] == "-" else ""
            self.error(f"unknown argument {unknown[0]}.{hint}")
        return parsed

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\nSee {self.prog} --help.")


def parse(arguments: list[str]) -> argparse.Namespace:
    """The result's `command` is "train" if none was named."""
    command = "train"
    if arguments and not arguments[0].startswith("-"):
        command, *arguments = arguments
        if command not in _COMMANDS:
            hint = did_you_mean(command, _COMMANDS) or " To train, pass --gin FILE or --base_dir DIR."
            raise UsageError(f"There is no command {command}.{hint} The commands are {', '.join(_COMMANDS)}.")

    if command == "train":
        listing = "\n".join(f"  {name + ' PATH':14}{purpose}" for name, purpose in _COMMANDS.items())
        description = "Trains an agent. The same command again resumes the run."
        parser = _Parser("", description, epilog=f"other commands, each with its own --help:\n{listing}")
        parser.add_argument("--version", action="version", version=__version__)
    else:
        parser = _Parser(command, _COMMANDS[command])
        parser.add_argument("path", metavar="PATH", type=_path, help=_PATH_HELP)
        parser.add_argument("--step", type=_step, metavar="N|best", help="which checkpoint of a run")
    if command == "diff":
        parser.add_argument("other", metavar="PATH", nargs="?", type=_path, help="default: this machine")
    if command == "fork":
        parser.add_argument("--weights_only", action="store_true", help="keep only the policy layers that fit")
    if command in ("train", "fork"):
        _add_train_flags(parser, needs_base_dir=command == "fork")
    if command in ("train", "fork", "diff"):
        parser.add_argument("--device", choices=("auto", "cpu", "gpu"), default="auto")
        parser.add_argument("--strict", action="store_true", help="refuse where results may round differently")
        parser.add_argument("--allow_imports", action="store_true", help="let a saved config import modules")
    parser.add_argument("--json", action="store_true", help="print the result as one JSON value")
    parser.set_defaults(command=command)
    return parser.parse(arguments)


def _add_train_flags(parser: _Parser, needs_base_dir: bool) -> None:
    add = parser.add_argument
    repeated: dict[str, Any] = {"action": "append", "default": []}
    add("--gin", "--gin_files", metavar="FILE", help="a config; later files win", **repeated)
    add("--gin_bindings", metavar="'Name.param=value'", help="wins over the files", **repeated)
    default_folder = "" if needs_base_dir else " (default: runs/<config>-<env>-seed<N>)"
    add(
        "--base_dir",
        type=_path,
        metavar="DIR",
        required=needs_base_dir,
        help=f"the run folder{default_folder}",
    )
    add("--env", metavar="ID", help="an Atari game, a Gymnasium id, or module:Id")
    add("--seed", type=_whole_number, metavar="N")
    add(
        "--steps",
        type=_whole_number,
        metavar="N",
        help="agent steps over all environments; can be raised later",
    )
    add("--checkpoint_every", type=_interval, metavar="5000|90s|10m", help="in steps or time (default: 5m)")
    add("--max_time", metavar="3h50m", help="save and exit with status 75 after this long")
    add("--accept", metavar="KEY", help="go on despite this difference, and record it", **repeated)
    add("--fresh", action="store_true", help="move the old run aside and start again")
    add("--dry_run", action="store_true", help="give the verdict and write nothing")


def _path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty. Is a shell variable unset?")
    return Path(text).expanduser()


def _whole_number(text: str) -> int:
    try:
        number = int(text.replace(",", "")) if "e" not in text.lower() else float(text)
        if math.isfinite(number) and number == int(number) >= 0:
            return int(number)
    except (ValueError, OverflowError):
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number like 5000 or 1e6.")


def _interval(text: str) -> int | str:
    return _whole_number(text) if text[-1:].isdigit() else text


def _step(text: str) -> int | str:
    return text if text == "best" else _whole_number(text)
