"""The config in effect: every parameter of everything that was built, defaults included."""

import dataclasses
import enum
import hashlib
import json
import math
import re
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from runner.config import parts, registry
from runner.config.binding import scoped, split_key
from runner.config.parts import outer_scopes
from runner.config.values import Binding, Config, Macro, Reference, literal, parts_of, referenced, transform
from runner.system import secrets

BY_CONTENT = "array or table with the content hash "
_MAX_INLINE_ELEMENTS = 100


@dataclasses.dataclass(frozen=True)
class Parameter:
    value: Any
    customized: bool
    harmless: bool


def effective_parameters(config: Config) -> dict[str, Parameter]:
    """The parameters in effect, sorted by key. `config` is what `bind` returned. Call this once the agent is built."""
    beside = parts.beside_training(config, parts.called())
    built = [*registry.called(), *((use.scope, use.configurable) for use in beside.uses)]
    # This project's configurables are all built at the start, but a user's function may first be called in mid-run.
    references = referenced(config)
    for key in config.bindings:
        scope, name, _ = split_key(key)
        configurable = registry.matching(name)[0]
        if not configurable.is_own and (not configurable.home or name in references):
            built.append((scope, configurable))

    parameters = {}
    for scope, configurable in built:
        defaults = configurable.defaults()
        for name, value in (defaults | _bound_values(config, scope, configurable.name)).items():
            key = scoped(scope, f"{configurable.name}.{name}")
            parameters[key] = Parameter(value, is_customized(defaults, name, value), beside.has(key))
    return dict(sorted(parameters.items()))


def is_customized(defaults: Mapping[str, Any], name: str, value: Any) -> bool:
    return name not in defaults or comparable(value) != comparable(defaults[name])


def _bound_values(config: Config, scope: str, name: str) -> dict[str, Any]:
    return {
        split_key(key)[2]: binding.value
        for outer in outer_scopes(scope)
        for key, binding in config.bindings.items()
        if split_key(key)[:2] == (outer, name)
    }


def unused_keys(config: Config, parameters: Mapping[str, Parameter]) -> list[str]:
    built = {split_key(key)[:2] for key in parameters}
    # A binding also reaches the scopes inside its own.
    reached = {(outer, name) for scope, name in built for outer in outer_scopes(scope)}
    return [key for key in config.bindings if split_key(key)[:2] not in reached]


def resolved_text(config: Config, parameters: Mapping[str, Parameter]) -> str:
    """A gin file that reproduces this run, with every default written out if gin's syntax can express it."""
    bindings, unspellable = {}, []
    for key, parameter in parameters.items():
        value = transform(parameter.value, _as_reference)
        if all(map(_has_gin_literal, parts_of(value))):
            bindings[key] = Binding(value, "")
        else:
            unspellable.append(f"# {key} has its default, {literal(comparable(value))}\n")
    return Config(config.imports, bindings).text() + "".join(unspellable)


def _as_reference(value: Any) -> Any:
    configurable = registry.of(value)
    return Reference(configurable.name) if configurable else value


def _has_gin_literal(value: Any) -> bool:
    if type(value) is float:
        return not math.isnan(value)
    return value is None or type(value) in (bool, int, str, Reference, Macro)


def comparable(value: Any) -> Any:
    """The value as JSON that does not depend on its spelling or on the process."""
    value = _as_reference(value)
    if isinstance(value, Macro):
        return comparable(registry.constants(value.name)[0])
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, np.ndarray | np.generic) and value.size <= _MAX_INLINE_ELEMENTS:
        return comparable(value.tolist())
    if hasattr(type(value), "__array__"):
        return f"{BY_CONTENT}{_content_hash(value)}"
    if isinstance(value, float):
        return value if math.isfinite(value) else repr(value)
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, Mapping):
        return {str(key): comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [comparable(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((comparable(item) for item in value), key=repr)
    is_record = isinstance(value, types.SimpleNamespace) or (
        dataclasses.is_dataclass(value) and not isinstance(value, type)
    )
    if is_record and BY_CONTENT in (fields := json.dumps(comparable(getattr(value, "__dict__", {})))):
        return f"{BY_CONTENT}{hashlib.sha256(fields.encode()).hexdigest()[:16]}"
    return getattr(value, "__qualname__", None) or _without_our_modules(re.sub(r" at 0x[0-9a-f]+", "", repr(value)))


def as_of_today(stored: Any, key: str) -> Any:
    """A value from an earlier version's fingerprint, as this version would write it."""
    return secrets.hidden(transform(stored, _without_our_modules), key)


def _without_our_modules(value: Any) -> Any:
    """They are internal, and change between versions, so only the class's name stays."""
    return re.sub(r"(?<![\w.])runner(\.[a-z_]+)+\.(?=_?[A-Z])", "runner.", value) if isinstance(value, str) else value


def _content_hash(value: Any) -> str:
    """Hashes an array, or a table's columns, column names and index. A `repr` would leave most of the data out."""
    names = list(getattr(value, "column_names", getattr(value, "columns", ())))
    arrays = [names, *(value[name] for name in names)] if names else [value]
    if hasattr(getattr(value, "index", None), "__array__"):
        arrays.append(value.index)
    hasher = hashlib.sha256()
    for array in map(np.asarray, arrays):
        hasher.update(f"{array.dtype}{array.shape}".encode())
        hasher.update(json.dumps(comparable(array.tolist())).encode() if array.dtype == object else array.tobytes())
    return hasher.hexdigest()[:16]
