"""The Python API: train or resume, check an agent, load a policy, read metrics."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from runner import child
from runner.system.errors import DamageError, RunnerError, UsageError, require

if TYPE_CHECKING:
    from runner.tools.playing.player import Player

_Path: TypeAlias = str | os.PathLike[str]
_KINDS = ("episode", "train", "eval")


def train(
    gin: _Path | Sequence[_Path] = (),
    *,
    gin_bindings: str | Sequence[str] = (),
    base_dir: _Path | None = None,
    env: str | None = None,
    seed: int | None = None,
    steps: float | None = None,
    checkpoint_every: int | str | None = None,
    max_time: str | None = None,
    device: str = "auto",
    accept: str | Sequence[str] = (),
    strict: bool = False,
    fresh: bool = False,
    allow_imports: bool = False,
) -> Path:
    """Starts the run or resumes it, and returns its folder once it is finished. The arguments are the train flags.

    It trains in a process of its own, so nothing that this one did with gin or a framework can change a bit.
    """
    arguments = _as_flags(gin=gin, gin_bindings=gin_bindings, env=env, seed=seed, steps=steps, device=device)
    arguments += _as_flags(base_dir=base_dir, checkpoint_every=checkpoint_every, max_time=max_time)
    arguments += _as_flags(accept=accept, strict=strict, fresh=fresh, allow_imports=allow_imports)
    return Path(child.run(arguments)["base_dir"])


def check(
    gin: _Path | Sequence[_Path],
    *,
    gin_bindings: str | Sequence[str] = (),
    env: str | None = None,
    seed: int | None = None,
    steps: float | None = None,
    device: str = "auto",
) -> None:
    """The command `check`, for a test. Where the runs differ, it raises RunnerError with the step and the cause."""
    child.run(["check", *_as_flags(gin=gin, gin_bindings=gin_bindings, env=env, seed=seed, steps=steps, device=device)])


def _as_flags(**flags: Any) -> list[str]:
    arguments = []
    for name, given in flags.items():
        for value in given if isinstance(given, list | tuple) else [given]:
            if isinstance(value, float) and value.is_integer():
                value = int(value)
            if value is not None and value is not False:
                arguments.append(f"--{name}" if value is True else f"--{name}={value}")
    return arguments


def load_policy(
    path: _Path,
    *,
    step: int | str | None = None,
    seed: int = 0,
    gin_bindings: str | Sequence[str] = (),
    allow_imports: bool = False,
) -> "Player":
    """The policy of a run, a checkpoint or an export. The arguments are those of `eval`."""
    from runner.tools.playing.player import Player
    from runner.training.request import Request

    require(step == "best" or not isinstance(step, str), f"The step must be a number or 'best', not {step!r}.")
    bindings = [gin_bindings] if isinstance(gin_bindings, str) else gin_bindings
    try:
        return Player(Path(path).expanduser(), step, Request(bindings=bindings, allow_imports=allow_imports), seed)
    except RunnerError as error:
        if str(error) == error.message:
            raise
        # Gin has wrapped it in a class that adds memory addresses.
        plain = RunnerError if error.exit_status != UsageError.exit_status else UsageError
        raise plain(error.message) from None


def read_metrics(path: _Path, kind: str | None = None) -> list[dict[str, Any]]:
    """The lines of a run's log: all, or those of the kind "episode", "train" or "eval". The run may be live."""
    from runner.storage.find_runs import find_runs
    from runner.storage.metrics_reader import read_lines
    from runner.storage.run_folder import METRICS

    require(kind in (None, *_KINDS), f"There are no metrics of the kind {kind!r}. The kinds are {', '.join(_KINDS)}.")
    run, *others = find_runs([Path(path).expanduser()])
    require(not others, f"{path} holds {1 + len(others)} runs. Pass one of them, such as {run}.")
    try:
        return [line for line in read_lines(run) if kind in (None, line["kind"])]
    except OSError as error:
        raise DamageError(f"Cannot read {run / METRICS}: {error.strerror}.") from None
