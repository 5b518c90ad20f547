"""Sums up the numbers and arrays that built objects hold, so that other data shows however it was read."""

import collections
import contextlib
import hashlib
import math
import mmap
import os
import re
import types
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from runner.walk.baseline import Baseline, Entry, Step, name_of_path, spelt
from runner.walk.checksums import array_in, checksum_of_bytes, layout_of, leaves_of, memory_of, pieces
from runner.walk.contents import access_to, is_table, is_third_party, is_view, kind_of

# By name: a hash of what is exact on any machine, a hash of the floats, their sum, which rounding hardly moves, and
# whether it is a setting: one whole number, flag or text.
Held: TypeAlias = dict[str, list[Any]]

# Beyond these, what an object holds shares the object's name.
_MAX_NAMES, _MAX_NAMED_ITEMS = 2000, 100
_FLOATS_AT_ONCE = 2**18
_TOLERANCE = 1e-5
_DATA = (int, float, str, bytes, np.number, np.bool_, np.ndarray)


class _Sum:
    def __init__(self) -> None:
        self._exact, self._floats, self._total = hashlib.sha256(), hashlib.sha256(), 0.0
        self._loose_floats: list[float] = []
        self._kinds: list[type] = []  # Of the first two values.

    def add(self, value: Any) -> None:
        if len(self._kinds) < 2:
            self._kinds.append(type(value))
        if isinstance(value, float | np.floating):
            self._loose_floats.append(float(value))
        elif not isinstance(value, np.ndarray):
            self._exact.update(ascii(value.item() if isinstance(value, np.generic) else value).encode())
        else:
            self._exact.update(layout_of(value).encode())
            checksums = str(list(map(checksum_of_bytes, pieces(value)))).encode()
            (self._floats if value.dtype.kind == "f" else self._exact).update(checksums)
            flat = value.reshape(-1) if value.dtype.kind == "f" else value.reshape(-1)[:0]
            for start in range(0, flat.size, _FLOATS_AT_ONCE):
                if (some := flat[start : start + _FLOATS_AT_ONCE]).any():
                    self._total += weighted_magnitude(some)

    def result(self) -> list[Any]:
        is_setting = self._kinds in ([int], [bool], [str])
        self.add(np.array(self._loose_floats))
        return [self._exact.hexdigest()[:12], self._floats.hexdigest()[:12], self._total, is_setting]


def held_by(baseline: Baseline, saved_anyway: Iterable[Any] = ()) -> Held:
    """Call it before anything changes the baseline's objects. The arrays in `saved_anyway` do not count."""
    skipped = set(map(memory_of, saved_anyway))
    sums: dict[str, _Sum] = collections.defaultdict(_Sum)
    shared_names: dict[Entry | None, str | None] = {None: None}
    lone_value = _LoneValues(baseline)
    for entry in baseline.entries.values():
        shared = shared_names.get(entry.parent)
        name, items = shared or name_of_path(entry.path), entry.contents.items
        is_list = isinstance(items, list) and any(kind_of(each) != "holder" for each in items)
        is_long = len(items or ()) > _MAX_NAMED_ITEMS or len(sums) > _MAX_NAMES
        shared = shared_names[entry] = shared or (name if entry.parent and (is_list or is_long) else None)
        if not entry.is_tracked or entry.is_always_saved or (entry.layout and memory_of(entry.value) in skipped):
            continue
        found = [(name, each) for each in _own_data(baseline, entry)]
        if shared and isinstance(items, dict):
            found += [(name, key) for key in _flat(items) if not isinstance(key, str)]
        for step, child in entry.children():
            if kind_of(child) == "value" and not _is_ignored(entry, step):
                own_name = shared or name_of_path([*entry.path, step])
                is_lone = not isinstance(items, list) and type(child) is not tuple
                found += [(own_name, each) for each in ([lone_value(child)] if is_lone else _flat([child]))]
        for own_name, value in found:
            if isinstance(value, _DATA) and not (isinstance(value, str) and os.sep in value):
                sums[own_name].add(value)
    return {name: each.result() for name, each in sums.items()}


class _LoneValues:
    """Says what counts of a value that is no part of a list."""

    def __init__(self, baseline: Baseline) -> None:
        code = (each.value for each in baseline.entries.values() if isinstance(each.value, types.CodeType))
        self._texts = {text for each in code for text in _flat(each.co_consts) if isinstance(text, str)}
        variables = os.environ.items()
        self._job_ids = {int(text) for name, text in variables if re.search("JOB_?ID$", name) and text.isdecimal()}

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str):
            # One that the code names is a setting. Any other is most likely a name that differs from start to start.
            return value if value in self._texts and os.sep not in value else "a name"
        return None if type(value) is int and value in self._job_ids else value


def differing(one: Mapping[str, list[Any]], other: Mapping[str, list[Any]], *, may_round: bool = False) -> list[str]:
    """The names that both have, with other values."""

    def is_same(then: list[Any], now: list[Any]) -> bool:
        is_close = may_round and math.isclose(then[2], now[2], rel_tol=_TOLERANCE)
        return then[0] == now[0] and (then[1] == now[1] or is_close)

    return [name for name in one if name in other and not is_same(one[name], other[name])]


def weighted_magnitude(array: np.ndarray) -> float:
    """A sum that depends on the order and the signs of the elements. No term is negative, so nothing cancels."""
    with np.errstate(all="ignore"):
        values = np.nan_to_num(array.ravel().astype(np.float64), posinf=0, neginf=0)
        return float(np.sum(np.maximum(values, -0.5 * values) * np.linspace(1, 2, len(values))))


def _own_data(baseline: Baseline, entry: Entry) -> Iterable[Any]:
    value = entry.value
    if entry.kind in ("array", "tensor") and not _is_seen_elsewhere(value):
        with contextlib.suppress(TypeError):
            return [array_in(value)]
    access = access_to(value) if entry.kind == "sealed" else None
    if is_table(type(value)) or (access and not access.is_random):
        return _flat(leaves_of(value, baseline.entries))
    if entry.kind == "watched":  # Its whole numbers may well be handles.
        return (each for each in _flat(leaves_of(value, baseline.entries)) if isinstance(each, float | np.ndarray))
    if isinstance(value, set | frozenset):
        return _flat(sorted((each for each in value if kind_of(each) == "value"), key=ascii))
    return ()


def _is_seen_elsewhere(value: Any) -> bool:
    """A view is part of its base, and a mapped file is hashed as a file."""
    return isinstance(value, np.ndarray) and (
        is_view(value) or isinstance(value, np.memmap) or isinstance(value.base, mmap.mmap)
    )


def _is_ignored(entry: Entry, step: Step) -> bool:
    is_a_librarys_own = step[0] == "." and step[1].startswith("_") and is_third_party(type(entry.value))
    return (is_a_librarys_own and entry.parent is not None) or (bool(entry.ignored) and spelt(step) in entry.ignored)


def _flat(values: Iterable[Any]) -> Iterable[Any]:
    return (leaf for value in values for leaf in (value if type(value) is tuple else (value,)))
