"""Makes the changes that `changes` wrote down, in place, to objects that were built anew."""

import contextlib
import functools
import importlib
import json
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from runner.backends import lookup
from runner.interface.state import State
from runner.system.garbage import uncollected
from runner.walk import sealed
from runner.walk.baseline import Baseline, Entry, Step, current_contents, name_of_path
from runner.walk.changes import ABSENT, first_look, stored_bytes
from runner.walk.checksums import PIECE_BYTES, array_in
from runner.walk.contents import delete_attribute, kind_of, set_attribute, set_items
from runner.walk.decoding import Decoder, MisfitError
from runner.walk.losses import Losses, UnsavedChange
from runner.walk.undoing import Undoer, is_handle

_Write = tuple[str, Callable[[], object]]
_NO_CHANGES: dict[str, list[Any]] = {"nodes": [], "patches": [], "unsaved": [], "modules": []}


@uncollected()
def put_back(
    baseline: Baseline,
    saved: State,
    saved_anyway: State,
    load: Callable[[], object],
    *,
    importable: Container[str] = (),
    keeps_generators: bool = True,
    keeps_constants: bool = True,
) -> Losses:
    """Calls `load`, and leaves each object as it was at the save, or as it was built if it had not changed.

    Args:
        saved: What `changes` gave, and `saved_anyway` what it was given.
        load: The owner's own way to restore itself. It is trusted with whatever the walk cannot save.
        importable: The modules that may be imported, if the run had imported them by then.
        keeps_generators: False leaves the random generators as they were built.
        keeps_constants: False does so with the weights that never changed, which an edit may have replaced.
    """
    table = json.loads(stored_bytes(saved["table"]).tobytes()) if saved else _NO_CHANGES
    for module in table["modules"]:
        if module in importable:
            importlib.import_module(module)
    decoder = Decoder(baseline, table["nodes"], list(map(stored_bytes, saved.get("bytes", ()))), saved_anyway)
    patcher = _Patcher(baseline, decoder, keeps_generators)
    writes = patcher.plan(each for each in table["patches"] if keeps_constants or not each.get("is_constant"))
    undoer = Undoer(baseline, table)
    undoer.after_a_replay()
    noted = ((baseline.entry_at(each["path"]), each) for each in table["unsaved"])
    unsaved = [UnsavedChange(baseline, entry, each) for entry, each in noted if entry]
    load()
    for change in unsaved:
        change.judge(patcher.losses)
    undoer.after_set_state()
    for name, write in writes:
        try:
            write()
        except (MisfitError, ValueError) as error:
            patcher.losses.lost[name] = f"cannot be put back: {error}"
    return patcher.losses


class _Patcher:
    def __init__(self, baseline: Baseline, decoder: Decoder, keeps_generators: bool) -> None:
        self.losses = Losses()
        self._baseline, self._decoder, self._keeps_generators = baseline, decoder, keeps_generators

    def plan(self, patches: Iterable[Mapping[str, Any]]) -> list[_Write]:
        """The writes, each with the attribute of a root that it lies below. One that fits only in part gets none."""
        writes, last = list[_Write](), list[_Write]()
        for patch in patches:
            with self._noting_misfit(patch["path"]):
                entry = self._decoder.entry_at(patch["path"], patch["layout"])
                backend = lookup.of_object(entry.value)
                planned = last if backend and backend.is_restored_last(entry.value) else writes
                for path, write in self._writes(entry, patch):
                    planned.append((name_of_path(path[:2]), write))
        return [(name, write) for name, write in (*writes, *last) if name not in self.losses.lost]

    @contextlib.contextmanager
    def _noting_misfit(self, path: list[Step]) -> Iterator[None]:
        try:
            yield
        except MisfitError as error:
            self.losses.lost.setdefault(name_of_path(path[:2]), f"cannot be put back: {error}")

    def _writes(self, entry: Entry, patch: Mapping[str, Any]) -> Iterator[tuple[list[Step], Callable[[], object]]]:
        owner, path = entry.value, patch["path"]
        for name, value in self._slots(entry, path, ".", patch.get("attributes", ())).items():
            yield [*path, (".", name)], functools.partial(set_attribute, owner, name, value)
        for name in patch.get("deleted", ()):
            yield [*path, (".", name)], functools.partial(delete_attribute, owner, name)
        if "all_items" in patch:
            yield path, functools.partial(set_items, owner, self._decoder.decode(patch["all_items"]))
        if "items" in patch or "removed" in patch:
            items = self._slots(entry, path, "[", patch.get("items", ()))
            yield path, functools.partial(_update_items, entry, items | dict.fromkeys(patch.get("removed", ()), ABSENT))
        access = sealed.access_to(owner) if "state" in patch else None
        if access and (self._keeps_generators or not access.is_random):
            yield path, functools.partial(access.set, owner, self._decoder.decode(patch["state"]))
        if "number" in patch:
            self._compare(path, patch["number"], owner)
            yield path, functools.partial(self._write_numbers, owner, patch)

    def _slots(self, entry: Entry, path: list[Step], how: str, slots: Iterable[Any]) -> dict[Any, Any]:
        built, values = entry.contents.slots(how), {}
        for key, reference, look in slots:
            with self._noting_misfit([*path, (how, key)]):
                self._compare([*path, (how, key)], look, built.get(key))
                value = self._decoder.decode(reference)
                if self._keeps_generators or not _is_random(value):
                    values[key] = value
        return values

    def _compare(self, path: list[Step], then: Any, built: Any) -> None:
        now = first_look(self._baseline, built)
        if isinstance(then, float) and isinstance(now, float):
            self.losses.overwritten += [name_of_path(path)] if repr(then) != repr(now) else []
        elif isinstance(then, str) and then != now:
            raise MisfitError(f"the arrays of {name_of_path(path)} have other shapes")

    def _write_numbers(self, owner: Any, patch: Mapping[str, Any]) -> None:
        if "source" in patch:
            values = self._decoder.saved_array(patch["source"])
        else:
            values = np.require(array_in(owner), requirements=["C", "W"])  # The array itself, if it is one block.
            for index, place in patch["pieces"]:
                piece = self._decoder.bytes_at(place)
                values.reshape(-1).view(np.uint8)[index * PIECE_BYTES :][: len(piece)] = piece
        if backend := lookup.of_tensor(owner):
            backend.assign(owner, values)
        elif not np.may_share_memory(owner, values):
            np.copyto(array_in(owner), values)


def _update_items(entry: Entry, changed: Mapping[Any, Any]) -> None:
    """The items that the save does not name stay, in the order in which they were built."""
    built, now = entry.contents.slots("["), current_contents(entry).slots("[")
    unsaved = {key: value for key, value in now.items() if key not in built and is_handle(value)}
    items = {key: now.get(key, value) for key, value in built.items()} | dict(changed) | unsaved
    items = {key: value for key, value in items.items() if value is not ABSENT}
    set_items(entry.value, items if isinstance(entry.contents.items, dict) else list(items.values()))


def _is_random(value: Any) -> bool:
    if backend := lookup.of_tensor(value):
        return " key " in backend.form_of(value)
    access = sealed.access_to(value) if kind_of(value) == "sealed" else None
    return isinstance(value, np.random.Generator) or bool(access and access.is_random)
