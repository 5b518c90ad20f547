"""Whose code a file is: this project's, a library's or the user's. That follows from its place, never from a name."""

import functools
import importlib.util
import sys
from pathlib import Path
from typing import Literal, TypeAlias

from runner.system.source_hash import is_installed

ROOT = Path(__file__).parents[2]
SHIPPED_PACKAGES = ("runner", "agents")

Owner: TypeAlias = Literal["user", "library", "ours"]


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


def own_packages() -> list[str]:
    """The shipped packages, but for one that a package of the user's hides."""
    return [name for name in SHIPPED_PACKAGES if owner_of_module(name) == "ours"]
