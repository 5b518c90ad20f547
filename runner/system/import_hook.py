"""Lets a finder on `sys.meta_path` run code around the import of a module."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def spec_with_loading(
    hook: object,
    name: str,
    path: Any,
    target: ModuleType | None,
    load: Callable[[ModuleType, Callable[[], None]], None],
    is_wanted: Callable[[ModuleSpec], bool] = lambda _: True,
) -> ModuleSpec | None:
    """The spec that the finders after `hook` give. `load` gets its module, and a function that runs that."""
    later = sys.meta_path[[*map(id, sys.meta_path)].index(id(hook)) + 1 :]
    spec = next(
        filter(None, (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))), None
    )
    # A mere folder has no location.
    if spec and spec.has_location and is_wanted(spec):
        loader: Any = spec.loader
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            # Some loaders serve many modules.
            load(module, lambda: execute(module)) if module.__name__ == name else execute(module)

        loader.exec_module = exec_module
    return spec
