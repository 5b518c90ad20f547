"""What the user's code really uses: the data files that it reads, its modules, and its libraries.

The results are fingerprint keys. More are found as a run goes on, and a resume recomputes each saved one.
"""

import ast
import collections
import contextlib
import functools
import hashlib
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from runner.backends import lookup
from runner.fingerprint.code import distributions_of, version_of
from runner.system.audit import AUDIT, open_files, stamp_of
from runner.system.project import is_installed, own_packages
from runner.system.secrets import is_secret_file
from runner.system.source_hash import Imports, read_source
from runner.system.spared_files import real_name

MISSING = "missing"
WRITTEN = "written by the run"
# Lists the modules that count although nothing uses their names, since importing them does something.
IMPORTED_FOR_EFFECT = "imported_for_effect"

_SYSTEM_FOLDERS = ("/etc", "/proc", "/sys", "/usr/lib", "/usr/share", "~/.config", "~/.cache/matplotlib")
_FOLDERS_OF_LIBRARIES = ("/dev", "/lib", "/run", "/usr", "/var", "~/.cache", "~/.nv", sys.prefix, sys.base_prefix)
# From this many files on, a folder's files with one suffix share one key, so that a data set does not bloat each save.
_MANY_FILES = 20


class Usage:
    """Turns what the audit hook sees into fingerprint keys. Each process has one instance, `USAGE`."""

    def __init__(self) -> None:
        self._began, self._folder = time.time(), Path.cwd()
        self._found: dict[str, str] = {}
        self._read_by_pattern: collections.Counter[str] = collections.Counter()
        self._written: set[Path] = set()
        self._writable: dict[Path, tuple[int, int] | None] = {}  # Not changed so far.
        self._hash_file = functools.cache(_hash_file)
        self.own_folders: list[Path] = []  # Files in them never count as data.
        self.overlooked: set[str] = set()  # The keys of modules that only callbacks import.
        self.modules_looked_up: set[str] = set()  # The user's, which a saved run had loaded.
        self.loaded_files: set[Path] = set()  # Those of the user's modules that have run, here or in a worker.

    def watch(self) -> None:
        """Starts the audit hook. Call it before any of the user's code is imported."""
        if not AUDIT.is_started:
            self._began, self._folder = time.time(), Path.cwd()
            AUDIT.start()

    def found(self) -> dict[str, str]:
        """All keys so far. Each file is hashed once, by the first call after it was opened."""
        if AUDIT.is_started:
            AUDIT.note_open_files()
        self._note_changed_files()
        while accesses := AUDIT.take_accesses():
            self._writable = dict(accesses.writable) | self._writable
            self._note_changed_files()
            for file in sorted(accesses.read | set(filter(self._may_be_data, accesses.held_open))):
                self._add_data(file)
            for file in accesses.modules:
                self._add_module(file)
            for package in accesses.packages - {*sys.stdlib_module_names, *own_packages()}:
                self._found |= {f"packages.{name}": version_of(name) for name in distributions_of(package)}
        return {key: value for key, value in self._found.items() if key not in self.overlooked}

    def outputs(self) -> dict[str, str]:
        """The files that the user's code has opened for writing: by its real path, the name of each."""
        self.found()
        return {os.path.realpath(file): str(file) for file in (*self._written, *self._writable)}

    def open_outputs(self) -> set[str]:
        """Those that are still open."""
        files = self.outputs()
        return {files[name] for each, _ in open_files() if (name := real_name(each)) in files}

    def look_up(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """The present values of a saved fingerprint's data files, modules and packages."""
        outputs = [key.removeprefix("data.") for key, then in saved.items() if then == WRITTEN]
        for name in outputs:
            self._note_written(self._locate(name) or self._folder / name)
        found, now = self.found(), dict[str, Any]()
        for key, then in saved.items():
            kind, _, name = key.partition(".")
            if kind == "data" and then == WRITTEN:
                now[key] = WRITTEN
            elif kind == "data":
                # A cache that this process has written anew counts by what it holds now.
                value = self._hash_data(name) if found.get(key, WRITTEN) == WRITTEN else found[key]
                namesakes = (each for other, each in found.items() if other.endswith(f"/{os.path.basename(name)}"))
                now[key] = then if value == MISSING and then in namesakes else value
            elif kind == "source" and name.partition(".")[0] not in own_packages():
                stem = name.replace(".", "/")
                file = self._locate(f"{stem}.py") or self._locate(f"{stem}/__init__.py")
                self.modules_looked_up |= {name} if file else set()
                if name not in saved.get(IMPORTED_FOR_EFFECT, ()):
                    now[key] = found.get(key) or (read_source(file).digest if file else None)
            elif kind == "packages":
                now[key] = version_of(name)
        return {key: value for key, value in now.items() if value is not None}

    def _note_changed_files(self) -> None:
        for file in [file for file, stamp in self._writable.items() if stamp_of(file) != stamp]:
            del self._writable[file]
            self._note_written(file)

    def _note_written(self, file: Path) -> None:
        if file not in self._written:
            self._written.add(file)
            name = self._name(file)
            if f"data.{name}" in self._found:
                self._found[f"data.{name}"] = WRITTEN
            if self._found.get(f"data.{_pattern_of(name)}", WRITTEN) != WRITTEN:
                self._add_pattern(file)

    def _may_be_data(self, file: Path) -> bool:
        """For a file that was found open. Outside the project, libraries and the system keep many of their own."""
        is_library = ".so" in file.suffixes
        if any(file.is_relative_to(root) for root in self._roots() if root not in (Path("/"), Path.home())):
            return not (is_library and file.is_relative_to(sys.prefix))
        return not is_library and not _lies_in(file, _FOLDERS_OF_LIBRARIES)

    def _add_data(self, file: Path) -> None:
        caches = map(Path, filter(None, (lookup.of_module(each).cache_folder() for each in lookup.loaded_engines())))
        is_ours = any(file.is_relative_to(os.path.abspath(each)) for each in (*self.own_folders, *caches))
        if is_ours or is_installed(file) or _is_system_file(file) or is_secret_file(file.name) or not file.is_file():
            return
        name = self._name(file)
        self._read_by_pattern[pattern := _pattern_of(name)] += 1
        if self._read_by_pattern[pattern] < _MANY_FILES:
            self._found[f"data.{name}"] = WRITTEN if self._is_output(file) else self._hash_files([file])
        elif f"data.{pattern}" not in self._found:
            self._add_pattern(file)

    def _add_pattern(self, member: Path) -> None:
        """The run's own few files among them get keys too, so that a resume leaves the same ones out."""
        files = _with_suffix(member.parent, member.suffix)
        outputs = set(filter(self._is_output, files))
        key = f"data.{_pattern_of(self._name(member))}"
        if len(outputs) < _MANY_FILES:
            self._found |= {f"data.{self._name(file)}": WRITTEN for file in outputs}
            self._found[key] = self._hash_files(file for file in files if file not in outputs)
        else:
            self._found[key] = WRITTEN

    def _add_module(self, file: Path) -> None:
        self.loaded_files.add(file.resolve())
        if file.is_file() and file not in self._written:
            name, source = Path(self._name(file)), read_source(file)
            if name.is_absolute() or "." in str(name.with_suffix("")):  # No import statement could name it.
                self._found[f"data.{name}"] = self._hash_files([file])
            else:
                self._found["source." + ".".join(name.with_suffix("").parts).removesuffix(".__init__")] = source.digest
            # A library that was loaded already does not load again, so the hook misses it.
            AUDIT.add(packages=set(_loaded_imports(source.imports)))

    def _is_output(self, file: Path) -> bool:
        """Whether the run wrote the file. The hook misses a subprocess's writes, so a new mtime counts too."""
        return file in self._written or self._began <= file.stat().st_mtime <= time.time()

    def _hash_data(self, name: str) -> str:
        folder, base = os.path.split(name)
        if base.startswith("*"):
            found = self._locate(folder)
            files = [each for each in _with_suffix(found, base[1:]) if not self._is_output(each)] if found else []
            return self._hash_files(files) if files else MISSING
        file = self._locate(name)
        return self._hash_files([file]) if file and file.is_file() else MISSING

    def _hash_files(self, files: Iterable[Path]) -> str:
        return hashlib.sha256(b"".join(self._hash_file(file, stamp_of(file)) for file in files)).hexdigest()[:16]

    def _roots(self) -> list[Path]:
        """The folders that file names are relative to, so that a project may be moved."""
        folders = [Path(os.path.abspath(each)) for each in sys.path]
        return [self._folder, *(each for each in folders if not is_installed(each))]

    def _name(self, file: Path) -> str:
        inner = [file.relative_to(root) for root in self._roots() if file.is_relative_to(root)]
        return str(min(inner, key=_depth, default=file))

    def _locate(self, name: str) -> Path | None:
        return next((root / name for root in self._roots() if os.path.exists(root / name)), None)


def _is_system_file(file: Path) -> bool:
    is_settings = str(file.parent) == os.path.expanduser("~") and file.name.startswith(".")
    return is_settings or _lies_in(file, _SYSTEM_FOLDERS)


def _lies_in(file: Path, folders: Iterable[str]) -> bool:
    return any(file.is_relative_to(os.path.expanduser(each)) for each in folders)


def _pattern_of(name: str) -> str:
    return os.path.join(os.path.dirname(name), f"*{Path(name).suffix}")


def _with_suffix(folder: Path, suffix: str) -> list[Path]:
    return sorted(each for each in folder.glob("*") if each.suffix == suffix and each.is_file())


def _depth(path: Path) -> int:
    return len(path.parts)


def _loaded_imports(imports: Imports) -> Iterator[str]:
    for node in imports:
        names = [each.name for each in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom) and not node.level:
            names = [node.module or ""]
        for package in (name.partition(".")[0] for name in names):
            if is_installed(Path(getattr(sys.modules.get(package), "__file__", None) or "")):
                yield package


def _hash_file(file: Path, stamp: object) -> bytes:
    """`stamp` is only for the cache around it."""
    with contextlib.suppress(OSError), file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").digest()
    return b""


USAGE = Usage()
