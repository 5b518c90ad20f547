"""A hash of Python source that leaves out comments, docstrings and formatting."""

import ast
import hashlib
import site
import sysconfig
from pathlib import Path
from typing import Any

_INSTALLED = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]


def is_installed(file: Path) -> bool:
    return any(file.is_relative_to(each) for each in _INSTALLED)


def parse(file: Path) -> ast.AST:
    try:
        return ast.parse(file.read_bytes())
    except SyntaxError:  # In a module that is never imported.
        return ast.Constant(file.read_bytes())


def hash_of(tree: ast.AST) -> str:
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
