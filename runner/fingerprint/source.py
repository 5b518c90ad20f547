"""Hashes of the Python source behind an agent and an environment, comments and formatting aside."""

import ast
import hashlib
import importlib.util
import json
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import runner
from runner.config.registry import OWN_PACKAGES

RELEASED = Path(__file__).with_name("released.json")

_PROJECT = Path(runner.__file__).parent.parent
# What decides a run's bits. An edit counts in these packages where the run imports the module, and otherwise always.
_PACKAGES = ("agents", "runner/envs")
_MODULES = ("compilation", "devices", "global_generators", "loop", "numpy_graph", "overlap", "seeds")
_INSTALLED = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]


def own_record() -> dict[str, dict[str, str]]:
    """What RELEASED holds. The hash of a file's bytes only spares parsing it."""
    return {name: {"code": _hash(_parse(file)), "bytes": _hash_bytes(file)} for name, file in _own_files().items()}


def own_version() -> str:
    """Tells releases apart even where the version number was not raised."""
    code = json.dumps({name: hashes["code"] for name, hashes in json.loads(RELEASED.read_text()).items()})
    return f"{runner.__version__}+{hashlib.sha256(code.encode()).hexdigest()[:8]}"


def own_edits() -> dict[str, str]:
    """The hash of each module of this project's learning code that is not as it was released."""
    released, edits = json.loads(RELEASED.read_text()), {}
    for name, file in _own_files().items():
        known = released.get(name, {})
        if _hash_bytes(file) != known.get("bytes") and (code := _hash(_parse(file))) != known.get("code"):
            edits[name] = code
    return edits


def _own_files() -> dict[str, Path]:
    files = [file for folder in _PACKAGES for file in sorted((_PROJECT / folder).rglob("*.py"))]
    files += [_PROJECT / "runner" / f"{name}.py" for name in _MODULES]
    return {".".join(file.relative_to(_PROJECT).with_suffix("").parts): file for file in files}


def source_hashes(agent_modules: Iterable[str], other_modules: Iterable[str]) -> dict[str, str]:
    """Covers these modules and all that they import, by module name.

    Installed libraries are left to their version numbers, unless one is the agent's own package. This
    project's code counts only where it differs from its release: an edit is then a change of meaning, and an
    upgrade is not.
    """
    agent_packages = {name.partition(".")[0] for name in agent_modules}
    hashes, seen, queue = {}, set(), [*agent_modules, *other_modules]
    while queue:
        name = queue.pop()
        package = name.partition(".")[0]
        if name in seen or package in OWN_PACKAGES or package in sys.stdlib_module_names:
            continue
        seen.add(name)
        file = _source_file(name)
        if file and (package in agent_packages or not any(file.is_relative_to(each) for each in _INSTALLED)):
            tree = _parse(file)
            hashes[name] = _hash(tree)
            queue += _imports(tree, name if file.name == "__init__.py" else name.rpartition(".")[0])

    in_use = {*sys.modules, *(f"runner.{name}" for name in _MODULES)}
    hashes |= {name: code for name, code in own_edits().items() if name.removesuffix(".__init__") in in_use}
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


def _hash_bytes(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()[:16]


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
