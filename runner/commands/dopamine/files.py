"""Finds the files of the Dopamine iteration that a person means by a path."""

import contextlib
import dataclasses
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from runner.storage.checkpoint import catalog, locate
from runner.system.errors import DamageError, UsageError, require

_FOLDER = "checkpoints"
_VARIABLES = r"tf_ckpt-(\d+)\..+"
_NUMBERED = re.compile(r"(?:tf_ckpt-|(?:.+_)?ckpt\.|sentinel_checkpoint_complete\.|log_)(\d+)(?:\..+)?")

WITHOUT_IT = "To import the network alone:  add --weights_only"


@dataclasses.dataclass(frozen=True)
class Iteration:
    """The files need not exist: Dopamine's published checkpoints are the variables alone."""

    folder: Path
    number: int

    @property
    def variables(self) -> Path:
        """The prefix of TensorFlow's files."""
        return self.folder / f"tf_ckpt-{self.number}"

    @property
    def counters(self) -> Path:
        return self.folder / f"ckpt.{self.number}"

    def replay_file(self, name: str) -> Path:
        return self.folder / f"{name}_ckpt.{self.number}.gz"


def find(path: Path) -> Iteration:
    """A numbered file means its iteration. A folder, or another file in it, means the newest complete one."""
    numbered = None if os.path.isdir(path) else _NUMBERED.fullmatch(path.name)
    if not (numbered and os.path.exists(path.parent)):
        locate.require_exists(path)
    start = path if os.path.isdir(path) else path.parent
    folders = [start, start / _FOLDER]
    if start.resolve().name == "logs":
        folders.append(start.resolve().parent / _FOLDER)
    folder = next((each for each in folders if _numbers(each, _VARIABLES)), None)
    if folder is None:
        is_ours = catalog.entries(start) or catalog.entries(start.parent) or locate.is_checkpoint(start)
        require(not is_ours, f"{path} is from this runner, not Dopamine. To start a run from it, use fork.")
        raise UsageError(
            f"{start} holds no TensorFlow checkpoint of Dopamine: looked for tf_ckpt-N.index there and in "
            f"{_FOLDER}/. Those of its JAX agents cannot be imported.{locate.nearby(start)}"
        )

    saved = _numbers(folder, _VARIABLES)
    complete = saved & _numbers(folder, r"sentinel_checkpoint_complete\.(\d+)")
    number = int(numbered[1]) if numbered else max(complete or saved)
    listing = ", ".join(map(str, sorted(saved)))
    require(number in saved, f"{folder} has no weights of iteration {number}. It has those of: {listing}.")
    return Iteration(folder, number)


def _numbers(folder: Path, pattern: str) -> set[int]:
    try:
        matches = [re.fullmatch(pattern, name) for name in os.listdir(folder)]
    except (FileNotFoundError, NotADirectoryError):
        return set()
    except OSError as error:
        raise UsageError(f"Cannot list {folder}: {error.strerror}.") from None
    return {int(match[1]) for match in matches if match}


def damaged(path: Path, why: object, way_out: str = WITHOUT_IT) -> DamageError:
    return DamageError(
        f"Cannot import {path}: {str(why).rstrip('.')}.\n"
        f"Copy it again, or pass a file of another iteration. {way_out}".rstrip()
    )


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns what a missing, short or altered file raises into an error that names it."""
    try:
        yield
    except EOFError:
        raise damaged(path, "it is cut short") from None
    except OSError as error:
        raise damaged(path, error.strerror or f"it is damaged ({error})") from None
    except (ValueError, zlib.error) as error:
        raise damaged(path, f"it is damaged ({error})") from None
