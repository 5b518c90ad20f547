"""The fingerprint of a loop that is not ours: its code, and the plain values that its objects were built with."""

import argparse
import ast
import contextlib
import dataclasses
import enum
import linecache
import math
import os
import re
import sys
import time
import types
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from runner.adapters.envs import is_env
from runner.adapters.state import LoopState, is_clock
from runner.adapters.typed import Typed
from runner.backends import lookup
from runner.fingerprint import taking
from runner.fingerprint.usage import USAGE
from runner.fingerprint.verdict import BUILT, SCRIPT, VERSION, Fingerprint
from runner.storage.record import private_fingerprint
from runner.system import machine
from runner.system.project import module_of
from runner.system.source_hash import SOURCES, digest_of_source, read_source
from runner.walk.baseline import Entry, Step, current_contents, name_of_path
from runner.walk.contents import is_same, is_third_party, set_attribute, set_items

STEPS = "config.Run.steps"
# The runner's own arguments may change from start to start, in the code and in its variables.
OPTIONS = ("base_dir", "checkpoint_every", "mirror", "max_time", "strict", "accept", "trackers")
_HARMLESS = ("verbose",)
# Stable-baselines3 keeps copies of the arguments of `learn` under these names.
_COPIES = ("locals", "_total_timesteps")
_CALLS = ("learn", "resumable")
_MAX_ITEMS, _MAX_SETTINGS = 100, 5000
_A_NAME, _A_TIME = "a name", "a time"


class _Setting(NamedTuple):
    """One that `is_chance` lies in an environment, or came from its reset. Without a seed, each build has another."""

    entry: Entry
    step: Step
    value: Any
    is_chance: bool

    @property
    def has_changed(self) -> bool:
        how, key = self.step
        return not is_same(self.entry.contents.slots(how)[key], current_contents(self.entry).slots(how).get(key, self))


class Settings:
    """`caller` is the frame of the user's that has called the runner. `drawn` is what unseeded resets have given it.

    Attributes:
        typed: The keys whose values the user has typed.
    """

    def __init__(self, state: LoopState, caller: types.FrameType, drawn: Sequence[Any], folder: Path) -> None:
        self._state, self._drawn, self._folder = state, drawn, folder
        self._options = set(_HARMLESS)  # The names of the variables that go into the runner's arguments.
        file = Path(caller.f_code.co_filename)
        self.script = file.name if file.is_file() and not is_interactive() else "a notebook"
        self._texts, self._sources = set[Any](), dict[str, str]()
        for name, module in state.modules.items():
            if (path := Path(vars(module).get("__file__") or "")).is_file() and path.suffix == ".py":
                self._add_source(path.stem if name == "__main__" else name, path)
        if self.script == "a notebook":
            self._sources["source.cell"] = self._digest("".join(linecache.getlines(str(file))).encode())
        self._job_ids = {
            os.getpid(),
            *(int(text) for name, text in os.environ.items() if re.search("JOB_?ID$", name) and text.isdecimal()),
        }
        self._typed = Typed(each for each in self._texts if isinstance(each, str))
        self._settings = dict(self._found())
        self.typed = {key for key, each in self._settings.items() if each.value in self._typed and not each.is_chance}

    def fingerprint(self, facts: Mapping[str, Any], weights: Mapping[str, Any], modules: list[str]) -> Fingerprint:
        """`facts` are further values, and `modules` the libraries' that training needs."""
        state, values = self._state, {key: each.value for key, each in self._settings.items()}
        seeds = (each for key, each in values.items() if re.search(r"\Wseed\W*$", key) and type(each) is int)
        values = {"agent": Path(self.script).stem, "seed": next(seeds, None), SCRIPT: self.script} | values
        values |= dict(facts) | self._sources | taking.describe_state({"policy": dict(weights)} if weights else {})
        for backend in state.backends:
            values |= taking.describe_machine(backend, state.device, os.environ, modules)
        harmless = [
            key
            for key, each in self._settings.items()
            if each.is_chance or re.findall(r"\w+", key)[-1] in self._options or self._is_output(each.value)
        ]
        return Fingerprint(private_fingerprint(values), [], [*harmless, STEPS, VERSION])

    def changed(self) -> list[str]:
        """The keys of those that have turned out to be state. A resume overwrites them, so they need not agree."""
        return [key for key, each in self._settings.items() if each.has_changed and key not in self.typed]

    def restore_chance(self, saved: Mapping[str, Any]) -> list[str]:
        """Gives those that are chance their saved values. Returns the names of those that had others."""
        restored = []
        for key, (entry, (how, name), value, is_chance) in self._settings.items():
            built, then = entry.contents.slots(how)[name], saved.get(key, value)
            can_change = not self._settings[key].has_changed and not isinstance(entry.value, tuple)
            if is_chance and can_change and then != value and not {then, value} & {_A_NAME, _A_TIME}:
                then = ast.literal_eval(then) if type(built) is tuple else then
                then = type(built)(then) if isinstance(built, np.generic) else then
                items = current_contents(entry).slots("[") | {name: then}
                if how == ".":
                    set_attribute(entry.value, name, then)
                else:
                    set_items(entry.value, items if isinstance(entry.value, dict) else list(items.values()))
                restored.append(key.removeprefix(BUILT))
        self._state.write_variables()
        return restored

    def as_text(self) -> str:
        values = private_fingerprint({key: each.value for key, each in self._settings.items()})
        lines = (
            f"# {key.removeprefix('config.')} = {value!r}" for key, value in values.items() if key.startswith("config.")
        )
        return "\n".join([f"# {self.script} owns this run's loop. It began with these values.", *lines, ""])

    def _is_output(self, value: Any) -> bool:
        """A file or a folder that this start has written, or one that the run lies in."""
        is_path = isinstance(value, str) and os.path.exists(value)
        return is_path and (machine.is_new(value) or self._folder.resolve().is_relative_to(os.path.realpath(value)))

    def _add_source(self, name: str, file: Path) -> None:
        source = read_source(file)
        USAGE.loaded_files.add(file.resolve())
        self._sources[f"source.{name}"] = digest = self._digest(source.text) or source.digest
        SOURCES[digest] = source._replace(digest=digest)

    def _digest(self, text: bytes) -> str:
        """Without the runner's arguments. It notes the code's strings and numbers on the way."""
        with contextlib.suppress(SyntaxError, ValueError):
            tree = ast.parse(text)
            for node in ast.walk(tree):
                if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in _CALLS:
                    self._options.update(*map(_variables_passed_by, node.keywords))
                    node.keywords = [each for each in node.keywords if each.arg not in OPTIONS]
                elif isinstance(node, ast.Constant) and isinstance(node.value, str | int | float):
                    self._texts.add(node.value)
            return digest_of_source(ast.unparse(tree).encode(), is_package=False)
        return ""

    def _found(self) -> Iterator[tuple[str, _Setting]]:
        skipped: set[Entry | None] = set()
        shallow: set[Entry | None] = set()  # The roots, and the plain containers that they hold.
        of_envs: set[Entry | None] = set()
        count = 0
        for entry in self._state.baseline.entries.values():
            if entry.parent in skipped or not _may_hold_settings(entry):
                skipped.add(entry)
                continue
            if not entry.parent or (entry.parent in shallow and _is_container(entry.value) and _is_public(entry.step)):
                shallow.add(entry)
            if entry.parent in of_envs or is_env(entry.value) or any(entry.value is each for each in self._drawn):
                of_envs.add(entry)
            for step, child in entry.children():
                is_chance = entry in of_envs or (not entry.parent and any(is_same(child, each) for each in self._drawn))
                is_chance = is_chance and not (type(child) is float and child % 1 and child in self._typed)
                is_shown = entry in shallow and _is_public(step) and not is_chance
                value = self._as_setting(child, is_variable=not entry.parent, is_shown=is_shown)
                if value is not NotImplemented and step[1] not in _COPIES and (count := count + 1) <= _MAX_SETTINGS:
                    # Runs that differ only in their seed belong to one group of a report.
                    prefix = "config." if is_shown and "seed" not in str(step[1]) else BUILT
                    yield prefix + _short(name_of_path([*entry.path, step])), _Setting(entry, step, value, is_chance)

    def _as_setting(self, value: Any, *, is_variable: bool, is_shown: bool) -> Any:
        """As JSON, or NotImplemented. What is most likely new at each start, such as a time, counts only as that."""
        value = value.item() if isinstance(value, np.generic) else str(value) if isinstance(value, Path) else value
        if value in self._typed:
            return value
        if isinstance(value, str):
            is_given = not value or value in self._texts or (value.isidentifier() and not re.search(r"\d", value))
            return value if is_given else _A_NAME
        if type(value) is float and not math.isfinite(value):
            return repr(value)
        if type(value) in (int, float):
            return _A_TIME if value not in self._texts and self._is_measured(value, is_variable) else value
        if value is None or type(value) is bool:
            return value
        if (
            type(value) is tuple
            and len(value) <= _MAX_ITEMS
            and all(type(each) in (bool, int, float) for each in value)
        ):
            return repr(value)
        if isinstance(value, enum.Enum | type):
            return getattr(value, "__name__", None) or str(value)
        if is_shown and callable(value) and module_of(type(value)).startswith("stable_baselines3.common.utils"):
            return re.sub(r" at 0x[0-9a-f]+", "", repr(value))  # A schedule.
        return f"a {type(value).__name__}" if is_shown and _has_own_attributes(value) else NotImplemented

    def _is_measured(self, number: float, is_variable: bool) -> bool:
        if is_clock(number) or (type(number) is int and number in self._job_ids and number > 2**10):
            return True
        is_long = type(number) is float and len(repr(number).strip("0.")) > 9
        # Such a variable of a script may be a duration. The witness shows whether it matters.
        since = max(time.perf_counter(), time.monotonic()) - number
        return is_long and (
            (is_variable and 0 < number < machine.seconds_running()) or 0 <= since <= machine.seconds_running()
        )


def is_interactive() -> bool:
    """As a notebook is, which an exit would end."""
    ipython = sys.modules.get("IPython")
    return hasattr(sys, "ps1") or bool(ipython and ipython.get_ipython())


def _variables_passed_by(keyword: ast.keyword) -> Sequence[str]:
    """To the runner alone, as far as their names tell. One that is only part of a folder's name still counts."""
    name = ast.unparse(keyword.value).rpartition(".")[2]
    if keyword.arg == "checkpoint_every" and not re.search("checkpoint|ckpt|save", name.lower()):
        return ()  # It may be a length of the script's own, such as that of an epoch.
    return OPTIONS if keyword.arg is None else [name] if keyword.arg in OPTIONS else ()


def _may_hold_settings(entry: Entry) -> bool:
    """What another library's object holds may be an id or an address, and a writer's cannot change training."""
    value = entry.value
    is_foreign = is_third_party(type(value)) and not lookup.of_object(value)
    is_writer = hasattr(type(value), "add_scalar") or hasattr(type(value), "dump")
    is_long = len(entry.contents.items or ()) > _MAX_ITEMS
    is_code = isinstance(value, types.CodeType)
    return (
        entry.kind == "holder" and entry.step[1] not in _COPIES and not (is_foreign or is_writer or is_long or is_code)
    )


def _is_container(value: Any) -> bool:
    plain = isinstance(value, dict | list | tuple | argparse.Namespace | types.SimpleNamespace)
    return plain or (dataclasses.is_dataclass(value) and not isinstance(value, type))


def _is_public(step: Step) -> bool:
    return not str(step[1]).startswith("_")


def _has_own_attributes(value: Any) -> bool:
    return hasattr(value, "__dict__") and not isinstance(value, types.ModuleType | types.FunctionType)


def _short(name: str) -> str:
    """A module's variable is in a scope of its own, and so has its name twice."""
    return re.sub(r"^([\w.]+):(\w+)\.\2", r"\1.\2", name)
