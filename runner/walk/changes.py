"""Writes down how the objects of a baseline have changed.

The result is a state tree: a `table` of JSON and the buffers of `bytes` that it refers to, each as a blob, or as
text if it is small. The JSON has:

nodes     the table of `encoding`
patches   for each object that has changed: its `path` and `layout`, and any of
            attributes, items   each slot that has changed: its key, its value, and the `first_look` of the old one
            deleted, removed    the attributes and the keys that are gone
            all_items           all the items, where their number or their order has changed
            pieces, source      an array's new bytes by piece, or its name in another state tree, with its old `number`
            packed              in place of `pieces` for a large array: the buffer of each, compressed with LZ4
            is_constant         true for weights that are saved although they have not changed
            has_graph           true for a tensor through which gradients flow
            state               that of a sealed object
unsaved   each change that could not be written down: the `path` of an object, the `step` to a slot of it if the change
          is there, `what` it holds, how `grave` that is, and for a watched object its `checksum`
modules   the modules among the roots
"""

import json
import types
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeAlias

import lz4.block
import numpy as np

from runner.backends import lookup
from runner.interface.state import SCALARS, Blob, State
from runner.system.interpreter import uncollected
from runner.system.project import module_of
from runner.walk.baseline import Baseline, Entry, Step, current_contents, name_of_path, spelt
from runner.walk.checksums import array_in, checksum_of, checksum_of_bytes, layout_of, pieces
from runner.walk.contents import (
    access_to,
    are_same,
    is_left_out,
    is_same,
    is_table,
    is_third_party,
    is_users,
    kind_of,
    native_base,
)
from runner.walk.encoding import SET_ORDER, Elsewhere, Encoder, UnsavableError, places_in

# state:   it holds state, which is lost unless its owner's own `set_state` brings it back.
# mixed:   a handle lies among plain data, which is lost unless something builds the whole again.
# helper:  a handle or a compiled function, which is most likely made again when it is needed.
Graveness: TypeAlias = Literal["state", "mixed", "helper"]

ABSENT: Any = object()
_MAX_TEXT_BYTES = 2**15


@uncollected()
def changes(baseline: Baseline, saved_anyway: State | None = None) -> State:
    """What `put_back` needs. What is also in the tree `saved_anyway` is only referred to."""
    finder = _Finder(baseline, places_in(saved_anyway or {}, baseline))
    found = {
        entry: patch
        for entry in list(baseline.entries.values())
        if entry.is_tracked and (patch := finder.patch_of(entry))
    }
    left_alone = finder.leave_libraries_alone()
    patches = [
        {"path": entry.path, "layout": entry.layout, **patch}
        for entry, patch in found.items()
        if not left_alone or _outermost_of_a_library(entry) not in left_alone
    ]
    if not patches and not finder.unsaved:
        return {}
    modules = [name for name, root in baseline.roots.items() if isinstance(root.value, types.ModuleType)]
    table = {"nodes": finder.encoder.nodes, "patches": patches, "unsaved": finder.unsaved, "modules": modules}
    text = json.dumps(table, separators=(",", ":"), check_circular=False).encode()
    notes = [name_of_unsaved(each) for each in finder.unsaved if each["grave"] != "helper"]
    return {"table": _stored(text), "bytes": list(map(_stored, finder.encoder.buffers)), "unsaved": notes}


def _stored(data: bytes | bytearray | Blob) -> Blob | str:
    """Each blob is a file, and a thousand environments should not need a thousand."""
    if isinstance(data, Blob):
        return data
    return Blob({"bytes": np.frombuffer(data, np.uint8)}) if len(data) > _MAX_TEXT_BYTES else data.decode("latin-1")


def stored_bytes(stored: Blob | str) -> np.ndarray:
    return stored.arrays["bytes"] if isinstance(stored, Blob) else np.frombuffer(stored.encode("latin-1"), np.uint8)


def parts_of(baseline: Baseline) -> dict[str, Any]:
    """By name, the runner's objects that save themselves, such as a replay."""
    entries = baseline.entries.values()
    return {name_of_path(each.path): each.value for each in entries if each.kind == "part" and each.is_tracked}


def name_of_unsaved(unsaved: Mapping[str, Any]) -> str:
    return name_of_path([*unsaved["path"], *filter(None, [unsaved.get("step")])])


def first_look(baseline: Baseline, value: Any) -> Any:
    """Of a value that was built: itself if it is a number, or else the layouts of its arrays.

    If a later build gives another, then an edit has changed a value that the checkpoint overwrites.
    """
    if isinstance(value, int | float | np.number):
        return float(value)
    entry = baseline.entries.get(id(value))
    if entry and isinstance(entry.number, int | float):
        return float(entry.number)
    layouts = [each.layout for each in below(baseline, entry) if each.layout] if entry else []
    return f"{zlib.crc32(str(layouts).encode()):08x}" if layouts else None


def below(baseline: Baseline, top: Entry) -> Iterator[Entry]:
    """The entry and all that it held when it was built, but for code."""
    seen, queue = {id(top)}, [top]
    for entry in queue:
        yield entry
        for _, child in () if callable(entry.value) and native_base(type(entry.value)) else entry.children():
            if (found := baseline.entries.get(id(child))) and id(found) not in seen:
                seen.add(id(found))
                queue.append(found)


class _Finder:
    def __init__(self, baseline: Baseline, elsewhere: Elsewhere) -> None:
        self.encoder = Encoder(baseline, elsewhere)
        self.unsaved: list[dict[str, Any]] = []
        self._baseline = baseline
        self._noted_in: list[Entry] = []  # One for each of `unsaved`.
        self._torn: list[Entry] = []  # Those that lose more than a handle or a compiled function.

    def patch_of(self, entry: Entry) -> dict[str, Any]:
        (attributes, items), (old_attributes, old_items) = current_contents(entry), entry.contents
        patch = {
            "attributes": self._slots(entry, ".", old_attributes, attributes),
            "deleted": [name for name in old_attributes if name not in attributes],
        }
        if isinstance(items, dict) and isinstance(old_items, dict):
            patch |= self._of_mapping(entry, old_items, items)
        elif isinstance(items, list) and isinstance(old_items, list):
            patch |= self._of_sequence(entry, old_items, items)
        patch = {name: part for name, part in patch.items() if part}
        if entry.kind in ("array", "tensor"):
            return patch | self._of_numbers(entry)
        return patch | self._of_state(entry) if entry.checksums else patch

    def leave_libraries_alone(self) -> set[Entry]:
        """A library's object that cannot be saved whole, such as a figure, stays as it is built. Returns those.

        Half of its changes could break it, and the witness will show if it matters.
        """
        left_alone = dict.fromkeys(filter(None, map(_outermost_of_a_library, self._torn)))
        owners = map(_outermost_of_a_library, self._noted_in)
        self.unsaved = [each for owner, each in zip(owners, self.unsaved, strict=True) if owner not in left_alone]
        for owner in left_alone:
            self._note(owner, None, _what(owner.value), "helper")
        return set(left_alone)

    def _slots(self, entry: Entry, how: str, old: Mapping[Any, Any], new: Mapping[Any, Any]) -> list[Any]:
        slots = []
        for key, value in new.items():
            before = old.get(key, ABSENT)
            if not is_same(before, value) and (encoded := self._encode(entry, (how, key), value)) is not ABSENT:
                slots.append([key, encoded, first_look(self._baseline, before)])
        return slots

    def _of_mapping(self, entry: Entry, old: dict[Any, Any], new: dict[Any, Any]) -> dict[str, Any]:
        kept = [key for key in old if key in new]
        if SCALARS.issuperset(map(type, (*old, *new))) and kept == list(new)[: len(kept)]:
            return {"items": self._slots(entry, "[", old, new), "removed": [key for key in old if key not in new]}
        return {} if are_same(old, new) else self._all_items(entry, new)

    def _of_sequence(self, entry: Entry, old: list[Any], new: list[Any]) -> dict[str, Any]:
        if are_same(old, new):
            return {}
        # A short one is most likely a record, in which an edit of one value should leave the others alone.
        if len(old) == len(new) <= 64 and native_base(type(entry.value)) is list:
            return {"items": self._slots(entry, "[", dict(enumerate(old)), dict(enumerate(new)))}
        return self._all_items(entry, new)

    def _all_items(self, entry: Entry, items: Any) -> dict[str, Any]:
        encoded = self._encode(entry, None, items)
        return {} if encoded is ABSENT else {"all_items": encoded}

    def _of_numbers(self, entry: Entry) -> dict[str, Any]:
        try:
            array = array_in(entry.value) if entry.checksums is not None or not entry.layout else None
        except TypeError:
            array = None
        if array is None:
            return {}
        if layout_of(array) != entry.layout:
            self._note(entry, None, f"an array that has become {layout_of(array)} in place", "state")
            return {}
        parts = pieces(array)
        checksums = list(map(checksum_of_bytes, parts))
        pairs = enumerate(zip(checksums, entry.checksums or (), strict=True))
        changed = [index for index, (now, before) in pairs if now != before]
        if not changed and not entry.is_always_saved:
            return {}
        patch = {"number": first_look(self._baseline, entry.value), "is_constant": not changed}
        if (backend := lookup.of_tensor(entry.value)) and backend.has_graph(entry.value):
            patch["has_graph"] = True
        if source := self.encoder.source_of(entry.value):
            return patch | {"source": source}
        saved = range(len(parts)) if entry.is_always_saved else changed
        if len(parts) == 1:
            return patch | {"pieces": [[index, self.encoder.place(parts[index])] for index in saved]}
        return patch | {
            "packed": [[index, self._packed(entry, index, parts[index], checksums[index])] for index in saved]
        }

    def _packed(self, entry: Entry, index: int, piece: np.ndarray, checksum: int) -> int:
        """The number of its buffer. A piece that is as at the last save is neither copied nor written again."""
        entry.packed = entry.packed or {}
        if index not in entry.packed or entry.packed[index][0] != checksum:
            entry.packed[index] = checksum, Blob({"bytes": np.frombuffer(lz4.block.compress(piece), np.uint8)})
        self.encoder.buffers.append(entry.packed[index][1])
        return len(self.encoder.buffers) - 1

    def _of_state(self, entry: Entry) -> dict[str, Any]:
        checksum = checksum_of(entry.value, self._baseline.entries)
        access = access_to(entry.value) if entry.kind == "sealed" else None
        if [checksum] == entry.checksums or (entry.kind == "sealed" and not access):
            return {}
        try:
            if access:
                return {"state": self.encoder.encode(access.get(entry.value))}
        except (OSError, UnsavableError):
            pass
        self._note(
            entry, None, _what(entry.value), _graveness(entry.value, entry.value, is_built=True), checksum=checksum
        )
        return {}

    def _encode(self, entry: Entry, step: Step | None, value: Any) -> Any:
        """ABSENT if it is not to be saved, or cannot be."""
        ignored = frozenset[str]()
        if entry.ignored and step:
            if spelt(step) in entry.ignored:
                return ABSENT
            ignored = frozenset(
                name.removeprefix(spelt(step)) for name in entry.ignored if name.startswith(spelt(step))
            )
        self.encoder.doubt = ""
        try:
            encoded = self.encoder.encode(value, ignored)
        except UnsavableError as error:
            self._note(entry, step, _what(error.culprit), _graveness(error.culprit, value))
            if _is_native_data(error.culprit):
                self._torn.append(entry)
            return ABSENT
        if doubt := self.encoder.doubt or (isinstance(entry.value, set) and SET_ORDER):
            self._note(entry, step, doubt, "helper")
        return encoded

    def _note(self, entry: Entry, step: Step | None, what: str, grave: Graveness, **more: Any) -> None:
        self._noted_in.append(entry)
        if grave != "helper":
            self._torn.append(entry)
        self.unsaved.append({"path": entry.path, "step": step, "what": what, "grave": grave, **more})


def _what(value: Any) -> str:
    cls = type(value)
    if cls is types.GeneratorType or hasattr(cls, "cache_info"):
        return "a Python generator" if cls is types.GeneratorType else "a cache"
    name = f"itertools.{cls.__name__}" if module_of(cls) == "itertools" else cls.__name__
    return f"{'an' if name[0] in 'aeiouAEIOU' else 'a'} {name}"


def _graveness(culprit: Any, whole: Any, *, is_built: bool = False) -> Graveness:
    """`culprit` is what could not be saved of the `whole` value. If it `is_built`, it was seen to change."""
    cls, kind = type(culprit), kind_of(culprit)
    if is_left_out(culprit) or hasattr(cls, "cache_info") or (not is_built and _is_a_librarys(whole)):
        return "helper"
    is_data = kind in ("array", "tensor", "sealed", "part") or (kind == "holder" and not callable(culprit))
    if is_built or is_data or is_users(cls) or is_table(cls) or (kind == "watched" and hasattr(cls, "__next__")):
        return "state"
    is_plain = is_users(type(whole)) or isinstance(whole, dict | list | tuple | set)
    return "mixed" if whole is not culprit and is_plain else "helper"


def _is_a_librarys(value: Any) -> bool:
    return kind_of(value) == "holder" and is_third_party(type(value)) and not lookup.of_object(value)


def _is_native_data(value: Any) -> bool:
    base = native_base(type(value))
    return base is not None and is_third_party(base) and not callable(value) and not lookup.of_object(value)


def _outermost_of_a_library(entry: Entry) -> Entry | None:
    found = None
    while entry.parent:
        found, entry = entry if _is_a_librarys(entry.value) else found, entry.parent
    return found
