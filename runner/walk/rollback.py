"""Takes back what some code has changed in objects that go on living in this process."""

import contextlib
import copy
from collections.abc import Collection, Iterator, Mapping
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from runner.backends import lookup
from runner.walk.baseline import Baseline, Entry, current_contents, name_of_path, spelt
from runner.walk.changes import ABSENT
from runner.walk.checksums import array_in, checksum_of, checksum_of_bytes, pieces
from runner.walk.contents import (
    access_to,
    are_same,
    delete_attribute,
    is_handle,
    is_left_out,
    is_same,
    set_attribute,
    set_items,
)
from runner.walk.modules import MODULES

# An object's id, and the name of one of its attributes, or None for its items, its numbers or its hidden state.
Slot: TypeAlias = tuple[int, str | None]

# Beyond this, an array is most likely a data set, and is only watched.
_MAX_COPIED_BYTES = 2**26


class Rollback(Baseline):
    """A baseline that also keeps the numbers and the hidden states, and so can go back to them."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._copies: dict[Entry, Any] = {}
        super().__init__(roots)

    @contextlib.contextmanager
    def following_imports(self) -> Iterator[None]:
        """Also takes each module of the user's that is imported inside `with`, as it is once it has run."""

        def on_import(module: ModuleType) -> None:
            others(module)
            self._add({module.__name__: module})

        others, MODULES.on_import = MODULES.on_import, on_import
        try:
            yield
        finally:
            MODULES.on_import = others

    def changed(self) -> list[Slot]:
        return [(id(entry.value), name) for entry in list(self.entries.values()) for name in self._changes_in(entry)]

    def undo(self, slots: Collection[Slot]) -> list[str]:
        """Passes over the slots of objects that it does not know. Returns the names of what it could not take back."""
        stuck = []
        for entry, name in ((self.entries[key], name) for key, name in slots if key in self.entries):
            if name is None and not self._undo_inside(entry):
                stuck.append(name_of_path(entry.path))
            elif name in entry.contents.attributes:
                set_attribute(entry.value, name, entry.contents.attributes[name])
            elif name is not None:
                delete_attribute(entry.value, name)
        return stuck

    def _measure(self, entry: Entry) -> None:
        super()._measure(entry)
        with contextlib.suppress(OSError):
            if entry.kind == "sealed" and (access := access_to(entry.value)):
                self._copies[entry] = copy.copy(access.get(entry.value))
        if entry.kind in ("array", "tensor") and entry.checksums is not None:
            array = array_in(entry.value)
            if array.nbytes <= _MAX_COPIED_BYTES:
                self._copies[entry] = array.copy()

    def _changes_in(self, entry: Entry) -> Iterator[str | None]:
        (then, items_then), (now, items_now) = entry.contents, current_contents(entry)
        for name in then | now:
            old, new = then.get(name, ABSENT), now.get(name, ABSENT)
            if not is_same(old, new) and spelt((".", name)) not in entry.ignored and not _is_set_up(old, new):
                yield name
        if not are_same(items_then, items_now) or self._has_changed_inside(entry):
            yield None

    def _has_changed_inside(self, entry: Entry) -> bool:
        if entry.checksums is None or hasattr(entry.value, "cache_info"):
            return False
        if entry.kind in ("sealed", "watched"):
            return [checksum_of(entry.value, self.entries)] != entry.checksums
        return list(map(checksum_of_bytes, pieces(array_in(entry.value)))) != entry.checksums

    def _undo_inside(self, entry: Entry) -> bool:
        value, items = entry.value, entry.contents.items
        if items is not None:
            set_items(value, items)
        elif entry not in self._copies:
            return False
        elif access := entry.kind == "sealed" and access_to(value):
            access.set(value, self._copies[entry])
        elif isinstance(value, np.ndarray):
            np.copyto(array_in(value), self._copies[entry])
        elif backend := lookup.of_tensor(value):
            backend.assign(value, self._copies[entry])
        return True


def _is_set_up(old: Any, new: Any) -> bool:
    """A module, a connection or a process that was made on first use stays, as a second one may not be possible."""
    return (old is None or old is ABSENT) and new is not ABSENT and is_handle(new) and not is_left_out(new)
