"""Gives what had not changed at the save its built value again, after a replay or a `set_state` has changed it."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from runner.backends import lookup
from runner.walk.baseline import Baseline, Entry, current_contents, spelt
from runner.walk.changes import ABSENT, below
from runner.walk.checksums import array_in
from runner.walk.contents import is_same, kind_of, set_attribute, set_items

_ALL = None  # In place of a step: all the items or numbers of an object.


class Undoer:
    """`table` is the JSON that `changes` wrote."""

    def __init__(self, baseline: Baseline, table: Mapping[str, Any]) -> None:
        self._baseline = baseline
        self._changed: dict[Entry | None, set[Any]] = {}
        for patch in table["patches"]:
            steps = self._changed.setdefault(baseline.entry_at(patch["path"]), set())
            steps |= {(".", key) for key, *_ in patch.get("attributes", ())}
            steps |= {("[", key) for key, *_ in patch.get("items", ())}
            steps |= {_ALL} if "all_items" in patch or "number" in patch else set()
        for each in table["unsaved"]:
            self._changed.setdefault(baseline.entry_at(each["path"]), set()).add(each["step"] and tuple(each["step"]))

    def after_a_replay(self) -> None:
        """All but the handles that it has made, which may be in use."""
        self._undo(lambda old, new: self._is_plain(old) and not is_handle(new))

    def after_set_state(self) -> None:
        """It may have put a copy in place of an object that others hold too, or an old number over an edited one."""
        entries = self._baseline.entries
        self._undo(lambda old, new: _are_numbers(old, new) or (id(old) in entries and self._is_plain(old)))

    def _undo(self, should: Callable[[Any, Any], bool]) -> None:
        for entry in [each for each in self._baseline.entries.values() if each.is_tracked]:
            for name, old in self._to_undo(entry, ".", should).items():
                set_attribute(entry.value, name, old)
            if _ALL not in self._changed.get(entry, ()):
                self._undo_items(entry, should)
                _undo_number(entry)

    def _undo_items(self, entry: Entry, should: Callable[[Any, Any], bool]) -> None:
        built, now = entry.contents.items, current_contents(entry)
        if isinstance(built, list) and len(built) != len(now.items or ()):
            if should(None, None) and not any(map(is_handle, now.items or ())):
                set_items(entry.value, built)
        elif built and not isinstance(entry.value, set) and (undone := self._to_undo(entry, "[", should)):
            items = now.slots("[") | undone
            set_items(entry.value, items if isinstance(built, dict) else list(items.values()))

    def _to_undo(self, entry: Entry, how: str, should: Callable[[Any, Any], bool]) -> dict[Any, Any]:
        present, changed = current_contents(entry).slots(how), self._changed.get(entry, ())
        return {
            key: old
            for key, old in entry.contents.slots(how).items()
            if not is_same(old, new := present.get(key, ABSENT))
            and (how, key) not in changed
            and spelt((how, key)) not in entry.ignored
            and should(old, new)
        }

    def _is_plain(self, value: Any) -> bool:
        """Whether the walk sees all of the state in a value that was built."""
        entry = self._baseline.entries.get(id(value))
        if entry is None:
            return kind_of(value) == "value"
        inner = below(self._baseline, entry)
        return all(each.kind not in ("watched", "opaque") or isinstance(each.value, type) for each in inner)


def is_handle(value: Any) -> bool:
    return kind_of(value) in ("watched", "opaque")


def _undo_number(entry: Entry) -> None:
    if entry.checksums and entry.number is not None:
        now = array_in(entry.value)
        if not is_same(entry.number, now.item()):
            backend = lookup.of_tensor(entry.value) or lookup.named("numpy")
            backend.assign(entry.value, np.array(entry.number, now.dtype))


def _are_numbers(*values: Any) -> bool:
    return all(isinstance(each, int | float | np.number) and not isinstance(each, bool) for each in values)
