"""A nest is one value, or dictionaries of nests. Observations and carries are nests."""

from collections.abc import Callable
from typing import Any, TypeAlias

Nest: TypeAlias = Any


def map_leaves(function: Callable[..., Any], *nests: Nest) -> Nest:
    """Applies `function` to the matching leaves."""
    if isinstance(nests[0], dict):
        return {key: map_leaves(function, *(nest[key] for nest in nests)) for key in nests[0]}
    return function(*nests)


def leaves(nest: Nest, root: str) -> dict[str, Any]:
    """The leaves by dotted name below `root`, sorted."""
    if not isinstance(nest, dict):
        return {root: nest}
    return {name: leaf for key in sorted(nest) for name, leaf in leaves(nest[key], f"{root}.{key}").items()}


def from_leaves(structure: Nest, named: dict[str, Any], root: str) -> Nest:
    """The inverse of `leaves`."""
    if not isinstance(structure, dict):
        return named[root]
    return {key: from_leaves(child, named, f"{root}.{key}") for key, child in structure.items()}
