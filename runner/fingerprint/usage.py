"""What the user's code really uses: the data files that it reads, its modules, and its libraries.

The results are fingerprint keys. More are found as a run goes on, and a resume recomputes each saved one.
"""

import ast
import collections
import contextlib
import functools
import hashlib
import importlib.metadata
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from runner.system.audit import AUDIT
from runner.system.project import OWN_PACKAGES
from runner.system.source_hash import Imports, is_installed, read_source

MISSING = "missing"
WRITTEN = "written by the run"

_SYSTEM_FOLDERS = ("/etc", "/proc", "/sys", "/usr/lib", "/usr/share", "~/.config", "~/.cache/matplotlib")
# From this many files on, a folder's files with one suffix share one key, so that a data set does not bloat each save.
_MANY_FILES = 20


class Usage:
    """Turns what the audit hook sees into fingerprint keys. Each process has one instance, `USAGE`."""

    def __init__(self) -> None:
        self._began, self._folder = time.time(), Path.cwd()
        self._found: dict[str, str] = {}
        self._read_by_pattern: collections.Counter[str] = collections.Counter()
        self._written: set[Path] = set()
        self.run_folder: Path | None = None  # Files in it never count as data.
        self.overlooked: set[str] = set()  # The keys of modules that only callbacks import.

    def watch(self) -> None:
        """Starts the audit hook. Call it before any of the user's code is imported."""
        if not AUDIT.is_started:
            self._began, self._folder = time.time(), Path.cwd()
            AUDIT.start()

    def found(self) -> dict[str, str]:
        """All keys so far. Each file is hashed once, by the first call after it was opened."""
        while accesses := AUDIT.take_accesses():
            self._written |= accesses.written
            for file in accesses.written:
                if (key := f"data.{self._name(file)}") in self._found:
                    self._found[key] = WRITTEN
            for file in sorted(accesses.read):
                self._add_data(file)
            for file in accesses.modules:
                self._add_module(file)
            for package in accesses.packages - {*sys.stdlib_module_names, *OWN_PACKAGES}:
                self._found |= {f"packages.{name}": version_of(name) for name in _distributions(package)}
        return {key: value for key, value in self._found.items() if key not in self.overlooked}

    def look_up(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """The present values of a saved fingerprint's data files, modules and packages."""
        found, now = self.found(), {}
        for key, then in saved.items():
            kind, _, name = key.partition(".")
            if kind == "data":
                value = found.get(key) or self._hash_data(name)
                namesakes = (each for other, each in found.items() if other.endswith(f"/{os.path.basename(name)}"))
                is_moved = value == MISSING and then in namesakes
                now[key] = then if is_moved or WRITTEN in (then, value) or self._is_written(name) else value
            elif kind == "source" and name.partition(".")[0] not in OWN_PACKAGES:
                stem = name.replace(".", "/")
                file = self._locate(f"{stem}.py") or self._locate(f"{stem}/__init__.py")
                now[key] = found.get(key) or (read_source(file)[0] if file else None)
            elif kind == "packages":
                now[key] = version_of(name)
        return {key: value for key, value in now.items() if value is not None}

    def _add_data(self, file: Path) -> None:
        is_ours = self.run_folder is not None and file.is_relative_to(os.path.abspath(self.run_folder))
        if is_ours or is_installed(file) or _is_system_file(file) or not file.is_file():
            return
        name = self._name(file)
        pattern = os.path.join(os.path.dirname(name), f"*{file.suffix}")
        self._read_by_pattern[pattern] += 1
        if self._read_by_pattern[pattern] < _MANY_FILES:
            self._found[f"data.{name}"] = WRITTEN if self._is_output(file) else _hash_files([file])
        elif f"data.{pattern}" not in self._found:
            self._found[f"data.{pattern}"] = self._hash_by_suffix(file.parent, file.suffix)

    def _add_module(self, file: Path) -> None:
        if file.is_file() and file not in self._written:
            name, (digest, imports) = Path(self._name(file)), read_source(file)
            if name.is_absolute() or "." in str(name.with_suffix("")):  # No import statement could name it.
                self._found[f"data.{name}"] = _hash_files([file])
            else:
                self._found["source." + ".".join(name.with_suffix("").parts).removesuffix(".__init__")] = digest
            # A library that was loaded already does not load again, so the hook misses it.
            AUDIT.add(packages=set(_loaded_imports(imports)))

    def _is_output(self, file: Path) -> bool:
        """Whether the run wrote the file. The hook misses a subprocess's writes, so a new mtime counts too."""
        return file in self._written or self._began <= file.stat().st_mtime <= time.time()

    def _is_written(self, name: str) -> bool:
        return any(root / name in self._written for root in self._roots())

    def _hash_data(self, name: str) -> str:
        folder, base = os.path.split(name)
        if base.startswith("*"):
            found = self._locate(folder)
            return self._hash_by_suffix(found, base[1:]) if found else MISSING
        file = self._locate(name)
        return _hash_files([file]) if file and file.is_file() else MISSING

    def _hash_by_suffix(self, folder: Path, suffix: str) -> str:
        files = sorted(each for each in folder.iterdir() if each.suffix == suffix and each.is_file())
        return WRITTEN if any(map(self._is_output, files)) else _hash_files(files)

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
    return is_settings or any(file.is_relative_to(os.path.expanduser(each)) for each in _SYSTEM_FOLDERS)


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


def _hash_files(files: Iterable[Path]) -> str:
    hasher = hashlib.sha256()
    for file in files:
        with contextlib.suppress(OSError), file.open("rb") as opened:
            hasher.update(hashlib.file_digest(opened, "sha256").digest())
    return hasher.hexdigest()[:16]


def _distributions(package: str) -> list[str]:
    name = package.replace("_", "-").lower()
    if version_of(name) is None:  # Named unlike its distribution, as cv2 and yaml are. Much slower to look up.
        return [each.replace("_", "-").lower() for each in _distributions_by_package().get(package, ())]
    return [name]


_distributions_by_package = functools.cache(importlib.metadata.packages_distributions)


def version_of(distribution: str) -> Any:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(distribution)
    return None


USAGE = Usage()
