"""Where a start came from: its command line, and the state in git of the code that it runs."""

import contextlib
import difflib
import hashlib
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.fingerprint.usage import USAGE
from runner.fingerprint.verdict import Difference
from runner.storage.layout import archived_diff, archived_source
from runner.storage.record import private_command
from runner.storage.run_folder import RunFolder
from runner.storage.saved_run import SavedRun
from runner.system import disk, project
from runner.system.project import ROOT, is_installed, owner_of
from runner.system.source_hash import SOURCES, Source
from runner.system.text import printable

# In a sweep's copy of the code, which git knows nothing of.
_FROZEN = ".provenance.json"
_MAX_LINES = 40


class Provenance:
    """`files` are the config files. Take it once the fingerprint has been taken, which finds the code.

    It keeps no text of a file that the run has not loaded, since that may hold anything.
    """

    def __init__(self, arguments: Sequence[str], files: Iterable[str]) -> None:
        self._archived: set[str] = set()
        self._commands = {"command": command_line(arguments)}
        self._frozen = frozen = _read_frozen(ROOT)
        USAGE.found()  # Notes the modules that have been loaded.
        code = [each.file for each in _loaded(SOURCES).values() if not is_installed(each.file)]
        if frozen:
            self._commands["sweep_command"] = frozen["command"]
            inner = [str(file.relative_to(ROOT)) for file in code if file.is_relative_to(ROOT)]
            self._checkouts = [project.Checkout(*each).of_modules(inner) for each in frozen["checkouts"]]
        else:
            configs = [file for file in map(Path, files) if file.is_file() and not is_installed(file)]
            self._checkouts = project.checkouts([*code, *configs])

    def as_event(self) -> dict[str, Any]:
        """For the history, where a hash stands for each diff."""
        return self._commands | {
            "git": [
                {
                    "name": name,
                    "commit": commit,
                    "changed": changed[:_MAX_LINES],
                    "diff": _digest(diff) if diff else None,
                }
                for name, commit, changed, diff in self._checkouts
            ]
        }

    def archive(self, folder: RunFolder, fingerprint: Mapping[str, Any]) -> None:
        """Keeps the diffs, and the source of the fingerprint's modules, of which more are found as a run goes on."""
        diffs = {archived_diff(_digest(each.diff)): each.diff.encode() for each in self._checkouts if each.diff}
        sources = _loaded(
            {
                archived_source(key.removeprefix("source."), digest): SOURCES[digest]
                for key, digest in fingerprint.items()
                if key.startswith("source.") and digest in SOURCES
            }
        )
        if (names := diffs.keys() | sources.keys()) - self._archived:
            if self._frozen:
                private = {(ROOT / name).resolve() for name in self._frozen["ignored"]}
            else:
                private = project.ignored_by_git(each.file for each in sources.values() if not is_installed(each.file))
            texts = {name: each.text for name, each in sources.items() if each.file.resolve() not in private}
            folder.add_code(diffs | texts)
            self._archived |= names


def command_line(arguments: Sequence[str]) -> str:
    return private_command(["python", *arguments])


def freeze(folder: Path, originals: Mapping[Path, Path], configs: Iterable[Path]) -> None:
    """Notes beside a sweep's copy of the code where its files came from. What is noted already stays.

    `originals` gives each file's path within the copy.
    """
    frozen = _read_frozen(folder) or {
        "command": command_line(["-m", "runner", *sys.argv[1:]]),
        "checkouts": [],
        "ignored": [],
    }
    files = [file for file in (*originals, *configs) if not is_installed(file)]
    new, ignored = [list(each) for each in project.checkouts(files)], project.ignored_by_git(files)
    frozen["ignored"] += [str(inner) for file, inner in originals.items() if file.resolve() in ignored]
    frozen["checkouts"] += [each for each in new if each not in frozen["checkouts"]]
    disk.replace_file(folder / _FROZEN, json.dumps(frozen).encode())


def edited_lines(run: SavedRun, differences: Iterable[Difference], other_run: SavedRun | None = None) -> list[str]:
    """For each edited module, a diff from the saved source to this process's, or to that of `other_run`."""
    edits = [each for each in differences if each.key.startswith("source.") and each.saved and each.current]
    texts = run.code() | (other_run.code() if other_run else {}) if edits else {}
    shown = []
    for key, saved, current in ((each.key, each.saved, each.current) for each in edits):
        module = key.removeprefix("source.")
        then, now = (texts.get(archived_source(module, digest)) for digest in (saved, current))
        now = SOURCES[current].text if current in SOURCES else now
        if then is not None and now is not None:
            before, after = (text.decode(errors="replace").splitlines() for text in (then, now))
            lines = list(difflib.unified_diff(before, after, n=1, lineterm=""))[2:]
            shown += [f"The changed lines of {module}:", *excerpt(lines)]
    return shown


def excerpt(lines: Sequence[str]) -> list[str]:
    more = [f"  ... and {len(lines) - _MAX_LINES:,} more lines"] if len(lines) > _MAX_LINES else []
    return [*("  " + printable(line.expandtabs(4)[:200]) for line in lines[:_MAX_LINES]), *more]


def _loaded(sources: Mapping[str, Source]) -> dict[str, Source]:
    """The fingerprint also covers modules that a function would import, if it were called."""
    return {
        name: each
        for name, each in sources.items()
        if owner_of(str(each.file)) != "user" or each.file.resolve() in USAGE.loaded_files
    }


def _read_frozen(folder: Path) -> dict[str, Any] | None:
    with contextlib.suppress(OSError, ValueError):
        return dict(json.loads((folder / _FROZEN).read_bytes()))
    return None


def _digest(diff: str) -> str:
    return hashlib.sha256(diff.encode()).hexdigest()[:16]
