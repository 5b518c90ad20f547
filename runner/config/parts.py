"""Tells which of a config's bindings serve which part of a run, by following its @references."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from runner.config import registry
from runner.config.binding import split_key
from runner.config.values import Config, Reference, parts_of, referenced
from runner.interface.callback import Callback
from runner.system.project import source_file

_WATCHING_KEYS = ("Run.callbacks", "Evaluation.wrappers")


class Use(NamedTuple):
    """A configurable, and the scope in which it is called."""

    scope: str
    name: str

    @property
    def configurable(self) -> registry.Configurable:
        return registry.matching(self.name)[0]

    @property
    def module(self) -> str:
        return self.configurable.home or self.configurable.target.__module__

    def is_bound_by(self, key: str) -> bool:
        scope, name, _ = split_key(key)
        return name == self.name and scope in outer_scopes(self.scope)


def outer_scopes(scope: str) -> list[str]:
    """The scopes whose bindings apply in `scope`, from the outermost to `scope` itself."""
    parts = scope.split("/")
    return ["/".join(parts[:depth]) for depth in range(len(parts) + 1)]


def called() -> set[Use]:
    return as_uses(registry.called())


def as_uses(calls: Iterable[tuple[str, registry.Configurable]]) -> set[Use]:
    return {Use(scope, configurable.name) for scope, configurable in calls}


def named_by(config: Config, keys: Iterable[str]) -> set[Use]:
    """What these bindings refer to, and what the bindings of those refer to. `config` is what `bind` returned."""
    found: set[Use] = set()
    queue = [use for key in keys if key in config.bindings for use in _references(config, key, "")]
    while queue:
        if (use := queue.pop()) not in found:
            found.add(use)
            queue += [
                each for key in filter(use.is_bound_by, config.bindings) for each in _references(config, key, use.scope)
            ]
    return found


def modules_of(config: Config) -> set[str]:
    """Those that define what the config binds or refers to."""
    bound = {Use(*split_key(key)[:2]) for key in config.bindings}
    return {use.module for use in bound | named_by(config, config.bindings)}


class Part:
    """The bindings that `is_root` picks, with the configurables and bindings that nothing else needs.

    `others` are configurables that the rest of the run is known to call.
    """

    def __init__(self, config: Config, is_root: Callable[[str], bool], others: Iterable[Use] = ()) -> None:
        roots = set(filter(is_root, config.bindings))
        named = named_by(config, roots)
        below = {key for key in config.bindings if any(use.is_bound_by(key) for use in named)}
        self._others = {*others, *named_by(config, config.bindings.keys() - roots - below)}
        self._is_root = is_root
        self.uses = named - self._others

    def has(self, key: str) -> bool:
        is_bound = any(use.is_bound_by(key) for use in self.uses)
        return self._is_root(key) or (is_bound and not any(use.is_bound_by(key) for use in self._others))

    @property
    def modules(self) -> set[str]:
        return {use.module for use in self.uses} - {use.module for use in self._others}


def beside_training(config: Config, others: Iterable[Use] = ()) -> Part:
    """The harmless parameters and what they name, such as callbacks and the wrappers of evaluations."""

    def is_harmless(key: str) -> bool:
        _, name, parameter = split_key(key)
        return _is_of_callback(key) or any(each.is_harmless(parameter) for each in registry.matching(name))

    return Part(config, is_harmless, others)


def callbacks(config: Config, others: Iterable[Use] = ()) -> Part:
    return Part(config, _is_of_callback, others)


def _is_of_callback(key: str) -> bool:
    """Also of a class that is bound but not listed, as a tracker that is switched off."""
    targets = (each.target for each in registry.matching(split_key(key)[1]))
    return key.endswith("Run.callbacks") or any(
        isinstance(each, type) and issubclass(each, Callback) for each in targets
    )


def _references(config: Config, key: str, caller_scope: str) -> Iterator[Use]:
    for part in parts_of(config.bindings[key].value):
        if isinstance(part, Reference):
            scope, _, name = part.name.rpartition("/")
            yield Use(scope or caller_scope, name)


def without_watching(config: Config) -> Config:
    """Without the modules that only callbacks and evaluations need, or the bindings that would import them.

    It imports nothing, and so works before `bind`.
    """
    watching = Config({}, {key: each for key, each in config.bindings.items() if key.endswith(_WATCHING_KEYS)})
    rest = Config({}, {key: each for key, each in config.bindings.items() if key not in watching.bindings})
    names = referenced(watching).keys() - referenced(rest).keys()
    short_names = {name.rpartition(".")[2] for name in names}
    bindings = {key: each for key, each in rest.bindings.items() if re.split("[./]", f"/{key}")[-2] not in short_names}
    others = {
        *referenced(Config({}, bindings)),
        *(key.rpartition("/")[2].rpartition(".")[0] for key in bindings),
    }
    imports = {
        module: origin
        for module, origin in config.imports.items()
        if not any(_holds(module, name) for name in names) or any(_holds(module, name) for name in others)
    }
    return Config(imports, bindings)


def _holds(module: str, name: str) -> bool:
    if "." in name:
        return name.rpartition(".")[0] == module
    file = source_file(module)
    return bool(file and re.search(rf"^(class|def) {re.escape(name)}\b".encode(), file.read_bytes(), re.MULTILINE))
