"""Sums up the numbers and arrays that built objects hold, so that other data shows however it was read."""

import contextlib
import hashlib
import math
import mmap
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from runner.walk import sealed
from runner.walk.baseline import Baseline, Entry, Step, name_of_path, spelt
from runner.walk.checksums import array_in, checksum_of_bytes, layout_of, leaves_of, pieces
from runner.walk.contents import is_view, kind_of
from runner.walk.encoding import memory_of

# By name: a hash of what is exact on any machine, a hash of the floats, and their sum, which rounding hardly moves.
Held: TypeAlias = dict[str, list[Any]]

# Beyond these, what an object holds shares the object's name.
_MAX_NAMES, _MAX_NAMED_ITEMS = 2000, 100
_FLOATS_AT_ONCE = 2**18
_TOLERANCE = 1e-5


class _Sum:
    def __init__(self) -> None:
        self._exact, self._floats, self._total = hashlib.sha256(), hashlib.sha256(), 0.0
        self._loose_floats: list[float] = []

    def add(self, value: Any) -> None:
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
        self.add(np.array(self._loose_floats))
        return [self._exact.hexdigest()[:12], self._floats.hexdigest()[:12], self._total]


def held_by(baseline: Baseline, saved_anyway: Iterable[Any] = ()) -> Held:
    """Call it before anything changes the baseline's objects. The arrays in `saved_anyway` do not count."""
    skipped = set(map(memory_of, saved_anyway))
    sums: dict[str, _Sum] = {}
    shared_names: dict[Entry | None, str | None] = {None: None}
    job_ids = {int(text) for name, text in os.environ.items() if re.search("JOB_?ID$", name) and text.isdecimal()}

    def add(name: str, values: Iterable[Any], *, with_text: bool) -> None:
        for value in values:
            is_text = isinstance(value, str) and with_text and os.sep not in value
            if is_text or isinstance(value, int | float | bytes | np.number | np.bool_ | np.ndarray):
                sums.setdefault(name, _Sum()).add(value)

    for entry in baseline.entries.values():
        shared = shared_names.get(entry.parent)
        name = shared or name_of_path(entry.path)
        items = entry.contents.items
        is_list = isinstance(items, list) and any(kind_of(each) != "holder" for each in items)
        is_long = len(items or ()) > _MAX_NAMED_ITEMS or len(sums) > _MAX_NAMES
        shared_names[entry] = shared or (name if entry.parent and (is_list or is_long) else None)
        if not entry.is_tracked or entry.is_always_saved or (entry.layout and memory_of(entry.value) in skipped):
            continue
        add(name, _own_numbers(baseline, entry), with_text=True)
        if isinstance(items, dict) and shared_names[entry]:
            add(name, _flat(items), with_text=False)
        for step, child in entry.children():
            if (
                kind_of(child) == "value"
                and not _is_ignored(entry, step)
                and not (type(child) is int and child in job_ids)
            ):
                own_name = shared_names[entry] or name_of_path([*entry.path, step])
                # A lone text is most likely a path or a name, which differs from start to start.
                add(own_name, _flat([child]), with_text=isinstance(items, list) or type(child) is tuple)
    return {name: each.result() for name, each in sums.items()}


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


def _own_numbers(baseline: Baseline, entry: Entry) -> Iterable[Any]:
    value = entry.value
    if entry.kind in ("array", "tensor") and not _is_seen_elsewhere(value):
        with contextlib.suppress(TypeError):
            return [array_in(value)]
    access = sealed.access_to(value) if entry.kind == "sealed" else None
    if entry.kind == "watched" or (access and not access.is_random):
        return _flat(leaves_of(value, baseline.entries))
    if isinstance(value, set | frozenset):
        return _flat(sorted((each for each in value if kind_of(each) == "value"), key=ascii))
    return ()


def _is_seen_elsewhere(value: Any) -> bool:
    """A view is part of its base, and a mapped file is hashed as a file."""
    return isinstance(value, np.ndarray) and (
        is_view(value) or isinstance(value, np.memmap) or isinstance(value.base, mmap.mmap)
    )


def _is_ignored(entry: Entry, step: Step) -> bool:
    return bool(entry.ignored) and spelt(step) in entry.ignored


def _flat(values: Iterable[Any]) -> Iterable[Any]:
    return (leaf for value in values for leaf in (value if type(value) is tuple else (value,)))
