"""The argument parser, the flags that commands share, what those flags ask for, and the types of their values."""

import argparse
import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from runner.config.values import Binding
from runner.system.errors import RestartRequired, UsageError, did_you_mean, require
from runner.system.secrets import without_secrets
from runner.system.text import is_url, mirror_url

if TYPE_CHECKING:
    from runner.playing.loading import Loaded
    from runner.training.request import Request

REPEATED: dict[str, Any] = {"action": "append", "default": []}
_SHORTHANDS = {
    "env": "Environment.id",
    "seed": "Run.seed",
    "steps": "Run.steps",
    "checkpoint_every": "Checkpoints.every",
}


class Parser(argparse.ArgumentParser):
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
        raise UsageError(f"{without_secrets(message)}\nSee {self.prog} --help.")


def add_checkpoint_flags(parser: Parser) -> None:
    where = "a run folder, a checkpoint folder, or any file inside one; or a mirror's URL"
    parser.add_argument("path", metavar="PATH", type=path_or_url, help=where)
    parser.add_argument("--step", type=_step, metavar="N|best", help="which checkpoint of a run")


def add_device_flag(parser: Parser) -> None:
    parser.add_argument("--device", choices=("auto", "cpu", "gpu"), default="auto")


def add_build_flags(parser: Parser) -> None:
    """For a command that builds a saved agent."""
    add_device_flag(parser)
    parser.add_argument("--allow_imports", action="store_true", help="let a saved config import modules")


def add_strict_flag(parser: Parser) -> None:
    parser.add_argument("--strict", action="store_true", help="refuse where results may round differently")


def add_bindings_flag(parser: Parser, meaning: str) -> None:
    parser.add_argument("--gin_bindings", metavar="'Name.param=value'", help=meaning, **REPEATED)


def add_config_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("--gin", "--gin_files", metavar="FILE", help="a config; later files win", **REPEATED)
    add_bindings_flag(parser, "wins over the files")
    add("--env", metavar="ID", help="an Atari game, a Gymnasium id, or module:Id")
    add("--seed", type=whole_number, metavar="N")


def shorthands(flags: argparse.Namespace, *only: str) -> dict[str, Binding]:
    """The bindings that flags such as --seed are short for."""
    given = {flag: value for flag in only or _SHORTHANDS if (value := getattr(flags, flag, None)) is not None}
    return {_SHORTHANDS[flag]: Binding(value, f"--{flag}") for flag, value in given.items()}


def add_run_flags(parser: Parser) -> None:
    """Those of the train flags that mean the same for each run of a sweep."""
    add = parser.add_argument
    add("--steps", type=whole_number, metavar="N", help="agent steps over all environments; can be raised later")
    add("--checkpoint_every", type=_interval, metavar="5000|90s|10m", help="in steps or time (default: 5m)")
    add("--max_time", metavar="3h50m", help="save and exit with status 75 after this long")
    add(
        "--mirror",
        type=mirror_url,
        metavar="URL",
        help="keep a copy in s3://, gs:// or a folder, and resume from it",
    )
    add("--accept", metavar="KEY", help="go on despite this difference, and record it", **REPEATED)
    add_strict_flag(parser)


def add_train_flags(parser: Parser, *, needs_base_dir: bool) -> None:
    add = parser.add_argument
    add_config_flags(parser)
    default_folder = "" if needs_base_dir else " (default: runs/<config>-<env>-seed<N>)"
    add("--base_dir", type=path, metavar="DIR", required=needs_base_dir, help=f"the run folder{default_folder}")
    add_run_flags(parser)
    add("--fresh", action="store_true", help="move the old run aside and start again")
    add("--debug", action="store_true", help="run eagerly on one thread, with NaN checks, on a scratch copy")
    add("--dry_run", action="store_true", help="give the verdict and write nothing")
    add_build_flags(parser)


@contextlib.contextmanager
def training_request(flags: argparse.Namespace, *, has_origin: bool) -> Iterator["Request"]:
    """What the train flags ask for. Under --debug, that is a scratch copy of the run, which lasts for the block."""
    from runner.callbacks.calling import CALLER
    from runner.training.request import Request, on_scratch_copy

    caller = os.environ.pop(CALLER, None)  # So that no process started by the run takes it for its own.
    request = Request(
        files=flags.gin,
        bindings=flags.gin_bindings,
        shorthands=shorthands(flags),
        base_dir=flags.base_dir,
        mirror=flags.mirror,
        device=flags.device,
        accept=flags.accept,
        strict=flags.strict,
        fresh=flags.fresh,
        dry_run=flags.dry_run,
        allow_imports=flags.allow_imports,
        arguments=flags.arguments,
        caller=int(caller) if caller else None,
    )
    scratch = on_scratch_copy(request, has_origin=has_origin)
    try:
        with scratch if flags.debug else contextlib.nullcontext(request) as request:
            yield request
    except RestartRequired as restart:
        restart.variables |= {CALLER: caller} if caller else {}
        raise


def add_play_flags(parser: Parser, episodes_help: str) -> None:
    add = parser.add_argument
    add_checkpoint_flags(parser)
    add("--episodes", type=whole_number, metavar="N", help=f"{episodes_help} (default: the run's Evaluation.episodes)")
    add("--seed", type=whole_number, metavar="N", default=0, help="of the episodes (default: 0)")
    add("--env", metavar="ID", help="play this environment (default: that of the run's evaluations)")
    add_bindings_flag(parser, "wins over the saved config")
    add_build_flags(parser)


def load_from(flags: argparse.Namespace) -> "Loaded":
    from runner.playing.loading import load
    from runner.training.request import Request

    env = {} if flags.env is None else {"Evaluation.id": Binding(flags.env, "--env")}
    request = Request(bindings=flags.gin_bindings, shorthands=env, allow_imports=flags.allow_imports)
    return load(flags.path, flags.step, request, flags.device)


def require_writable(folder: Path, flag: str) -> None:
    """Called before any playing, which may take long. `flag` begins the message."""
    from runner.storage.finding import nearest_existing, require_usable_path

    require_usable_path(folder, flag)
    existing = nearest_existing(folder)
    require(os.access(existing, os.R_OK | os.W_OK), f"{flag}: you may not write to {existing}. Choose another.")


def path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty. Is a shell variable unset?")
    if is_url(text):
        raise argparse.ArgumentTypeError("this must be a local path, not a URL. For a run in a bucket, see --mirror.")
    return Path(text).expanduser()


def path_or_url(text: str) -> Path | str:
    """`main` opens it, if it is a mirror."""
    return text if is_url(text) else path(text)


def whole_number(text: str) -> int:
    # Any other comma parts a list, as in a sweep's --seed 0,1,2.
    plain = text.replace(",", "") if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", text) else text
    try:
        number = float(plain) if "e" in plain.lower() else int(plain)
        if math.isfinite(number) and number == int(number) >= 0:
            return int(number)
    except (ValueError, OverflowError):
        pass
    hint = " Only `sweep` takes lists, of seeds among others." if "," in text else ""
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number like 5000 or 1e6.{hint}")


def _interval(text: str) -> int | str:
    return whole_number(text) if text[-1:].isdigit() else text


def _step(text: str) -> int | str:
    return text if text == "best" else whole_number(text)
