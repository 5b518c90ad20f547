"""Where code comes from: whose a file is, where a module or a class lies, and which commit of git's it is at.

A file is this project's, a library's or the user's. That follows from its place, never from a name.
"""

import contextlib
import difflib
import functools
import importlib.util
import os
import re
import site
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from runner.system import secrets

ROOT = Path(__file__).parents[2]
SHIPPED_PACKAGES = ("runner", "agents")

Owner: TypeAlias = Literal["user", "library", "ours"]

_INSTALLED = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
_MAX_DIFF_BYTES = 2**20
_CODE = ("*.py", "*.gin")
_SECONDS_FOR_GIT = 20


@functools.cache
def owner_of(file: str) -> Owner:
    if any(file.startswith(f"{ROOT}/{package}/") for package in SHIPPED_PACKAGES):
        return "ours"
    return "library" if file.startswith("<") or is_installed(Path(file)) else "user"


def owner_of_module(name: str) -> Owner:
    """By the package that `import` has found, or would find. It imports nothing."""
    package = name.partition(".")[0]
    try:
        spec = getattr(sys.modules.get(package), "__spec__", None) or importlib.util.find_spec(package)
    except (ImportError, ValueError):
        spec = None
    if spec is None:
        return "user"
    place = spec.origin if spec.has_location else next(iter(spec.submodule_search_locations or ()), "<built-in>")
    return owner_of(str(place))


def module_of(cls: type) -> str:
    """Some native classes name none."""
    return str(getattr(cls, "__module__", "native"))


def own_packages() -> list[str]:
    """The shipped packages, but for one that a package of the user's hides."""
    return [name for name in SHIPPED_PACKAGES if owner_of_module(name) == "ours"]


def is_installed(file: Path) -> bool:
    return any(file.is_relative_to(each) for each in _INSTALLED)


def source_file(module: str) -> Path | None:
    """Found without importing, so that a module imported only inside a function counts from the start."""
    package, *rest = module.split(".")
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    candidates = [Path(spec.origin)] if spec.origin and not rest else []
    for folder in spec.submodule_search_locations or ():
        inner = Path(folder, *rest)
        candidates += [inner / "__init__.py", inner.with_suffix(".py")] if rest else []
    return next((file for file in candidates if file.suffix == ".py" and file.is_file()), None)


def find_class(module: str, name: str) -> type | None:
    """The class that a checkpoint names, among the loaded modules, since it must not choose what is imported.

    Our own modules are internal, and change between versions. So a class of ours that has left `module` is found by
    its name alone: as a public name of its package, or else in whichever module of that package now has it.
    """
    package = module.partition(".")[0]
    found = _class_in(module, name)
    if found or package not in own_packages():
        return found
    modules = [each for each in list(sys.modules) if each.startswith(f"{package}.")]
    namesakes = {_class_in(each, name) for each in modules} - {None}
    return _class_in(package, name) or (namesakes.pop() if len(namesakes) == 1 else None)


def _class_in(module: str, name: str) -> type | None:
    found: object = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, type) else None


class Checkout(NamedTuple):
    """A git repository, by its folder's `name`. `changed` files differ from the commit; `diff` covers those in use."""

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


def ignored_by_git(files: Iterable[Path]) -> set[Path]:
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
    private = ignored_by_git(new.values())
    for name, file in new.items():
        changed.append(name)
        if file not in private:
            lines = [f"{line}\n" for line in file.read_text("utf-8", "replace").splitlines()]
            diff += f"diff --git a/{name} b/{name}\nnew file mode 100644\n"
            diff += "".join(difflib.unified_diff([], lines, "/dev/null", f"b/{name}"))
    if len(diff) > _MAX_DIFF_BYTES:
        diff = f"{diff[:_MAX_DIFF_BYTES]}\n[cut off]\n"
    return Checkout(root.name, commit, changed, secrets.hidden_in_code(diff))


def _git(root: Path, *arguments: str, given: bytes = b"") -> str:
    # A git hook that starts a run has variables that name its own repository.
    env = {
        name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")
    }
    command = ["git", "-C", str(root), *arguments]
    done = subprocess.run(command, env=env, input=given, capture_output=True, timeout=_SECONDS_FOR_GIT, check=True)
    return done.stdout.decode(errors="replace")
