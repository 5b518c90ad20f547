"""The one module that reaches into gin, whose public listings omit defaults or values."""

import contextlib
import inspect
import threading
import typing
from collections.abc import Callable, Iterator
from typing import Any

import gin
from gin import config as gin_internals

from runner.system.project import SHIPPED_PACKAGES, owner_of_module

# Of what `register` was given: the full names, and the other spellings that configs have used for them.
_IMPORTED: set[str] = set()
_ALIASES: dict[str, str] = {}


class Configurable:
    """A class or function registered with gin."""

    def __init__(self, entry: gin_internals.Configurable) -> None:
        self._entry = entry
        self.target: Callable[..., Any] = entry.wrapped
        # The module to import for it, if only that makes it known to gin.
        self.home: str | None = entry.module if entry.selector in _IMPORTED else None
        # Otherwise the shortest name, so that moving it to another module changes no checkpoint.
        self.name: str = entry.selector if self.home else gin_internals._REGISTRY.minimal_selector(entry.selector)
        self.is_own = entry.module in SHIPPED_PACKAGES and owner_of_module(self.target.__module__) == "ours"

    def parameters(self) -> dict[str, inspect.Parameter]:
        """Those that a config may bind."""
        allowed, denied = self._entry.allowlist, self._entry.denylist or ()
        return {
            name: parameter
            for name, parameter in inspect.signature(self.target).parameters.items()
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            and name not in denied
            and (not allowed or name in allowed)
        }

    def defaults(self) -> dict[str, Any]:
        return {
            name: parameter.default
            for name, parameter in self.parameters().items()
            if parameter.default is not parameter.empty and parameter.default is not gin.REQUIRED
        }

    def is_harmless(self, parameter: str) -> bool:
        return parameter in getattr(self.target, "harmless_parameters", ())

    def annotation(self, parameter: str) -> Any:
        found = self.parameters().get(parameter)
        return typing.Any if found is None else found.annotation


def matching(name: str) -> list[Configurable]:
    return [Configurable(entry) for entry in gin_internals._REGISTRY.get_all_matches(_ALIASES.get(name, name))]


def register(target: Callable[..., Any], full_name: str, alias: str, denylist: list[str] | None) -> None:
    """Makes it known without changing it. What gin knows already only gains the name `alias`."""
    if known := gin_internals._inverse_lookup(target):
        _ALIASES[alias] = known.selector
        return
    module, _, name = full_name.rpartition(".")
    gin.external_configurable(target, name, module, denylist=denylist)
    _IMPORTED.add(full_name)


def everything() -> list[Configurable]:
    return [Configurable(entry) for _, entry in gin_internals._REGISTRY.items() if entry.module != "gin"]


def of(target: Any) -> Configurable | None:
    entry = gin_internals._inverse_lookup(target, allow_decorators=True) if callable(target) else None
    return Configurable(entry) if entry else None


def called() -> list[tuple[str, Configurable]]:
    """The scope and configurable of every call since the config was bound."""
    return [
        (scope, matching(selector)[0])
        for scope, selector in list(gin_internals._OPERATIVE_CONFIG)
        if not selector.startswith("gin.")
    ]


@contextlib.contextmanager
def watching_calls() -> Iterator[list[tuple[str, Configurable]]]:
    """Yields a list that afterwards holds the calls made meanwhile, also of what had been called before."""
    calls: list[tuple[str, Configurable]] = []
    earlier = dict(gin_internals._OPERATIVE_CONFIG)
    gin_internals._OPERATIVE_CONFIG.clear()
    try:
        yield calls
    finally:
        calls += called()
        gin_internals._OPERATIVE_CONFIG.update(earlier)


def note_called(calls: list[tuple[str, str]]) -> None:
    """Counts calls that another process made, given by scope and name."""
    for scope, name in calls:
        for found in gin_internals._REGISTRY.matching_selectors(name):
            gin_internals._OPERATIVE_CONFIG.setdefault((scope, found), {})


def constants(name: str) -> list[Any]:
    """The values given to `gin.constant` under names that end like this."""
    return gin_internals._CONSTANTS.get_all_matches(name)


class OwnBindings:
    """Inside `with`, gin has this object's bindings, which are none at first. Afterwards it has the caller's again.

    Gin's public way to save and restore them goes through text, and would lose objects.
    """

    _lock = threading.RLock()

    def __init__(self) -> None:
        self._stores = [
            getattr(gin_internals, name) for name in ("_CONFIG", "_OPERATIVE_CONFIG", "_SINGLETONS", "_IMPORTS")
        ]
        self._parked, self._is_parked_locked = [type(store)() for store in self._stores], False

    def __enter__(self) -> None:
        self._lock.acquire()
        self._swap()

    def __exit__(self, *_: object) -> None:
        self._swap()
        self._lock.release()

    def _swap(self) -> None:
        parked, self._parked = self._parked, [store.copy() for store in self._stores]
        for store, content in zip(self._stores, parked, strict=True):
            store.clear()
            store.update(content)
        is_locked, self._is_parked_locked = self._is_parked_locked, gin_internals.config_is_locked()
        gin_internals._set_config_is_locked(is_locked)
