"""Imports what a config names, and hands the config to gin after checking every name and type.

A config may name any class or function that it can import, such as a wrapper that knows nothing of gin. So a saved
config, which may be a stranger's, is first searched for `foreign_modules`.
"""

import collections.abc
import importlib
import inspect
import sys
import traceback
import types
import typing
from collections.abc import Iterable
from typing import Any

import gin

from runner.config import registry
from runner.config.reading import read_config
from runner.config.values import (
    Binding,
    Config,
    Macro,
    Reference,
    literal,
    parts_of,
    referenced,
    scoped,
    split_key,
    transform,
)
from runner.interface.callback import Callback
from runner.system.errors import UsageError, did_you_mean, naming_missing_packages, require
from runner.system.project import own_packages, owner_of_module

ENV_IDS = ("Environment.id", "Evaluation.id")
_TYPE_NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "True or False",
    str: "text in quotes",
    tuple: "a list",
    dict: "a dictionary",
    type(None): "None",
    collections.abc.Callable: "a reference like @Name, without ()",
}


def foreign_modules(stored: str) -> list[str]:
    """The modules from outside this project that a saved config would import."""
    config = read_config((), stored=stored)
    ids = [str(each.value) for key, each in config.bindings.items() if key.endswith(ENV_IDS)]
    modules = [*config.imports, *(env_id.rpartition(":")[0] for env_id in ids), *_modules_named(config)]
    return [name for name in dict.fromkeys(modules) if name and name not in _trusted()]


def allow_imports_flag(stored: str) -> str:
    """The flag, if any, to append to a suggested command so that it may use this config."""
    return " --allow_imports" if foreign_modules(stored) else ""


def import_modules(config: Config, skip: collections.abc.Container[str] = ()) -> None:
    for module, origin in config.imports.items():
        if module in skip:
            continue
        try:
            with naming_missing_packages(f"{origin}: {module}"):
                importlib.import_module(module)
        except ModuleNotFoundError as error:
            raise UsageError(
                f"{origin}: cannot import {module}: there is no module {error.name}. "
                "Install it, start from the folder that holds it, or add that folder to PYTHONPATH."
            ) from None
        except SyntaxError as error:
            details = "".join(traceback.format_exception_only(error)).rstrip()
            intro = f"{origin}: cannot import {module}:"
            raise UsageError(f"{intro}\n{details}", summary=f"{intro} {type(error).__name__}: {error.msg}") from None
    _register_named(config)


def bind(config: Config) -> Config:
    """Replaces gin's bindings, and returns the config with each name and value in canonical form."""
    gin.clear_config()
    bindings, imports = {}, dict(config.imports)
    for key, (value, origin) in config.bindings.items():
        scope, name, parameter = split_key(key)
        configurable = _find(name, origin)
        key = scoped(scope, f"{configurable.name}.{parameter}")
        value = transform(value, lambda item, origin=origin: _resolve(item, origin))  # type: ignore[misc]
        try:
            value = _convert(value, configurable.annotation(parameter))
        except TypeError as expected:
            # Only this project's type annotations are enforced. Those of other code may be inexact.
            require(not configurable.is_own, f"{origin}: {key} must be {expected}, not {literal(value)}.")
        try:
            gin.parse_config(f"{key} = {literal(value)}")
        except ValueError:
            raise _unknown_parameter(configurable, parameter, origin) from None
        bindings[key] = Binding(value, origin)
        references = (part.name.rpartition("/")[2] for part in parts_of(value) if isinstance(part, Reference))
        for each in (configurable, *(_find(name, origin) for name in references)):
            if each.home:
                imports.setdefault(each.home, origin)
    return Config(imports, bindings)


def bind_known(config: Config) -> None:
    """Binds only the names that are registered so far, as the runner's own settings are needed before the rest."""

    def is_known(part: Any) -> bool:
        if isinstance(part, Reference):
            return bool(registry.matching(part.name.rpartition("/")[2]))
        return not isinstance(part, Macro) or bool(registry.constants(part.name))

    known = {
        key: binding
        for key, binding in config.bindings.items()
        if registry.matching(split_key(key)[1]) and all(map(is_known, parts_of(binding.value)))
    }
    bind(Config({}, known))


def _trusted() -> list[str]:
    """A saved config may import these without --allow_imports, so it must not be able to name their internals."""
    return [*own_packages(), *(["ale_py"] if owner_of_module("ale_py") == "library" else [])]


def _bound(config: Config) -> dict[str, str]:
    return {key.rpartition("/")[2].rpartition(".")[0]: binding.origin for key, binding in config.bindings.items()}


def _modules_named(config: Config) -> list[str]:
    """The modules that would be imported to resolve the config's dotted names, if gin does not know those names."""
    modules = (name.rpartition(".")[0] for name in referenced(config) | _bound(config))
    return [module for module in dict.fromkeys(modules) if module and not _is_trusted(module)]


def _register_named(config: Config) -> None:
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
    return module.partition(".")[0] in _trusted()


def _is_callback(target: Any) -> bool:
    return issubclass(target, Callback) if isinstance(target, type) else _first_parameter(target) == "line"


def _takes_env(target: Any) -> bool:
    return _first_parameter(target) == "env"


def _first_parameter(target: Any) -> str | None:
    try:
        return next(iter(inspect.signature(target).parameters), None)
    except ValueError:  # Native code.
        return None


def _find(name: str, origin: str) -> registry.Configurable:
    if not registry.matching(name):
        # These load only now, since a user's classes may have their names.
        importlib.import_module("runner.experience.buffer")
        importlib.import_module("runner.callbacks.trackers")
    found = registry.matching(name)
    if len(found) > 1:
        raise UsageError(f"{origin}: {name} is ambiguous. Write {' or '.join(each.name for each in found)}.")
    if not found:
        _require_our_agents(name, origin)
        hint = _hint_for(name) or did_you_mean(name, (each.name for each in registry.everything()))
        raise UsageError(
            f"{origin}: nothing is named {name}.{hint}\n"
            "Names come from the modules that the config imports; `import agents` gives the shipped agents. "
            "Any other class or function goes by its full name, as in @gymnasium.wrappers.ClipAction."
        )
    return found[0]


def _hint_for(name: str) -> str:
    """A sentence on why a full name was not found, or ""."""
    module = name.rpartition(".")[0]
    if not module or _is_trusted(module):
        return ""
    if module not in sys.modules:
        return f" There is no module {module}: install it, or add its folder to PYTHONPATH."
    return did_you_mean(name, (f"{module}.{each}" for each in dir(sys.modules[module])))


def _require_our_agents(name: str, origin: str) -> None:
    loaded = sys.modules.get("agents")
    place = getattr(loaded, "__file__", None) or next(iter(getattr(loaded, "__path__", ())), None)
    require(
        place is None or "agents" in own_packages(),
        f"{origin}: nothing is named {name}, and `import agents` found {place}, which hides the shipped agents.\n"
        "Rename that package, or start from another folder. `python -P -m runner` also leaves this folder out.",
    )


def _unknown_parameter(configurable: registry.Configurable, parameter: str, origin: str) -> UsageError:
    own = list(configurable.parameters())
    elsewhere = [f"{each.name}.{parameter}" for each in registry.everything() if parameter in each.parameters()]
    hint = f" Did you mean {' or '.join(elsewhere)}?" if elsewhere else did_you_mean(parameter, own)
    return UsageError(f"{origin}: {configurable.name} has no parameter {parameter}.{hint}\nIt has: {', '.join(own)}.")


def _resolve(item: Any, origin: str) -> Any:
    if isinstance(item, Reference):
        scope, _, name = item.name.rpartition("/")
        return Reference(scoped(scope, _find(name, origin).name), item.called)
    if isinstance(item, Macro):
        require(len(registry.constants(item.name)) == 1, f"{origin}: {item} is not defined. Add {item.name} = value.")
    return item


def _convert(value: Any, annotation: Any) -> Any:
    """Converts a value to the annotated type, such as 1e6 to an int. Raises TypeError with that type in words."""
    kind, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if kind in (types.UnionType, typing.Union):
        wanted = []
        for option in arguments:
            try:
                return _convert(value, option)
            except TypeError as error:
                wanted.append(str(error))
        raise TypeError(" or ".join(wanted))
    if not isinstance(kind, type) or kind not in _TYPE_NAMES or isinstance(value, Macro):
        return value
    if kind is collections.abc.Callable:
        if isinstance(value, Reference) and not value.called:
            return value
    elif kind is tuple and type(value) in (list, tuple):
        if arguments[1:] != (...,):
            return tuple(value)
        try:
            return tuple(_convert(item, arguments[0]) for item in value)
        except TypeError as error:
            raise TypeError(f"a list in which each item is {error}") from None
    elif type(value) is kind or (isinstance(value, Reference) and value.called and kind is not type(None)):
        return value
    elif (kind, type(value)) == (float, int) or (kind is int and type(value) is float and value.is_integer()):
        return kind(value)
    raise TypeError(_TYPE_NAMES[kind])
