"""Failures that users can act on: each prints as its message alone and has its own exit status."""

import difflib
import shlex
import sys
from collections.abc import Iterable

EXIT_STOPPED = 75


class RunnerError(Exception):
    exit_status = 1

    def __init__(self, message: str, *, summary: str = "") -> None:
        super().__init__(message)
        # Kept apart from str(error), to which gin appends memory addresses.
        self.message = message
        self.summary = summary or message.partition("\n")[0]  # One line, for `status`.


class DivergedError(RunnerError):
    """The weights are no longer finite."""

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
    """A bad flag, config or path. The message names the cause and the way out."""

    exit_status = 2


class BadReturnError(UsageError):
    """An environment returned what its spaces or Gymnasium's interface do not allow."""


class SecondEnvironmentError(UsageError):
    """An environment could be built once, but not again."""


class RefusedError(RunnerError):
    """The saved run and the requested one differ in a way that matters."""

    exit_status = 3


class StorageError(RunnerError):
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
    if not condition:
        raise UsageError(message)


def require_positive(settings: object, *names: str) -> None:
    """Checks attributes of a gin configurable. None, for "not set", passes."""
    for name in names:
        value = getattr(settings, name)
        require(value is None or value > 0, f"{type(settings).__name__}.{name} must be above 0, not {value}.")


def require_fraction(settings: object, *names: str) -> None:
    for name in names:
        value = getattr(settings, name)
        require(0 <= value <= 1, f"{type(settings).__name__}.{name} must be from 0 to 1, not {value}.")


def pip_install(*requirements: str) -> str:
    """The command that installs into this Python, whose environment need not be the shell's."""
    return shlex.join([sys.executable, "-m", "pip", "install", *requirements])


def did_you_mean(given: str, choices: Iterable[str]) -> str:
    """A sentence to append that names the nearest choice, or "" if none is near."""
    by_lower_case = {choice.lower(): choice for choice in sorted(choices)}
    nearest = difflib.get_close_matches(given.lower(), by_lower_case, n=1, cutoff=0.5)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""
