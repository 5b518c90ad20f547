"""Hashes of the Python source behind an agent and an environment, comments and formatting aside."""

import ast
import hashlib
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from runner.config.registry import OWN_PACKAGES

_INSTALLED = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
# All that these import can decide a run's bits, but for the parts that only store, judge and print.
_TRAINING = ("runner.loop", "runner.start")
_BESIDE_TRAINING = ("api", "checkpoint", "console", "disk", "fingerprint", "lock", "metrics", "request", "stopping")


def source_hashes(agent_modules: Iterable[str], other_modules: Iterable[str]) -> dict[str, str]:
    """Covers these modules, the training loop and all that they import, by module name.

    Installed libraries are left to their version numbers, unless one is this project or the agent's own package.
    """
    hashed_anywhere = {*OWN_PACKAGES, *(name.partition(".")[0] for name in agent_modules)}
    hashes, seen, queue = {}, set(), [*agent_modules, *other_modules, *_TRAINING]
    while queue:
        name = queue.pop()
        package, _, inner = name.partition(".")
        is_beside_training = package == "runner" and inner.partition(".")[0] in _BESIDE_TRAINING
        if name in seen or is_beside_training or package in sys.stdlib_module_names:
            continue
        seen.add(name)
        file = _source_file(name)
        if file and (package in hashed_anywhere or not any(file.is_relative_to(each) for each in _INSTALLED)):
            tree = _parse(file)
            hashes[name] = _hash(tree)
            queue += _imports(tree, name if file.name == "__init__.py" else name.rpartition(".")[0])
    return dict(sorted(hashes.items()))


def _source_file(module: str) -> Path | None:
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


def _parse(file: Path) -> ast.AST:
    try:
        return ast.parse(file.read_bytes())
    except SyntaxError:  # In a module that is never imported.
        return ast.Constant(file.read_bytes())


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= (package.count(".") + 1 if package else 0):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (module, *(f"{module}.{alias.name}" for alias in node.names))


def _hash(tree: ast.AST) -> str:
    return hashlib.sha256(ascii(_essence(tree)).encode()).hexdigest()[:16]


def _essence(node: Any) -> Any:
    """Like `ast.dump`, but without docstrings, and the same in every Python version."""
    if isinstance(node, ast.Constant):
        return ("Constant", node.value)
    if isinstance(node, ast.JoinedStr):
        # Versions split the text of f-strings differently.
        return "".join(
            str(part.value) if isinstance(part, ast.Constant) else ascii(_essence(part)) for part in node.values
        )
    if isinstance(node, ast.AST):
        fields = [(name, _essence(value)) for name, value in ast.iter_fields(node)]
        return (type(node).__name__, [(name, value) for name, value in fields if value not in (None, [])])
    if isinstance(node, list):
        return [_essence(item) for item in node if not _is_docstring(item)]
    return node


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
