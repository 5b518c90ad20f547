"""Makes the changes that `changes` wrote down, in place, to objects that were built anew, and tells what is lost."""

import contextlib
import dataclasses
import functools
import importlib
import json
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import lz4.block
import numpy as np

from runner.backends import lookup
from runner.interface.state import Blob, State
from runner.system.interpreter import uncollected
from runner.walk.baseline import Baseline, Entry, Step, current_contents, name_of_path, spelt
from runner.walk.changes import ABSENT, below, first_look, name_of_unsaved, stored_bytes
from runner.walk.checksums import PIECE_BYTES, array_in, checksum_of, checksum_of_bytes
from runner.walk.contents import (
    access_to,
    delete_attribute,
    is_handle,
    is_same,
    kind_of,
    set_attribute,
    set_items,
)
from runner.walk.decoding import Decoder, MisfitError

_Write = tuple[str, Callable[[], object]]
_NO_CHANGES: dict[str, list[Any]] = {"nodes": [], "patches": [], "unsaved": [], "modules": []}
_ALL = None  # In place of a step: all the items or numbers of an object.


@dataclasses.dataclass
class Losses:
    """What did not come back as it was, by name.

    Attributes:
        lost: State, each with the reason.
        suspects: What could not be saved either, but is most likely no state. Each says what it is.
        overwritten: Numbers that were built with another value than before, and then got their saved one.
        without_graph: Tensors that have their numbers back, but not their graph of gradients.
    """

    lost: dict[str, str] = dataclasses.field(default_factory=dict)
    suspects: dict[str, str] = dataclasses.field(default_factory=dict)
    overwritten: list[str] = dataclasses.field(default_factory=list)
    without_graph: list[Any] = dataclasses.field(default_factory=list)

    def __or__(self, other: "Losses") -> "Losses":
        return Losses(self.lost | other.lost, self.suspects | other.suspects, self.overwritten + other.overwritten)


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
    undoer = _Undoer(baseline, table)
    undoer.after_a_replay()
    noted = ((baseline.entry_at(each["path"]), each) for each in table["unsaved"])
    unsaved = [_UnsavedChange(baseline, entry, each) for entry, each in noted if entry]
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
        self.losses = Losses(without_graph=decoder.without_graph)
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
        access = access_to(owner) if "state" in patch else None
        if access and (self._keeps_generators or not access.is_random):
            yield path, functools.partial(access.set, owner, self._decoder.decode(patch["state"]))
        if "number" in patch:
            self._compare(path, patch["number"], owner)
            yield path, functools.partial(self._write_numbers, entry, patch)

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

    def _write_numbers(self, entry: Entry, patch: Mapping[str, Any]) -> None:
        owner = entry.value
        if "source" in patch:
            values = self._decoder.saved_array(patch["source"])
        else:
            values = np.require(array_in(owner), requirements=["C", "W"])  # The array itself, if it is one block.
            for index, piece in self._pieces(entry, patch):
                values.reshape(-1).view(np.uint8)[index * PIECE_BYTES :][: len(piece)] = piece
        if backend := lookup.of_tensor(owner):
            backend.assign(owner, values)
            if patch.get("has_graph") and not backend.has_graph(owner):
                self.losses.without_graph.append(owner)
        elif not np.may_share_memory(owner, values):
            np.copyto(array_in(owner), values)

    def _pieces(self, entry: Entry, patch: Mapping[str, Any]) -> Iterator[tuple[int, np.ndarray]]:
        for index, place in patch.get("pieces", ()):
            yield index, self._decoder.bytes_at(place)
        entry.packed = {}
        for index, number in patch.get("packed", ()):
            packed = self._decoder.buffer(number)
            piece = np.frombuffer(lz4.block.decompress(packed), np.uint8)
            entry.packed[index] = checksum_of_bytes(piece), Blob({"bytes": packed})
            yield index, piece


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
    access = access_to(value) if kind_of(value) == "sealed" else None
    return isinstance(value, np.random.Generator) or bool(access and access.is_random)


class _Undoer:
    """Gives what had not changed at the save its built value again, after a replay or a `set_state` has changed it.

    `table` is the JSON that `changes` wrote.
    """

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


def _undo_number(entry: Entry) -> None:
    if entry.checksums and entry.number is not None:
        now = array_in(entry.value)
        if not is_same(entry.number, now.item()):
            backend = lookup.of_tensor(entry.value) or lookup.named("numpy")
            backend.assign(entry.value, np.array(entry.number, now.dtype))


def _are_numbers(*values: Any) -> bool:
    return all(isinstance(each, int | float | np.number) and not isinstance(each, bool) for each in values)


class _Look(NamedTuple):
    objects: list[Any]  # Those at the place of the change.
    holders: list[Any]  # Those on the way to it.
    checksum: int

    def is_like(self, other: "_Look") -> bool:
        ours, theirs = ([*map(id, each.objects), *map(id, each.holders)] for each in (self, other))
        return ours == theirs and self.checksum == other.checksum


class _UnsavedChange:
    """Tells whether a change that the walk could not save is lost. `noted` is as `changes` wrote it.

    Make it before the owner's `set_state` is called, and `judge` it afterwards.
    """

    def __init__(self, baseline: Baseline, entry: Entry, noted: Mapping[str, Any]) -> None:
        self._baseline, self._entry, self._noted = baseline, entry, noted
        self._before = self._look()

    def judge(self, losses: Losses) -> None:
        """Whatever `set_state` has touched is left to the witness."""
        name, what, grave = name_of_unsaved(self._noted), self._noted["what"], self._noted["grave"]
        after = self._look()
        if after.checksum == self._noted.get("checksum"):
            return
        is_as_built = [*map(id, after.objects)] == [*map(id, self._objects_in(self._entry.contents))]
        if after.is_like(self._before) and (grave == "state" or (grave == "mixed" and is_as_built)):
            losses.lost[name] = f"has changed, and {what} cannot be saved"
        else:
            losses.suspects[name] = what

    def _look(self) -> _Look:
        objects = self._objects_in(current_contents(self._entry))
        checksum = checksum_of(objects[0] if len(objects) == 1 else objects, self._baseline.entries)
        return _Look(objects, list(_holders_of(self._entry)), checksum)

    def _objects_in(self, contents: Any) -> list[Any]:
        if step := self._noted["step"]:
            return [contents.slots(step[0]).get(step[1], ABSENT)]
        return list(contents.slots("[").values()) if self._entry.kind == "holder" else [self._entry.value]


def _holders_of(entry: Entry) -> Iterator[Any]:
    """What now lies in the place of the entry, and of each object on the way to it."""
    while entry.parent:
        yield current_contents(entry.parent).slots(entry.step[0]).get(entry.step[1])
        entry = entry.parent
