"""Looks into an agent or an environment for state that `get_state` may have left out."""

import collections
import random
import types
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from runner.backends import lookup
from runner.interface.packing import digest_of
from runner.interface.state import is_tensor, opened
from runner.system.errors import RunnerError

_MAX_OBJECTS = 20_000
# A container can have several names, as a pytree of weights often does, and a restore may reach only one of them.
_MAX_NAMES = 4
_MAX_BYTES = 2**25
_NOT_COMPARED = "(not compared)"
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType)
# Their objects hold threads, graphs and caches, which are never the same twice.
_FOREIGN_PACKAGES = ("concurrent", "threading", "runner", "gymnasium", "logging", "jaxlib", *lookup.MODULES.values())


def attributes_of(owner: object, name: str, skipped: Container[int] = ()) -> dict[str, str]:
    """Each number, text, array and generator that can be reached, nearest first: its value, or else a digest.

    `skipped` holds the ids of arrays and generators to leave out.
    """
    found: dict[str, str] = {}
    visits: collections.Counter[int] = collections.Counter()
    visited: list[Any] = []  # Kept alive, or a later object could get the id of a temporary one.
    queue = collections.deque([(name, owner)])
    while queue and len(found) + len(visited) < _MAX_OBJECTS:
        name, value = queue.popleft()
        if value is None or isinstance(value, bool | int | float | str | np.generic):
            found[name] = str(value)[:40]
        elif isinstance(value, np.ndarray | np.random.Generator) or is_tensor(value):
            found[name] = _NOT_COMPARED if id(value) in skipped else _digest(value)
        elif isinstance(value, random.Random):
            found[name] = _digest(np.array(value.getstate()[1]))
        elif isinstance(value, np.random.RandomState):
            found[name] = _digest(value.get_state(legacy=False))
        elif visits[id(value)] < (_MAX_NAMES if isinstance(value, Mapping | list | tuple) else 1):
            visits[id(value)] += 1
            visited.append(value)
            if isinstance(value, Mapping | list | tuple | collections.deque | set):
                found[f"len({name})"] = str(len(value))
            queue += _children(name, value)
    return {name: value for name, value in found.items() if value != _NOT_COMPARED}


def _children(name: str, value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(f"{name}[{key!r}]", child) for key, child in value.items() if isinstance(key, str | int)]
    if isinstance(value, list | tuple | collections.deque):
        return [(f"{name}[{index}]", child) for index, child in enumerate(value)]
    package = _package_of(type(value))
    if isinstance(value, _OPAQUE):
        return []
    backend = lookup.of_object(value)
    fields = backend.fields_of(value) if backend else None
    if fields is None and isinstance(children := opened(value), dict):
        fields = children
    if fields is None:
        fields = {} if package in _FOREIGN_PACKAGES else dict(getattr(value, "__dict__", {}))
    if package == "agents":
        # Our parts save themselves whole, so their counters and variables show whether they were saved at all.
        fields = {
            key: each for key, each in fields.items() if key == "variables" or type(each) is int or _is_ours(each)
        }
    elif any(_package_of(kind) == "agents" for kind in type(value).__mro__):
        fields = {key: each for key, each in fields.items() if not _is_ours(each)}  # A variant's parent saves those.
    declared = getattr(type(value), "unsaved_attributes", ())
    return [(f"{name}.{key}", child) for key, child in fields.items() if key not in declared]


def _package_of(kind: type) -> str:
    """The replay counts with the shipped agents, as it too is a part that saves itself whole."""
    return "agents" if kind.__module__.startswith("runner.replay.") else kind.__module__.partition(".")[0]


def _is_ours(value: object) -> bool:
    return _package_of(type(value)) == "agents"


def _digest(value: Any) -> str:
    if isinstance(value, np.ndarray) and value.nbytes > _MAX_BYTES:
        return _NOT_COMPARED
    try:
        return f"#{digest_of(value)[:8]}"
    except RunnerError:  # As for a sparse tensor, which could not be saved either.
        return _NOT_COMPARED
