"""What some newly built objects hold, and a name for each thing that can be reached from them."""

import collections
import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Mapping
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from runner.backends import lookup
from runner.interface.state import SCALARS, Blob
from runner.walk.checksums import array_in, checksum_of, checksum_of_bytes, layout_of, pieces
from runner.walk.contents import BASE, Contents, Kind, contents_of, is_ours, is_users, is_view, kind_of
from runner.walk.modules import MODULES

PREFIX = "unsaved."

# From an object to one that it holds: ("root", name), (".", attribute), ("[", key or index), and for a dictionary
# whose keys are objects ("key", position) and ("value", position).
Step: TypeAlias = tuple[str, Any]

_NOTHING = Contents({})
_CLASS: Step = (".", "__class__")


@dataclasses.dataclass(slots=True, eq=False)
class Entry:
    """One object, as it was when it was built.

    Attributes:
        is_tracked: False if its owner saves it. It is then only searched for objects of the user's.
        ignored: The ends of the names below it that need no saving, such as ".calls" or "[0].timer".
        checksums: Of each piece of an array that can change, or of all that a sealed or watched object shows.
        number: The value of an array or a tensor that has no axes.
        is_kept: It is saved even if it does not change, since another build may give other numbers.
        packed: For a large array, the checksum and the compressed bytes of each piece that has been saved.
    """

    value: Any
    kind: Kind
    parent: "Entry | None"
    step: Step
    is_tracked: bool = True
    ignored: frozenset[str] = frozenset()
    contents: Contents = _NOTHING
    checksums: list[int] | None = None
    layout: str = ""
    number: Any = None
    is_kept: bool = False
    packed: dict[int, tuple[int, Blob]] | None = None

    @property
    def path(self) -> list[Step]:
        steps, entry = [], self
        while entry.parent:
            steps.append(entry.step)
            entry = entry.parent
        return [entry.step, *reversed(steps)]

    @property
    def is_always_saved(self) -> bool:
        """A network's weights are, even if they never change, since another device would draw other ones."""
        backend = lookup.of_tensor(self.value) if self.kind == "tensor" and self.number is None else None
        return self.is_kept or (backend is not None and backend.is_parameter(self.value))

    def children(self) -> Iterator[tuple[Step, Any]]:
        attributes, items = self.contents
        for name, child in attributes.items():
            yield (".", name), child
        if isinstance(items, dict):
            for position, (key, child) in enumerate(items.items()):
                if type(key) in SCALARS:
                    yield ("[", key), child
                else:
                    yield from ((("key", position), key), (("value", position), child))
        elif items and not isinstance(self.value, set | frozenset):  # Their order differs between processes.
            yield from ((("[", index), child) for index, child in enumerate(items))


def spelt(step: Step) -> str:
    how, key = step
    return "" if key == BASE else {"root": "{}", ".": ".{}", "[": "[{!r}]"}.get(how, "[#{}]").format(key)


def name_of_path(path: Collection[Step]) -> str:
    return "".join(map(spelt, path)).removeprefix(".")


class Baseline:
    """Takes the roots by name. The attributes of a root named "" need no prefix.

    Args:
        saved_by_owner: The attributes of the first root that it saves by itself, with all of our objects below them.
    """

    def __init__(self, roots: Mapping[str, Any], saved_by_owner: Collection[str] = ()) -> None:
        self.entries: dict[int, Entry] = {}
        self.roots: dict[str, Entry] = {}
        self._saved_by_owner = saved_by_owner
        self._declared = frozenset(name for root in roots.values() for name in _declared_by(root))
        self._add(roots)

    def follow_imports(self) -> None:
        """Makes a root of each module of the user's that is imported from now on."""
        MODULES.on_import = lambda module: self._add({module.__name__: module})

    def entry_at(self, path: list[Step]) -> Entry | None:
        """By any of the object's names."""
        entry = self.roots.get(path[0][1])
        for how, key in path[1:]:
            entry = entry and self.entries.get(id(self._child(entry, how, key)))
        return entry

    def _child(self, entry: Entry, how: str, key: Any) -> Any:
        attributes, items = entry.contents
        if (how, key) == _CLASS:
            return type(entry.value)
        with contextlib.suppress(LookupError, TypeError, AttributeError):
            if how in ("key", "value"):
                return list(items.items())[key][how == "value"]  # type: ignore[union-attr]
            return attributes[key] if how == "." else items[key]  # type: ignore[index]
        return None

    def _add(self, roots: Mapping[str, Any]) -> None:
        """Nearest first, so that each object gets its shortest name."""
        queue: collections.deque[Entry] = collections.deque()
        for name, root in roots.items():
            entry = self.entries.get(id(root))
            if entry is None or entry.kind == "opaque":
                entry = Entry(root, "holder", None, ("root", name), ignored=_below(self._declared, name))
                self.entries[id(root)] = entry
                queue.append(entry)
            self.roots[name] = entry
        added: list[Entry] = []
        classes: dict[type, Entry] = {}  # They come last, as a module has a better name for most of them.
        while queue or classes:
            if not queue:
                cls, instance = classes.popitem()
                queue += filter(None, [self._enter(cls, instance, _CLASS)])
                continue
            added.append(entry := queue.popleft())
            self._read(entry)
            queue += filter(None, (self._enter(child, entry, step) for step, child in entry.children()))
            if entry.kind == "holder" and id(type(entry.value)) not in self.entries and is_users(type(entry.value)):
                classes.setdefault(type(entry.value), entry)
        for entry in added:
            self._measure(entry)

    def _read(self, entry: Entry) -> None:
        entry.contents = current_contents(entry)
        if entry.kind in ("holder", "part") and not isinstance(entry.value, ModuleType):
            entry.ignored |= {f".{name}" for name in _declared_by(entry.value)}
        if entry is next(iter(self.roots.values())):
            entry.ignored |= {f".{name}" for name in self._saved_by_owner}

    def _enter(self, value: Any, parent: Entry, step: Step) -> Entry | None:
        if type(value) in SCALARS or id(value) in self.entries or (kind := kind_of(value)) == "value":
            return None
        entry = Entry(value, kind, parent, step)
        is_first_roots = parent is next(iter(self.roots.values()))
        if not parent.is_tracked or (is_first_roots and step[1] in self._saved_by_owner):
            if not is_users(type(value)):
                if not is_ours(type(value)):
                    return None
                entry.is_tracked = False
        elif parent.ignored:
            entry.kind = "opaque" if spelt(step) in parent.ignored else kind
            entry.ignored = _below(parent.ignored, spelt(step))
        self.entries[id(value)] = entry
        return entry

    def _measure(self, entry: Entry) -> None:
        value = entry.value
        if entry.kind in ("sealed", "watched"):
            entry.checksums = [checksum_of(value, self.entries)]
        elif entry.kind in ("array", "tensor"):
            with contextlib.suppress(TypeError):
                array = array_in(value)
                entry.layout, entry.number = layout_of(array), None if array.ndim else array.item()
                if _can_change(value):
                    entry.checksums = [checksum_of_bytes(piece) for piece in pieces(array)]


def current_contents(entry: Entry) -> Contents:
    """What the entry's object holds now."""
    if entry.kind in ("holder", "array", "tensor"):
        return contents_of(entry.value)
    if entry.kind == "part" and is_users(type(entry.value)):  # Our parts keep their own behind an underscore.
        return Contents({name: each for name, each in vars(entry.value).items() if not name.startswith("_")})
    return _NOTHING


def _can_change(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.flags.writeable and not is_view(value)  # A view changes with its base.
    backend = lookup.of_tensor(value)
    return backend is not None and backend.can_assign(value)


def _declared_by(owner: Any) -> list[str]:
    """Its `unsaved_attributes`, which may be spelt as in a refusal."""
    declared: Any = getattr(owner if isinstance(owner, type) else type(owner), "unsaved_attributes", ())
    names = [declared] if isinstance(declared, str) else declared if isinstance(declared, Collection) else ()
    return [str(name).removeprefix(PREFIX).removeprefix("self.") for name in names]


def _below(names: frozenset[str], start: str) -> frozenset[str]:
    return frozenset(name[len(start) :] for name in names if name.startswith((f"{start}.", f"{start}[")))
