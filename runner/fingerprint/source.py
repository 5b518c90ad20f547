"""Hashes of the Python source behind an agent and an environment, comments and formatting aside."""

import ast
import importlib.util
import sys
from collections.abc import Iterable, Iterator

from runner.system.project import OWN_PACKAGES
from runner.system.source_hash import Imports, is_installed, read_source, source_file

# All that these import can decide a run's bits, but for the parts that only store, judge and print.
TRAINING = ("runner.training.loop", "runner.training.initial_state")
_BESIDE_TRAINING = (
    *("api", "callbacks", "fingerprint", "mirror", "storage", "training.request"),
    *("system.audit", "system.console", "system.disk", "system.progress", "system.stopping"),
)


def source_hashes(agent_modules: Iterable[str], other_modules: Iterable[str]) -> dict[str, str]:
    """Covers these modules and all that they import, by module name.

    Installed libraries are left to their version numbers, unless one is this project or the agent's own package.
    """
    hashed_anywhere = {*OWN_PACKAGES, *(name.partition(".")[0] for name in agent_modules)}
    hashes, seen, queue = {}, set(), [*agent_modules, *other_modules]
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
            hashes[name], imports = read_source(file)
            queue += _imported(imports, name if file.name == "__init__.py" else name.rpartition(".")[0])
    return dict(sorted(hashes.items()))


def _imported(imports: Imports, package: str) -> Iterator[str]:
    for node in imports:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif node.level <= (package.count(".") + 1 if package else 0):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (module, *(f"{module}.{alias.name}" for alias in node.names))
