"""Lets a config name any class or function that it can import, such as a wrapper that knows nothing of gin."""

import importlib
import inspect
import sys
from collections.abc import Iterable
from typing import Any

from runner.config import registry
from runner.config.values import Config, Reference, parts_of
from runner.interface.callback import Callback
from runner.system.errors import did_you_mean, require
from runner.system.project import own_packages, owner_of_module


def trusted() -> list[str]:
    """A saved config may import these without --allow_imports, so it must not be able to name their internals."""
    return [*own_packages(), *(["ale_py"] if owner_of_module("ale_py") == "library" else [])]


def referenced(config: Config) -> dict[str, str]:
    """The names after an @, without their scopes, each with its origin."""
    return {
        part.name.rpartition("/")[2]: origin
        for value, origin in config.bindings.values()
        for part in parts_of(value)
        if isinstance(part, Reference)
    }


def _bound(config: Config) -> dict[str, str]:
    return {key.rpartition("/")[2].rpartition(".")[0]: binding.origin for key, binding in config.bindings.items()}


def modules_named(config: Config) -> list[str]:
    """The modules that would be imported to resolve the config's dotted names, if gin does not know those names."""
    modules = (name.rpartition(".")[0] for name in referenced(config) | _bound(config))
    return [module for module in dict.fromkeys(modules) if module and not _is_trusted(module)]


def register_named(config: Config) -> None:
    """Registers with gin the classes and functions that the config names and gin does not know.

    Call it once the config's own imports are done. Names that cannot be found are left for `bind` to refuse.
    """
    references = referenced(config)
    names = _bound(config) | references
    # Full names go first, since a short name may then resolve to the same object.
    for name in sorted(names, key=lambda name: "." not in name):
        if registry.matching(name):
            continue
        found = _candidates(name, config.imports)
        require(len(found) < 2, f"{names[name]}: {name} is ambiguous. Write {' or '.join(found.values())}.")
        for target, full_name in found.items():
            # Bindings affect only what is called through its @name, so nothing else is registered. Wrappers and
            # callbacks are the exception: their bindings may stay after they are taken out of their list.
            if name in references or _takes_env(target) or _is_callback(target):
                registry.register(target, full_name, alias=name, denylist=["env"] if _takes_env(target) else None)


def hint_for(name: str) -> str:
    """A sentence on why a full name was not found, or ""."""
    module = name.rpartition(".")[0]
    if not module or _is_trusted(module):
        return ""
    if module not in sys.modules:
        return f" There is no module {module}: install it, or add its folder to PYTHONPATH."
    return did_you_mean(name, (f"{module}.{each}" for each in dir(sys.modules[module])))


def _candidates(name: str, imports: Iterable[str]) -> dict[Any, str]:
    """The callables that `name` could refer to, each mapped to its full name."""
    prefix, _, attribute = name.rpartition(".")
    found: dict[Any, str] = {}
    for module in [prefix] if prefix else imports:
        if not _is_trusted(module) and callable(target := getattr(_imported(module), attribute, None)):
            found.setdefault(target, f"{module}.{attribute}")
    return found


def _imported(module: str) -> Any:
    try:
        return sys.modules.get(module) or importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):  # The module exists, but one of its imports is missing.
            raise
        return None


def _is_trusted(module: str) -> bool:
    return module.partition(".")[0] in trusted()


def _is_callback(target: Any) -> bool:
    return issubclass(target, Callback) if isinstance(target, type) else _first_parameter(target) == "line"


def _takes_env(target: Any) -> bool:
    return _first_parameter(target) == "env"


def _first_parameter(target: Any) -> str | None:
    try:
        return next(iter(inspect.signature(target).parameters), None)
    except ValueError:  # Native code.
        return None
