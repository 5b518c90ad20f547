"""The words that the user has typed for a run. A value among them is a setting, whatever it looks like."""

import contextlib
import os
import re
import sys
from collections.abc import Iterable
from typing import Any

from runner.system import machine
from runner.system.audit import AUDIT

_CONFIG_SUFFIXES = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin")
_MAX_CONFIG_BYTES = 2**20


class Typed:
    """Those on the command line, and in the config files that it or the code's `strings` name."""

    def __init__(self, strings: Iterable[str]) -> None:
        self._words = {word for each in sys.argv[1:] for word in (each, *re.split("[=,]", each))}
        for name in filter(_is_config, {*self._words, *strings}):
            with AUDIT.paused(), open(name, errors="replace") as file:
                self._words.update(re.findall(r"[\w./+-]+", file.read()))
        self._numbers = set()
        for word in self._words:
            with contextlib.suppress(ValueError):
                self._numbers.add(float(word))

    def __contains__(self, value: Any) -> bool:
        return value in (self._numbers if type(value) in (int, float) else self._words if type(value) is str else ())


def _is_config(name: str) -> bool:
    """A new one is the script's own record of its settings."""
    is_file = name.endswith(_CONFIG_SUFFIXES) and os.path.isfile(name) and os.access(name, os.R_OK)
    return is_file and os.path.getsize(name) <= _MAX_CONFIG_BYTES and not machine.is_new(name)
