"""A hash of what Python source does.

It leaves out comments, docstrings, formatting, annotations, unused imports, their order, a `__main__` block, and the
values of secrets.
"""

import ast
import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from runner.system import secrets
from runner.system.interpreter import uncollected

_Import = ast.Import | ast.ImportFrom
Imports: TypeAlias = list[_Import]

# A shorter text is more likely a game's token than a service's.
_SHORTEST_SECRET = 8
_NEVER_TRUE = ("__name__ == '__main__'", "'__main__' == __name__", "TYPE_CHECKING", "typing.TYPE_CHECKING")
# In such a class, the annotated names are the fields.
_WITH_FIELDS = ("dataclass", "NamedTuple")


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


def digest_of_source(text: bytes, *, is_package: bool) -> str:
    return _analyzed(text, is_package)[0]


def digest_of_0_5(file: Path) -> str:
    """The hash that version 0.5 gave, which overlooked some passwords."""
    code = secrets.hidden_in_code(file.read_text("latin-1"), _SHORTEST_SECRET, secrets.PASSWORD_UP_TO_0_5)
    return digest_of_source(code.encode("latin-1"), is_package=file.name == "__init__.py")


def literal_digest(text: bytes) -> str:
    """The hash that checkpoint formats 1 and 2 hold, which leaves out only comments, docstrings and formatting."""
    return _hashed(_parsed(text))


@functools.cache
def _without_secrets(code: bytes) -> bytes:
    return secrets.hidden_in_code(code.decode("latin-1"), _SHORTEST_SECRET).encode("latin-1")


@functools.cache
@uncollected()
def _analyzed(text: bytes, is_package: bool) -> tuple[str, Imports, Imports, bool]:
    tree = _parsed(text)
    imports, used_imports = _reduce(tree, keeps_imports=is_package)
    return _hashed(tree), imports, used_imports, _only_defines(tree)


def _parsed(text: bytes) -> ast.AST:
    try:
        return ast.parse(text)
    except SyntaxError:  # In a module that is never imported.
        return ast.Constant(text)


def _hashed(tree: ast.AST) -> str:
    return hashlib.sha256(_dumped(tree).encode()).hexdigest()[:16]


def _dumped(node: Any) -> str:
    """Like `ast.dump`, but without docstrings, and the same in every Python version.

    Stored hashes depend on each character of it. Every start runs it on some 100,000 nodes, so it makes few calls.
    """
    kind = type(node)
    if kind is ast.Name:
        return f"('Name', [('id', {node.id!a}), ('ctx', ('{type(node.ctx).__name__}', []))])"
    if kind is ast.Constant:
        return f"('Constant', {node.value!a})"
    if kind is list:
        return f"[{', '.join([_dumped(item) for item in node if not _is_docstring(item)])}]"
    if kind is ast.JoinedStr:
        # Versions split the text of f-strings differently.
        return ascii("".join(str(part.value) if type(part) is ast.Constant else _dumped(part) for part in node.values))
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = []
    for name in node._fields:
        if (value := getattr(node, name, None)) is not None and (text := _dumped(value)) != "[]":
            fields.append(f"('{name}', {text})")
    return f"('{kind.__name__}', [{', '.join(fields)}])"


def _is_docstring(node: Any) -> bool:
    return type(node) is ast.Expr and type(node.value) is ast.Constant


def _reduce(tree: ast.AST, *, keeps_imports: bool) -> tuple[Imports, Imports]:
    """Takes out of the tree what cannot change a run. Returns the imports that it had, and those that it still has.

    A package's `__init__` `keeps_imports`, as others use those names.
    """
    blocks = list(_reduced_blocks(tree))
    imports = [each for block in blocks for each in block if isinstance(each, _Import)]
    used = _names_in(tree) | {"*"}
    kept: list[_Import] = []
    for block in blocks:
        single = [one for each in block if isinstance(each, _Import) for one in _one_name_each(each)]
        needed = [each for each in single if _bound_name(each) in used or (keeps_imports and not _is_future(each))]
        # The sort is stable, so imports that bind the same name keep their order.
        needed = sorted({ast.dump(each): each for each in needed}.values(), key=_order)
        block[:] = [*needed, *(each for each in block if not isinstance(each, _Import))]
        kept += needed
    return imports, kept


def _only_defines(tree: ast.AST) -> bool:
    """Whether running the reduced module does no more than give values to its own names."""

    def is_definition(statement: ast.stmt) -> bool:
        if isinstance(statement, ast.Assign):
            return all(isinstance(each, ast.Name) for each in statement.targets)
        return _is_docstring(statement) or isinstance(statement, ast.FunctionDef | ast.ClassDef | _Import)

    return all(map(is_definition, getattr(tree, "body", ())))


def _reduced_blocks(node: Any) -> Iterator[list[ast.stmt]]:
    """Yields each list of statements, without annotations and without what never runs."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        node.returns, given = None, node.args
        for argument in filter(None, (*given.posonlyargs, *given.args, *given.kwonlyargs, given.vararg, given.kwarg)):
            argument.annotation = None
    header = [*node.decorator_list, *node.bases] if isinstance(node, ast.ClassDef) else []
    has_fields = any(word in ast.unparse(each) for each in header for word in _WITH_FIELDS)
    for field in ("body", "orelse", "finalbody", "handlers", "cases"):
        if isinstance(block := getattr(node, field, None), list):
            block[:] = [each for statement in block for each in _reduced(statement, has_fields)]
            yield block
            for statement in list(block):
                yield from _reduced_blocks(statement)


def _reduced(statement: ast.stmt, has_fields: bool) -> list[ast.stmt]:
    if isinstance(statement, ast.If) and _never_runs(statement):
        return [each for inner in statement.orelse for each in _reduced(inner, has_fields)]
    if isinstance(statement, ast.AnnAssign):
        if has_fields:
            annotation = ast.unparse(statement.annotation)
            statement.annotation = ast.Constant(
                " ".join(each for each in ("ClassVar", "InitVar") if each in annotation)
            )
            return [statement]
        return [ast.Assign([statement.target], statement.value)] if statement.value else []
    return [] if isinstance(statement, ast.Pass) else [statement]


def _never_runs(statement: ast.If) -> bool:
    test = statement.test
    return isinstance(test, ast.Compare | ast.Name | ast.Attribute) and ast.unparse(test) in _NEVER_TRUE


def _names_in(tree: ast.AST) -> set[Any]:
    """With the constants, since a name may also stand in a text, as in `__all__`. `ast.walk` is much slower."""
    names: set[Any] = set()
    nodes: list[Any] = [tree]
    for node in nodes:
        kind = type(node)
        if kind is ast.Name:
            names.add(node.id)
        elif kind is ast.Constant:
            names.add(node.value)
        elif kind is list:
            nodes += node
        else:
            for field in getattr(node, "_fields", ()):
                if child := getattr(node, field, None):
                    nodes.append(child)
    return names


def _one_name_each(statement: _Import) -> list[_Import]:
    if isinstance(statement, ast.Import):
        return [ast.Import([alias]) for alias in statement.names]
    return [ast.ImportFrom(statement.module, [alias], statement.level) for alias in statement.names]


def _bound_name(statement: _Import) -> str:
    alias = statement.names[0]
    return alias.asname or alias.name.partition(".")[0]


def _order(statement: _Import) -> tuple[str, str]:
    is_submodule = isinstance(statement, ast.Import) and not statement.names[0].asname
    return _bound_name(statement), statement.names[0].name if is_submodule else ""


def _is_future(statement: _Import) -> bool:
    return isinstance(statement, ast.ImportFrom) and statement.module == "__future__"
