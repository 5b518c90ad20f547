"""Names a run after what it trains, so that the name depends on nothing else in the sweep."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from runner.config import parts, registry
from runner.config.binding import split_key
from runner.config.effective import comparable, is_customized
from runner.config.values import Config
from runner.system.secrets import hidden

TrainingSettings: TypeAlias = dict[str, Any]

ENV, SEED, STEPS, NAME = "Environment.id", "Run.seed", "Run.steps", "Run.name"
_MAX_SUFFIX_BYTES = 100


def training_settings(config: Config) -> TrainingSettings:
    """The bindings that can affect training and differ from their defaults. `config` is what `bind` returned."""
    found, beside = {}, parts.beside_training(config)
    for key, binding in config.bindings.items():
        scope, name, parameter = split_key(key)
        defaults = registry.matching(name)[0].defaults()
        # A scoped binding counts even at its default, since it may override a binding outside the scope.
        if not beside.has(key) and (scope or is_customized(defaults, parameter, binding.value)):
            found[key] = hidden(comparable(binding.value), key)
    return found


def changes(base: Config, config: Config) -> TrainingSettings:
    """The values that make `config` train differently from `base`, which it extends, except environment and seed."""
    before, after = training_settings(base), training_settings(config)
    return {
        key: hidden(comparable(binding.value), key)
        for key, binding in sorted(config.bindings.items())
        if key not in (ENV, SEED) and (key in before, before.get(key)) != (key in after, after.get(key))
    }


def suffix(changed: Mapping[str, Any]) -> str:
    """A suffix like "-DQN.gamma=0.9". If it has to be shortened or have characters replaced, a hash is appended."""
    exact = [f"{key}={_spelt(value)}" for key, value in changed.items()]
    plain = [re.sub(r"[^\w.,=+-]+", "_", each, flags=re.ASCII) for each in exact]
    text = "".join(f"-{each}" for each in plain)
    if plain == exact and len(text) <= _MAX_SUFFIX_BYTES:
        return text
    digest = hashlib.sha256(json.dumps(changed, sort_keys=True).encode()).hexdigest()
    return f"{text[:_MAX_SUFFIX_BYTES].rstrip('_-')}-{digest[:8]}"


def _spelt(value: Any) -> str:
    if isinstance(value, str) and re.fullmatch(r"@?(?!True|False|None)[A-Za-z][\w.]*", value):
        return value.removeprefix("@")
    if isinstance(value, list) and value and not any(isinstance(item, list | dict) for item in value):
        return ",".join(map(_spelt, value))
    return json.dumps(value, sort_keys=True) if isinstance(value, dict) else repr(value)
