"""Failures that users can act on: each prints as its message alone and has its own exit status."""

import contextlib
import difflib
import shlex
import signal
import sys
from collections.abc import Iterable, Iterator

EXIT_STOPPED = 75

_VIDEO = ("imageio-ffmpeg>=0.6", "pygame-ce>=2.5")
# What to install for each module that may be missing. These are the extras of setup.cfg, spelt out, since pip knows an
# extra's name only in a checkout.
OPTIONAL_MODULES = {
    "ale_py": ("ale-py>=0.12,<0.13",),
    "box2d": ("box2d>=2.3.10",),
    "envpool": ("envpool>=1.2.4",),
    "gcsfs": ("gcsfs>=2025.9",),
    "gym": ("gym",),
    "imageio_ffmpeg": _VIDEO,
    "jax": ("jax>=0.6", "optax>=0.2.4"),
    "keras": ("keras",),
    "matplotlib": ("matplotlib>=3.9",),
    "mlflow": ("mlflow>=3.7",),
    "mujoco": ("gymnasium[mujoco]",),
    "optax": ("optax>=0.2.4",),
    "optuna": ("optuna>=4",),
    "pygame": _VIDEO,
    "pyspiel": ("open-spiel>=1.6",),
    "s3fs": ("s3fs>=2025.9",),
    "stable_baselines3": ("stable-baselines3>=2.9",),
    "tensorflow": ("tensorflow>=2.22,<2.23",),
    "torch": ("torch>=2.6",),
    "vizdoom": ("vizdoom>=1.3",),
    "wandb": ("wandb>=0.22",),
}


class RunnerError(Exception):
    """The base of these errors. A command prints its `message`, and ends with its `exit_status`."""

    exit_status = 1

    def __init__(self, message: str, *, summary: str = "") -> None:
        super().__init__(message)
        # Kept apart from str(error), to which gin appends memory addresses.
        self.message = message
        self.summary = summary or message.partition("\n")[0]  # One line, for `status`.


class DivergedError(RunnerError):
    """The weights are no longer finite. An agent may raise `DivergedError(what)` too."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"Training diverged: {what} is no longer finite. The last checkpoint is intact.\n"
            "The same command would diverge again; resume with a lower learning rate and --accept, or fork the run."
        )
        self.what = what

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (self.what,)


class WorkerError(RunnerError):
    """An environment's worker process raised, died or hangs."""

    def __init__(self, message: str, *, is_lost: bool = True, summary: str = "") -> None:
        super().__init__(message, summary=summary)
        self.is_lost = is_lost


class UsageError(RunnerError):
    """A bad flag, config or path, or a missing package."""

    exit_status = 2


class MissingPackageError(UsageError, ImportError):
    """One of the OPTIONAL_MODULES is needed, and is not installed."""


class BadReturnError(UsageError):
    """An environment returned what its spaces or Gymnasium's interface do not allow.

    Attributes:
        row: Where it lies, if it was found in an array of many rows.
    """

    row: int | None = None


class SecondEnvironmentError(UsageError):
    """An environment could be built once, but not again."""


class RefusedError(RunnerError):
    """The saved run differs from the requested one."""

    exit_status = 3


class StorageError(RunnerError):
    """A disk or a mirror failed, or saved files are damaged."""

    exit_status = 4


class DamageError(StorageError):
    """Saved files are missing or are not what was written."""


class DiskError(StorageError):
    """The disk refuses a write."""


class MirrorError(StorageError):
    """A mirror cannot be reached, or denies access."""


class BusyError(RunnerError):
    """Another live process holds the run."""

    exit_status = 5


class StoppedError(RunnerError):
    """A signal or the time limit stopped the run. The same call resumes it."""

    exit_status = EXIT_STOPPED


class RestartRequired(BaseException):
    """No failure: the command has changed nothing yet, and must start again with these environment variables."""

    def __init__(self, variables: dict[str, str]) -> None:
        super().__init__(f"Start Python with {variables}.")
        self.variables = variables


def last_words(error: Exception) -> str:
    """One line."""
    return error.summary if isinstance(error, RunnerError) else f"{type(error).__name__}: {error}".splitlines()[0]


def require(condition: object, message: str) -> None:
    """Raises `UsageError` unless the condition holds."""
    if not condition:
        raise UsageError(message)


def require_positive(settings: object, *names: str) -> None:
    """Requires that these attributes are above 0, or None."""
    for name in names:
        value = getattr(settings, name)
        require(value is None or value > 0, f"{type(settings).__name__}.{name} must be above 0, not {value}.")


def require_fraction(settings: object, *names: str) -> None:
    """Requires that these attributes are from 0 to 1."""
    for name in names:
        value = getattr(settings, name)
        require(0 <= value <= 1, f"{type(settings).__name__}.{name} must be from 0 to 1, not {value}.")


def pip_install(*requirements: str) -> str:
    """The command that installs into this Python, whose environment need not be the shell's."""
    return shlex.join([sys.executable, "-m", "pip", "install", *requirements])


def needs_package(who: str, module: str) -> MissingPackageError:
    return MissingPackageError(f"{who} needs {module}. To install it:  {pip_install(*OPTIONAL_MODULES[module])}")


def missing_module(error: BaseException | None) -> str | None:
    """The optional module whose absence caused `error`, also where gin or Gymnasium raised another in its place."""
    if isinstance(error, ModuleNotFoundError):
        if error.name is None:
            return missing_module(error.__context__)
        return error.name if error.name in OPTIONAL_MODULES else None
    return missing_module(error.__cause__) if error else None


@contextlib.contextmanager
def naming_missing_packages(who: str) -> Iterator[None]:
    """Turns the failure to import an optional module, at any depth, into a message that says what to install.

    Every way into the runner is inside one of these, so other code simply imports what it needs.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, RunnerError) or not (module := missing_module(error)):
            raise
        raise needs_package(who, module) from None


def did_you_mean(given: str, choices: Iterable[str]) -> str:
    """A sentence to append that names the nearest choice, or "" if none is near."""
    by_lower_case = {choice.lower(): choice for choice in sorted(choices)}
    nearest = difflib.get_close_matches(given.lower(), by_lower_case, n=1, cutoff=0.5)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""


def error_for(status: int, message: str | None) -> RunnerError:
    if message is None:
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        message = f"The training process {how}. The last checkpoint, if there is one, is intact."
    kinds = {kind.exit_status: kind for kind in (UsageError, RefusedError, StorageError, BusyError, StoppedError)}
    error = kinds.get(status, RunnerError)(message)
    error.exit_status = status
    return error
