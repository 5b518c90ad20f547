"""A config as plain data, before any of the modules that it names is imported."""

import dataclasses
import shlex
from collections.abc import Callable
from typing import Any, NamedTuple

from runner.system import secrets


@dataclasses.dataclass(frozen=True)
class Reference:
    """`@name`, or `@name()` if `called`."""

    name: str
    called: bool = False

    def __repr__(self) -> str:
        return f"@{self.name}()" if self.called else f"@{self.name}"


@dataclasses.dataclass(frozen=True)
class Macro:
    """`%name`."""

    name: str

    def __repr__(self) -> str:
        return f"%{self.name}"


class Binding(NamedTuple):
    value: Any
    origin: str  # A file and line, or a flag: for error messages.


@dataclasses.dataclass(frozen=True)
class Config:
    """Imports with their origins, and bindings by key in the order of application. Macros are expanded."""

    imports: dict[str, str]
    bindings: dict[str, Binding]

    def overlaid(self, bindings: dict[str, Binding]) -> "Config":
        kept = {key: binding for key, binding in self.bindings.items() if key not in bindings}
        return Config(self.imports, kept | bindings)

    @property
    def files(self) -> set[str]:
        """Those that it was read from, the included ones too."""
        origins = (*self.imports.values(), *(binding.origin for binding in self.bindings.values()))
        return {origin.rpartition(", line ")[0] for origin in origins} - {""}

    def without_secrets(self) -> "Config":
        bindings = {key: Binding(secrets.hidden(value, key), origin) for key, (value, origin) in self.bindings.items()}
        return Config(self.imports, bindings)

    def with_secrets_of(self, other: "Config") -> "Config":
        """Takes over each binding that differs in nothing but a secret."""
        ours, theirs = self.without_secrets().bindings, other.without_secrets().bindings
        alike = [key for key in ours if key in theirs and ours[key].value == theirs[key].value]
        return Config(self.imports, self.bindings | {key: other.bindings[key] for key in alike})

    def text(self) -> str:
        lines = [f"import {module}" for module in self.imports]
        lines += [f"{key} = {literal(binding.value)}" for key, binding in self.bindings.items()]
        return "\n".join(lines) + "\n"


def transform(value: Any, function: Callable[[Any], Any]) -> Any:
    """Applies `function` to everything in a value that is not a list, tuple or dictionary."""
    if type(value) in (list, tuple):
        return type(value)(transform(item, function) for item in value)
    if type(value) is dict:
        return {transform(key, function): transform(item, function) for key, item in value.items()}
    return function(value)


def parts_of(value: Any) -> list[Any]:
    parts: list[Any] = []
    transform(value, parts.append)
    return parts


class _Infinity(float):
    def __repr__(self) -> str:
        return "1e999" if self > 0 else "-1e999"


def literal(value: Any) -> str:
    """The value in gin's syntax, which has no name for infinity."""
    infinities = (float("inf"), float("-inf"))
    return repr(transform(value, lambda x: _Infinity(x) if isinstance(x, float) and x in infinities else x))


def flags_for_secrets(config: Config) -> str:
    """The flags that bind again whatever has had a secret taken out."""
    lines = [f"{key}={literal(binding.value)}" for key, binding in config.bindings.items()]
    # With double quotes inside, the shell's single ones need no escapes.
    lines = [line if '"' in line else line.replace("'", '"') for line in lines if secrets.HIDDEN in line]
    return " ".join(f"--gin_bindings {shlex.quote(line)}" for line in lines)
