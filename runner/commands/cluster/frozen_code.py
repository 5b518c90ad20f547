"""A sweep's own copy of the code, which its jobs import in place of the checkout."""

import contextlib
import filecmp
import importlib.util
import os
import runpy
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from runner.fingerprint import provenance
from runner.fingerprint.code import sources_of
from runner.storage.layout import CHECKPOINTS, SWEEP
from runner.storage.saved_run import SavedRun
from runner.system import disk
from runner.system.project import SHIPPED_PACKAGES, is_installed, own_packages

_BYTECODE = "__pycache__"


class FrozenCode:
    """A folder of top-level packages and modules. Each is copied once, and never changed."""

    def __init__(self, root: Path, generation: int) -> None:
        self.path = (root / SWEEP / f"code-{generation}").absolute()

    def edited_since(self) -> list[str]:
        """The frozen files whose originals differ now. Call it before `use`."""
        edited = []
        for name in sorted(self._names()):
            for original in _originals(name):
                for file in _files(original):
                    inner = file.relative_to(original.parent)
                    if _BYTECODE not in inner.parts and not _is_same(file, self.path / inner):
                        edited.append(str(inner))
        return edited

    def version(self) -> str | None:
        """That of the frozen runner, if there is one yet."""
        file = self.path / "runner" / "__init__.py"
        return runpy.run_path(str(file))["__version__"] if file.is_file() else None

    def use(self) -> None:
        """Makes this process, like the jobs, import frozen modules from the copy."""
        sys.path.insert(0, str(self.path))

    def add(self, modules: Iterable[str], configs: Iterable[Path]) -> None:
        """Copies this project, these modules and whatever they import, except installed libraries.

        It notes their state in git, and that of the `configs`.
        """
        sources = sources_of((), modules)
        theirs = {name.partition(".")[0] for name, each in sources.items() if not is_installed(each.file)}
        with disk.writing(self.path):
            disk.make_folder(self.path)
            new = {name: _originals(name) for name in sorted({*SHIPPED_PACKAGES, *theirs} - self._names())}
            if new:
                tops = [top for originals in new.values() for top in originals]
                code = {
                    file: file.relative_to(top.parent) for top in tops for file in _files(top) if file.suffix == ".py"
                }
                provenance.freeze(self.path, code, configs)
            for name, originals in new.items():
                self._copy(originals)
                if name not in own_packages():
                    for original in originals:
                        self._link_data_beside(original)
            disk.sync_path(self.path)

    def _names(self) -> set[str]:
        found = self.path.iterdir() if self.path.is_dir() else ()
        return {each.stem for each in found if each.stem.isidentifier() and not each.is_symlink()} - {_BYTECODE}

    def _copy(self, originals: list[Path]) -> None:
        staging = self.path / ".tmp"
        shutil.rmtree(staging, ignore_errors=True)
        # A namespace package may lie in several folders, of which the first wins.
        for original in reversed(originals):
            for file in _files(original):
                copy = staging / file.relative_to(original.parent)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(file, copy)
                disk.sync_path(copy)
        for staged in staging.glob("*"):
            (self.path / staged.name).unlink(missing_ok=True)  # An earlier call may have linked it as data.
            disk.rename(staged, self.path / staged.name)
        shutil.rmtree(staging, ignore_errors=True)

    def _link_data_beside(self, original: Path) -> None:
        """Links the data beside a module, which code often finds through `__file__`. It may be too large to copy."""
        for each in original.parent.iterdir():
            is_code = each.suffix == ".py" or each.name == _BYTECODE or os.path.exists(each / "__init__.py")
            if not is_code and each.name[0] != "." and not self.path.resolve().is_relative_to(each.resolve()):
                with contextlib.suppress(OSError):
                    # TensorBoard may follow a link, and would show other runs as the sweep's.
                    if not any(any(each.glob(f"{depth}{CHECKPOINTS}/step-*")) for depth in ("", "*/", "*/*/")):
                        (self.path / each.name).symlink_to(each.absolute())


def _originals(name: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    return [Path(place) for place in dict.fromkeys(places) if place]


def _files(path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The files at or below `path`, except hidden ones and any runs, sweeps and virtual environments inside it."""
    if path.is_file():
        yield path
    elif path.is_dir() and path.resolve() not in above:
        if above and (SavedRun(path).entries() or any(os.path.exists(path / name) for name in (SWEEP, "pyvenv.cfg"))):
            return
        for each in sorted(path.iterdir()):
            if each.name[0] != ".":
                yield from _files(each, (*above, path.resolve()))


def _is_same(one: Path, other: Path) -> bool:
    return other.is_file() and filecmp.cmp(one, other, shallow=False)
