"""The Python API: train or resume, check an agent, and open a run's policy, environment, metrics and replay."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from runner import child
from runner.system.errors import DamageError, RunnerError, UsageError, naming_missing_packages, require

if TYPE_CHECKING:
    import gymnasium

    from runner.experience.episodes import ReplayEpisodes
    from runner.interface.callback import Callback
    from runner.playing.guest import Player
    from runner.storage.layout import Location

_Path: TypeAlias = str | os.PathLike[str]
_Bindings: TypeAlias = str | Sequence[str] | Mapping[str, Any]
_Callback: TypeAlias = "Callback | Callable[[dict[str, Any]], object]"
_Model = TypeVar("_Model")
_Env = TypeVar("_Env")
_Item = TypeVar("_Item")
_KINDS = ("episode", "train", "eval")


def train(
    gin: _Path | Sequence[_Path] = (),
    *,
    gin_bindings: _Bindings = (),
    callbacks: "_Callback | Sequence[_Callback]" = (),
    base_dir: _Path | None = None,
    mirror: _Path | None = None,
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
    """Starts or resumes a run, and returns its folder once it is finished. The arguments are the train flags.

    It trains in a process of its own, but the `callbacks` run in yours.

    >>> run = runner.train("my_agent.gin", base_dir="runs/mine", steps=200)
    """
    arguments = _as_flags(gin=gin, gin_bindings=_lines(gin_bindings), env=env, seed=seed, steps=steps, device=device)
    arguments += _as_flags(base_dir=base_dir, mirror=mirror, checkpoint_every=checkpoint_every, max_time=max_time)
    arguments += _as_flags(accept=accept, strict=strict, fresh=fresh, allow_imports=allow_imports)
    return Path(child.run(arguments, callbacks if isinstance(callbacks, list | tuple) else [callbacks])["base_dir"])


def check(
    gin: _Path | Sequence[_Path],
    *,
    gin_bindings: _Bindings = (),
    env: str | None = None,
    seed: int | None = None,
    steps: float | None = None,
    device: str = "auto",
) -> None:
    """The command `check`, for a test. Raises `RunnerError` if the agent does not resume exactly."""
    flags = _as_flags(gin=gin, gin_bindings=_lines(gin_bindings), env=env, seed=seed, steps=steps, device=device)
    child.run(["check", *flags])


def learn(
    model: _Model,
    total_timesteps: float,
    *,
    base_dir: _Path,
    checkpoint_every: int | str = "5m",
    mirror: _Path | None = None,
    max_time: str | None = None,
    strict: bool = False,
    accept: str | Sequence[str] = (),
    trackers: Any = (),
    callback: Any = None,
    **arguments: Any,
) -> _Model:
    """In place of stable-baselines3's `model.learn`, which gets `callback` and the further `arguments`.

    Called again after any stop, it ends with the same weights. `trackers` is "wandb", "mlflow" or a list of them.
    """
    with naming_missing_packages("runner.learn"):
        from runner.adapters import sb3
    from runner.adapters.loop import Options

    options = Options(base_dir, checkpoint_every, mirror, max_time, strict, accept, trackers)
    sb3.learn(model, total_timesteps, callback, options, arguments, sys._getframe(1))
    return model


def record(env: _Env) -> _Env:
    """Marks the environment that a `resumable` loop trains in, and returns it. Call it before the first reset."""
    from runner.adapters import script

    script.record(env)
    return env


def resumable(
    items: Iterable[_Item],
    state: Any,
    *,
    base_dir: _Path,
    checkpoint_every: int | str = "5m",
    mirror: _Path | None = None,
    max_time: str | None = None,
    strict: bool = False,
    accept: str | Sequence[str] = (),
    trackers: Any = (),
) -> Iterator[_Item]:
    """The `items` of your training loop, from where it was last saved. The other arguments are those of `learn`.

    `state` is `globals()`, or an object that holds all of it. The variables of the function around the loop count too.
    """
    from runner.adapters import script
    from runner.adapters.loop import Options

    options = Options(base_dir, checkpoint_every, mirror, max_time, strict, accept, trackers)
    return script.resumable(items, state, options, sys._getframe(1))


def log(values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
    """Adds numbers to the log of the running `resumable` loop or `learn`. Each line has their means since the last."""
    from runner.adapters import script

    script.log({**(values or {}), **more})


def _lines(bindings: _Bindings) -> list[str]:
    from runner.config.values import as_bindings

    if isinstance(bindings, Mapping):
        return as_bindings(bindings)
    return [bindings] if isinstance(bindings, str) else list(bindings)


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
    gin_bindings: _Bindings = (),
    allow_imports: bool = False,
) -> "Player":
    """The policy of a run, a checkpoint or an export, as a `Player`. The arguments are those of `eval`.

    >>> policy = runner.load_policy(run, allow_imports=True)  # to import your agent
    >>> env = runner.make_env(run, allow_imports=True)
    >>> observation, info = env.reset(seed=0)
    >>> observation, *rest = env.step(policy(observation).action)
    """
    from runner.playing.guest import Player
    from runner.training.request import Request

    request = Request(bindings=_lines(gin_bindings), allow_imports=allow_imports)
    with _opened(path) as folder:
        return Player(folder, _checked(step), request, seed)


def make_env(
    path: _Path,
    *,
    evaluation: bool = False,
    render_mode: str | None = None,
    step: int | str | None = None,
    gin_bindings: _Bindings = (),
    allow_imports: bool = False,
) -> "gymnasium.Env":
    """The run's Gymnasium environment as its policy sees it: wrapped, stacked and normalized.

    It is that of training, unless you ask for that of `evaluation`.
    """
    from runner.playing import guest_env
    from runner.training.request import Request

    request = Request(bindings=_lines(gin_bindings), allow_imports=allow_imports)
    with _opened(path) as folder:
        return guest_env.make_env(folder, _checked(step), request, held_out=evaluation, render_mode=render_mode)


def read_replay(path: _Path, *, step: int | None = None, name: str | None = None) -> "ReplayEpisodes":
    """A sequence of the `ReplayEpisode`s in a run's replay. Of several replays, `name` picks one: "agent.replay"."""
    from runner.experience.episodes import ReplayEpisodes, replays_in
    from runner.interface.specs import ArraySpec
    from runner.storage.finding import read_checkpoint

    with _opened(path) as folder:
        checkpoint, state = read_checkpoint(
            folder, _checked(step), lambda found: (found, found.is_whole and found.read_state())
        )
        if not state:
            raise UsageError(f"{checkpoint} holds the policy alone, with no replay. Pass a run that is not pruned.")
    replays = dict(replays_in(state["agent"])) or dict(replays_in(state.get("parts", {})))
    require(replays, f"{checkpoint.record.fingerprint['agent']} keeps no runner.Replay in its state.")
    require(
        name in replays or (name is None and len(replays) == 1),
        f"Pass the name of one of the replays in {path}: {', '.join(replays)}.",
    )
    observation = {
        key.removeprefix("env."): ArraySpec.parse(value)
        for key, value in checkpoint.record.fingerprint.items()
        if key.startswith("env.observation")
    }
    return ReplayEpisodes(replays[name or next(iter(replays))], observation)


def _checked(step: int | str | None) -> int | str | None:
    require(step == "best" or not isinstance(step, str), f"The step must be a number or 'best', not {step!r}.")
    return step


@contextlib.contextmanager
def _opened(path: _Path, files: Sequence[str] = ()) -> "Iterator[Location]":
    """The path as a local folder, also if it is a mirror. Errors have the command line's words."""
    from runner.mirror import view

    try:
        with naming_missing_packages(str(path)), view.opened(path, files) as folder:
            yield folder
    except RunnerError as error:
        if str(error) == error.message:
            raise
        # Gin has wrapped it in a class that adds memory addresses.
        plain = RunnerError if error.exit_status != UsageError.exit_status else UsageError
        raise plain(error.message) from None


def read_metrics(path: _Path, kind: str | None = None) -> list[dict[str, Any]]:
    """The lines of a run's log: all, or those of the kind "episode", "train" or "eval".

    >>> returns = [line["return"] for line in runner.read_metrics(run, "episode")]
    """
    from runner.storage.finding import find_runs
    from runner.storage.layout import METRICS

    require(kind in (None, *_KINDS), f"There are no metrics of the kind {kind!r}. The kinds are {', '.join(_KINDS)}.")
    with _opened(path, [METRICS]) as folder:
        run, *others = find_runs([folder])
        require(not others, f"{path} holds {1 + len(others)} runs. Pass one of them, such as {run}.")
        try:
            return [line for line in run.lines() if kind in (None, line["kind"])]
        except OSError as error:
            raise DamageError(f"Cannot read {run.location / METRICS}: {error.strerror}.") from None
