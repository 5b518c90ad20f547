"""Looks into an agent or an environment for state that `get_state` may have left out."""

import collections
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from runner.state import digest_of, is_tensor

_MOST_OBJECTS = 20_000
_MOST_BYTES = 2**25
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType)
# Their objects hold threads, graphs and caches, which are never the same twice.
_FOREIGN_PACKAGES = ("concurrent", "threading", "tensorflow", "keras", "runner", "gymnasium")


def attributes_of(owner: object, name: str) -> dict[str, str]:
    """Each number, text, array and generator that can be reached, nearest first: its value, or else a digest."""
    found: dict[str, str] = {}
    seen: set[int] = set()
    queue = collections.deque([(name, owner)])
    while queue and len(found) + len(seen) < _MOST_OBJECTS:
        name, value = queue.popleft()
        if value is None or isinstance(value, bool | int | float | str | np.generic):
            found[name] = str(value)[:40]
        elif isinstance(value, np.ndarray | np.random.Generator) or is_tensor(value):
            found[name] = _digest(value)
        elif isinstance(value, np.random.RandomState):
            found[name] = _digest(value.get_state(legacy=False))
        elif id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, Mapping | list | tuple | collections.deque | set):
                found[f"len({name})"] = str(len(value))
            queue += _children(name, value)
    return found


def _children(name: str, value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(f"{name}[{key!r}]", child) for key, child in value.items() if isinstance(key, str | int)]
    if isinstance(value, list | tuple | collections.deque):
        return [(f"{name}[{index}]", child) for index, child in enumerate(value)]
    if isinstance(value, _OPAQUE) or type(value).__module__.partition(".")[0] in _FOREIGN_PACKAGES:
        return []
    return [(f"{name}.{key}", child) for key, child in getattr(value, "__dict__", {}).items()]


def _digest(value: Any) -> str:
    if isinstance(value, np.ndarray) and (value.nbytes > _MOST_BYTES or value.dtype.kind not in "biuf"):
        return "not compared"
    return f"#{digest_of(value)[:8]}"
