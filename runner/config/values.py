"""A config as plain data, before any of the modules that it names is imported, and how to write it as gin."""

import dataclasses
import math
import os
import re
import shlex
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from runner.system import secrets
from runner.system.errors import UsageError, require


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

    @property
    def file(self) -> str:
        return _file_in(self.origin)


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
        return set(map(_file_in, origins)) - {""}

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


def _file_in(origin: str) -> str:
    return origin.rpartition(", line ")[0]


def split_key(key: str) -> tuple[str, str, str]:
    """The scope, configurable and parameter in "scope/Name.parameter"."""
    scope, _, rest = key.rpartition("/")
    name, _, parameter = rest.rpartition(".")
    return scope, name, parameter


def scoped(scope: str, name: str) -> str:
    return f"{scope}/{name}" if scope else name


def referenced(config: Config) -> dict[str, str]:
    """The names after an @, without their scopes, each with its origin."""
    return {
        part.name.rpartition("/")[2]: origin
        for value, origin in config.bindings.values()
        for part in parts_of(value)
        if isinstance(part, Reference)
    }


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


def as_bindings(given: Mapping[str, Any]) -> list[str]:
    """Writes a dictionary of Python values as lines of gin."""
    lines = []
    for key, value in given.items():
        require(
            isinstance(key, str) and re.fullmatch(r"[\w./]+", key),
            f"gin_bindings: {key!r} is not a key like 'DQN.gamma'.",
        )
        lines.append(f"{key} = {literal(_plain(key, value))}")
    return lines


def _plain(key: str, value: Any) -> Any:
    if hasattr(value, "tolist"):  # An array or a number of NumPy's.
        value = value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {_plain(key, name): _plain(key, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_plain(key, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if type(value) is str and (name := re.fullmatch(r"([@%])([A-Za-z_][\w./]*)(\(\))?", value)):
        return Macro(name[2]) if name[1] == "%" else Reference(name[2], bool(name[3]))
    if value is None or type(value) in (bool, int, str) or (type(value) is float and not math.isnan(value)):
        return value
    raise UsageError(
        f"gin_bindings: gin cannot hold {value!r}, in {key}. Give numbers, text, True, False, None, or lists and "
        "dictionaries of them. Name a class or a function as text, like '@my_module.Name'."
    )
