"""A hash of what Python source does.

It leaves out comments, docstrings, formatting, annotations, unused imports, their order, a `__main__` block, and the
values of secrets.
"""

import ast
import functools
import hashlib
import importlib.util
import site
import sysconfig
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from runner.system import essentials, secrets

Imports: TypeAlias = list[ast.Import | ast.ImportFrom]

# A shorter text is more likely a game's token than a service's.
_SHORTEST_SECRET = 8
_INSTALLED = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]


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


class Source(NamedTuple):
    """`text` is without its secrets. `imports` are all that may run, `used_imports` those whose names it uses."""

    file: Path
    text: bytes
    digest: str
    imports: Imports
    used_imports: Imports
    only_defines: bool


# All that this process has hashed, by hash, so that a refusal can show which lines were edited.
SOURCES: dict[str, Source] = {}


def read_source(file: Path) -> Source:
    text = _without_secrets(file.read_bytes())
    source = Source(file, text, *_analyzed(text, file.name == "__init__.py"))
    SOURCES[source.digest] = source
    return source


@functools.cache
def _without_secrets(code: bytes) -> bytes:
    return secrets.hidden_in_code(code.decode("latin-1"), _SHORTEST_SECRET).encode("latin-1")


def digest_of_source(text: bytes, *, is_package: bool) -> str:
    return _analyzed(text, is_package)[0]


def literal_digest(text: bytes) -> str:
    """The hash that checkpoint formats 1 and 2 hold, which leaves out only comments, docstrings and formatting."""
    return _hashed(_parsed(text))


@functools.cache
def _analyzed(text: bytes, is_package: bool) -> tuple[str, Imports, Imports, bool]:
    tree = _parsed(text)
    imports, used_imports = essentials.reduce(tree, keeps_imports=is_package)
    return _hashed(tree), imports, used_imports, essentials.only_defines(tree)


def _parsed(text: bytes) -> ast.AST:
    try:
        return ast.parse(text)
    except SyntaxError:  # In a module that is never imported.
        return ast.Constant(text)


def _hashed(tree: ast.AST) -> str:
    return hashlib.sha256(ascii(_normalized(tree)).encode()).hexdigest()[:16]


def _normalized(node: Any) -> Any:
    """Like `ast.dump`, but without docstrings, and the same in every Python version."""
    if isinstance(node, ast.Constant):
        return ("Constant", node.value)
    if isinstance(node, ast.JoinedStr):
        # Versions split the text of f-strings differently.
        return "".join(
            str(part.value) if isinstance(part, ast.Constant) else ascii(_normalized(part)) for part in node.values
        )
    if isinstance(node, ast.AST):
        fields = [(name, _normalized(value)) for name, value in ast.iter_fields(node)]
        return (type(node).__name__, [(name, value) for name, value in fields if value not in (None, [])])
    if isinstance(node, list):
        return [_normalized(item) for item in node if not _is_docstring(item)]
    return node


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
