"""Knows which of the loaded modules are the user's, whose globals and classes may hold state."""

import sys
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from runner.system.interpreter import spec_with_loading
from runner.system.project import owner_of, owner_of_module


class UsersModules:
    """Those that were imported from the user's folders since `watch`, and the packages given to `include`.

    Attributes:
        on_import: Gets each further module as soon as it has run, before anything can change it.
    """

    def __init__(self) -> None:
        self.on_import: Callable[[ModuleType], None] = lambda _: None
        self._imported: set[str] = set()
        self._packages: set[str] = set()

    def watch(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def include(self, modules: Iterable[str]) -> None:
        """Counts these modules as the user's wherever they lie, each with its package unless that is ours."""
        for name in modules:
            if owner_of_module(name) == "ours":
                self._imported.add(name)
            else:
                self._packages.add(name.partition(".")[0])

    def has(self, name: object) -> bool:
        return isinstance(name, str) and (name in self._imported or name.partition(".")[0] in self._packages)

    def loaded(self) -> dict[str, ModuleType]:
        tops, modules = (*self._imported, *self._packages), sys.modules.copy()
        names = [name for name in modules if str(name).startswith(tops)]  # Far quicker than `has`, for thousands.
        return {name: modules[name] for name in sorted(filter(self.has, names)) if modules[name]}

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Python's import system calls this for every module."""
        if path and not self.has(name) and all(owner_of(f"{folder}/") != "user" for folder in path):
            return None

        def is_wanted(spec: ModuleSpec) -> bool:
            return self.has(name) or owner_of(str(spec.origin)) == "user"

        return spec_with_loading(self, name, path, target, self._load, is_wanted)

    def _load(self, module: ModuleType, execute: Callable[[], None]) -> None:
        self._imported.add(module.__name__)
        execute()
        self.on_import(module)


MODULES = UsersModules()
