"""Hashes of the Python source behind an agent and an environment."""

import ast
import importlib.util
import sys
from collections.abc import Iterable, Iterator

from runner.fingerprint.packages import is_unreleased
from runner.system.project import is_installed, own_packages, source_file
from runner.system.source_hash import Imports, Source, read_source

# All that these import can decide a run's bits, but for the parts that only store, judge and print.
TRAINING = ("runner.training.loop", "runner.training.initial_state")
_BESIDE_TRAINING = (
    *("api", "callbacks", "fingerprint", "mirror", "storage"),
    *("training.request", "training.early_warning", "training.witnessing", "training.writer"),
    *("system.audit", "system.console", "system.disk", "system.progress", "system.stopping"),
)


def source_hashes(users_modules: Iterable[str], other_modules: Iterable[str]) -> dict[str, str]:
    return {name: each.digest for name, each in sources_of(users_modules, other_modules).items()}


def sources_of(
    users_modules: Iterable[str], other_modules: Iterable[str], *, only_used: bool = False, skip: Iterable[str] = ()
) -> dict[str, Source]:
    """Covers these modules and all that they import, by module name. With `only_used`, unused imports do not count.

    Installed libraries are left to their version numbers, unless one is this project, holds one of `users_modules`, or
    is imported by the user and is no release.
    """
    ours = own_packages()
    hashed_anywhere = {*ours, *(name.partition(".")[0] for name in users_modules)}
    sources, seen, queue = {}, set(skip), [*users_modules, *other_modules]
    while queue:
        name = queue.pop()
        package, _, inner = name.partition(".")
        is_beside_training = package == "runner" and any(
            f"{inner}.".startswith(f"{each}.") for each in _BESIDE_TRAINING
        )
        if name in seen or is_beside_training or package in sys.stdlib_module_names:
            continue
        seen.add(name)
        file = source_file(name)
        if file and (package in hashed_anywhere or not is_installed(file)):
            sources[name] = source = read_source(file)
            imports = source.used_imports if only_used else source.imports
            imported = list(_imported(imports, name if file.name == "__init__.py" else name.rpartition(".")[0]))
            if package not in ours:
                hashed_anywhere |= set(filter(is_unreleased, {each.partition(".")[0] for each in imported}))
            # The runner imports no file of the user's, even if one is named like a library.
            queue += [each for each in imported if package != "runner" or each.partition(".")[0] == "runner"]
    return dict(sorted(sources.items()))


def _imported(imports: Imports, package: str) -> Iterator[str]:
    for node in imports:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif node.level <= (package.count(".") + 1 if package else 0):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (module, *(f"{module}.{alias.name}" for alias in node.names))
