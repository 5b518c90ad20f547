"""Writes a dictionary of Python values as gin bindings."""

import math
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from runner.config.values import Macro, Reference, literal
from runner.system.errors import UsageError, require


def as_bindings(given: Mapping[str, Any]) -> list[str]:
    lines = []
    for key, value in given.items():
        require(
            isinstance(key, str) and re.fullmatch(r"[\w./]+", key),
            f"gin_bindings: {key!r} is not a key like 'DQN.gamma'.",
        )
        lines.append(f"{key} = {literal(_plain(key, value))}")
    return lines


def _plain(key: str, value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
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
