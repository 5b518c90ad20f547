"""Asks git which commit some code is at, and how it differs from that commit."""

import contextlib
import difflib
import functools
import os
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from runner.system import secrets

MAX_DIFF_BYTES = 2**20
_CODE = ("*.py", "*.gin")
_SECONDS = 20


class Checkout(NamedTuple):
    """`name` is its folder's, `changed` lists the files that differ from the commit, and `diff` covers those in use."""

    name: str
    commit: str | None
    changed: list[str]
    diff: str

    def of_modules(self, endings: Iterable[str]) -> "Checkout":
        """With the diff of only the configs, and of the modules whose paths end like this."""
        wanted = (".gin", *(f"/{each}" for each in endings))
        parts = re.split(r"^(?=diff --git )", self.diff, flags=re.MULTILINE)
        return self._replace(diff="".join(part for part in parts if part.partition("\n")[0].endswith(wanted)))


def checkouts(files: Iterable[Path]) -> list[Checkout]:
    """Of the repositories that hold these files. A file that git does not track yet counts as new."""
    found = []
    for root, used in _by_root(files).items():
        # As without git, or in another user's repository.
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            found.append(_checkout(root, used))
    return found


def ignored(files: Iterable[Path]) -> set[Path]:
    """Those that their owner keeps out of git, perhaps for a secret, by their resolved paths."""
    found = set()
    for root, used in _by_root(files).items():
        with contextlib.suppress(OSError, subprocess.SubprocessError):  # Git also fails if it ignores none.
            names = _git(root, "check-ignore", "-z", "--stdin", given=b"\0".join(map(os.fsencode, used)))
            found |= set(map(Path, names.split("\0")[:-1]))
    return found


def _by_root(files: Iterable[Path]) -> dict[Path, list[Path]]:
    @functools.cache
    def root_of(folder: Path) -> Path | None:
        if os.path.exists(folder / ".git"):
            return folder
        return root_of(folder.parent) if folder.name else None

    by_root: dict[Path, list[Path]] = {}
    for file in map(Path, sorted(set(map(os.path.realpath, files)))):
        if root := root_of(file.parent):
            by_root.setdefault(root, []).append(file)
    return by_root


def _checkout(root: Path, used: list[Path]) -> Checkout:
    """Other files may be large or hold secrets, so only their names are noted."""
    commit = _git(root, "rev-list", "--ignore-missing", "--max-count=1", "HEAD", "--").strip() or None
    code = {file.relative_to(root).as_posix(): file for file in used if f"*{file.suffix}" in _CODE}
    changed, diff, committed = [], "", set()
    if commit:
        changed = _git(root, "diff-index", "--name-only", "-z", "-G.", "HEAD", "--").split("\0")[:-1]
        committed = set(_git(root, "ls-files", "-z", "--", *_CODE).split("\0"))
    if edited := [f":(literal){name}" for name in changed if name in code]:
        diff = _git(root, "-c", "core.quotePath=off", "diff-index", "--patch", "HEAD", "--", *edited)
    new = {name: file for name, file in code.items() if name not in committed}
    private = ignored(new.values())
    for name, file in new.items():
        changed.append(name)
        if file not in private:
            lines = [f"{line}\n" for line in file.read_text("utf-8", "replace").splitlines()]
            diff += f"diff --git a/{name} b/{name}\nnew file mode 100644\n"
            diff += "".join(difflib.unified_diff([], lines, "/dev/null", f"b/{name}"))
    if len(diff) > MAX_DIFF_BYTES:
        diff = f"{diff[:MAX_DIFF_BYTES]}\n[cut off]\n"
    return Checkout(root.name, commit, changed, secrets.hidden_in_code(diff))


def _git(root: Path, *arguments: str, given: bytes = b"") -> str:
    # A git hook that starts a run has variables that name its own repository.
    env = {
        name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")
    }
    command = ["git", "-C", str(root), *arguments]
    done = subprocess.run(command, env=env, input=given, capture_output=True, timeout=_SECONDS, check=True)
    return done.stdout.decode(errors="replace")
