"""Makes objects again from the table that `encoding` describes."""

import collections
import enum
import functools
import operator
import sys
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from runner.backends import lookup
from runner.backends.base import dtype_named
from runner.interface.packing import as_key, laid_out
from runner.interface.state import Blob, State, name_of, named_leaves
from runner.system.project import find_class
from runner.walk.baseline import Baseline, Entry, name_of_path
from runner.walk.contents import (
    MAPPINGS,
    access_to_class,
    can_be_made,
    find_code,
    native_base,
    set_attribute,
    set_items,
)
from runner.walk.encoding import CALLABLE
from runner.walk.modules import MODULES


class MisfitError(Exception):
    """What was saved has no place in the objects that were built here. The text says why."""


class Decoder:
    """`elsewhere` is the other state tree, to which nodes may refer."""

    def __init__(
        self, baseline: Baseline, nodes: Sequence[Any], buffers: Sequence[np.ndarray], elsewhere: State
    ) -> None:
        self._baseline, self._nodes, self._elsewhere = baseline, nodes, elsewhere
        self._buffers = buffers
        self.without_graph: list[Any] = []  # As in `Losses`.
        self._made: dict[int, Any] = {}
        self._unfilled: list[tuple[Any, dict[str, Any], list[Any]]] = []

    def decode(self, reference: Any) -> Any:
        """Raises MisfitError, and then keeps nothing that is half made."""
        known = len(self._made)
        try:
            value = self._get(reference)
            filling = []
            for owner, attributes, items in self._unfilled:  # It grows meanwhile.
                for name, each in attributes.items():
                    set_attribute(owner, name, self._get(each))
                if items:
                    filling.append((owner, list(map(self._get, items))))
            # Last, and from the inside out, since a key must be whole before it is hashed.
            for owner, items in reversed(filling):
                is_mapping = native_base(type(owner)) in MAPPINGS
                set_items(owner, dict(zip(items[::2], items[1::2], strict=True)) if is_mapping else items)
        except MisfitError:
            while len(self._made) > known:
                self._made.popitem()
            raise
        finally:
            self._unfilled = []
        return value

    def entry_at(self, path: list[Any], layout: str = "") -> Entry:
        entry = self._baseline.entry_at(path)
        if entry is None:
            raise MisfitError(f"{name_of_path(path)} is no longer built")
        if entry.layout != layout:
            raise MisfitError(f"{name_of_path(path)} was {layout or 'no array'}, and is {entry.layout or 'no array'}")
        return entry

    def bytes_at(self, place: list[int]) -> np.ndarray:
        buffer, start, end = place
        return self._buffers[buffer][start:end]

    def buffer(self, number: int) -> np.ndarray:
        return self._buffers[number]

    def saved_array(self, name: str) -> np.ndarray:
        if name not in self._leaves:
            raise MisfitError(f"{name} is no longer saved")
        return np.asarray(self._leaves[name])

    @functools.cached_property
    def _leaves(self) -> dict[str, Any]:
        return named_leaves(self._elsewhere)

    def _get(self, reference: Any) -> Any:
        if type(reference) is not list:
            return reference
        if (number := reference[0]) not in self._made:
            tag, *fields = self._nodes[number]
            self._made[number] = getattr(self, f"_make_{tag}")(*fields)
        return self._made[number]

    def _make_built(self, path: list[Any], layout: str) -> Any:
        return self.entry_at(path, layout).value

    def _make_class(self, module: str, name: str) -> type:
        if (cls := find_class(module, name)) is None:
            raise MisfitError(f"no loaded module defines the class {module}.{name}")
        return cls

    def _make_object(self, reference: Any, limit: Any, attributes: dict[str, Any], items: list[Any]) -> Any:
        cls = self._get(reference)
        if cls is np.ndarray:
            made: Any = np.empty(limit, object)
        elif cls is types.CellType:
            made = types.CellType()
        else:
            made = (native_base(_checked(cls, can_be_made(cls))) or object).__new__(cls)
            if isinstance(made, collections.deque):
                collections.deque.__init__(made, maxlen=limit)
        self._unfilled.append((made, attributes, items))
        return made

    def _make_tuple(self, reference: Any, items: list[Any], attributes: dict[str, Any]) -> Any:
        cls = self._get(reference)
        made = native_base(_checked(cls, issubclass(cls, tuple | frozenset))).__new__(cls, map(self._get, items))
        if attributes:
            self._unfilled.append((made, attributes, []))
        return made

    def _make_sealed(self, reference: Any, state: Any) -> Any:
        cls, outer, self._unfilled = self._get(reference), self._unfilled, []
        state = self.decode(state)  # It is needed whole, and now.
        self._unfilled = outer
        access: Any = access_to_class(cls)
        made = access.make(_checked(cls, access and access.make), state)
        access.set(made, state)
        return made

    def _make_function(self, module: str, attributes: dict[str, Any]) -> Any:
        if not (MODULES.has(module) and module in sys.modules):
            raise MisfitError(f"{module} is not a loaded module of yours")
        code, closure = (self._get(attributes[name]) for name in ("__code__", "__closure__"))
        if isinstance(name := code, str) and (code := find_code(module, name)) is None:
            raise MisfitError(f"{module} no longer defines {name}")
        if len(code.co_freevars) != len(closure or ()):
            raise MisfitError(f"the function {code.co_qualname} has changed")
        made = types.FunctionType(code, vars(sys.modules[module]), closure=closure)
        rest = {name: each for name, each in attributes.items() if name not in ("__code__", "__closure__")}
        self._unfilled.append((made, rest, []))
        return made

    def _make_method(self, owner: Any, name: str) -> Any:
        return getattr(self._get(owner), name)

    def _make_called(self, reference: Any, arguments: list[Any]) -> Any:
        cls = self._get(reference)
        values = list(map(self._get, arguments))
        if cls is functools.partial:
            made: Any = functools.partial(values[0])
            made.__setstate__((*values, None))  # It keeps the very dictionary, which is filled later.
            return made
        return _checked(cls, cls in CALLABLE or issubclass(cls, enum.Enum))(*values)

    def _make_array(self, dtype: Any, shape: list[int], axes: list[int] | None, source: Any) -> np.ndarray:
        if isinstance(source, str):
            array = self.saved_array(source)
            if list(array.shape) != shape:
                raise MisfitError(f"{source} has another shape")
        else:
            array = np.empty(shape, self._make_dtype(dtype))
            if array.nbytes:
                np.concatenate(list(map(self.bytes_at, source)), out=array.reshape(-1).view(np.uint8))
        return laid_out(array, axes) if axes else array

    def _make_saved(self, keys: list[Any]) -> Any:
        try:
            return functools.reduce(operator.getitem, as_key(keys), self._elsewhere)
        except (LookupError, TypeError):
            raise MisfitError(f"{name_of(as_key(keys))} is no longer saved") from None

    def _make_blob(self, keys: list[Any], names: list[str]) -> Blob:
        saved = self._make_saved(keys)
        return Blob.known(saved.digest, {name: saved.arrays[name] for name in names})

    def _make_view(self, base: Any, offset: int, dtype: Any, shape: list[int], strides: list[int]) -> np.ndarray:
        memory = self._get(base).reshape(-1).view(np.uint8)
        return np.ndarray(shape, self._make_dtype(dtype), memory, offset, strides)

    def _make_tensor(
        self, backend: str, form: str, array: list[Any], attributes: dict[str, Any], had_graph: bool = False
    ) -> Any:
        made = lookup.named(backend).make(self._make_array(*array[1:]), form)
        self.without_graph += [made] * had_graph
        if attributes:
            self._unfilled.append((made, attributes, []))
        return made

    def _make_number(self, dtype: Any, digits: str) -> Any:
        return np.ndarray((), self._make_dtype(dtype), bytearray.fromhex(digits))[()]

    def _make_bytes(self, places: list[list[int]]) -> bytes:
        return b"".join(self.bytes_at(place).tobytes() for place in places)

    def _make_dtype(self, described: Any) -> np.dtype:
        dtype = dtype_named(described) if isinstance(described, str) else np.lib.format.descr_to_dtype(described)
        return _checked(dtype, not dtype.hasobject)


def _checked(kind: Any, is_allowed: object) -> Any:
    """The table may be a stranger's."""
    if not is_allowed:
        raise MisfitError(f"a {kind} cannot be made from a checkpoint")
    return kind
