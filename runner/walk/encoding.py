"""Writes objects down as a table of JSON nodes and some buffers of bytes. `decoding` makes them again.

A scalar stands for itself, and [N] for node N. Each node is a list that begins with one of these tags:

built     path, layout                   an object of the baseline
array     type, shape, axes, source      `source` is the places of its bytes, or its name in another state tree
saved     keys                           a list or a dictionary, by its place in another state tree
blob      keys, names                    likewise, with the names of its arrays in their order
view      base, offset, type, shape, strides
tensor    backend, form, array, attributes, and whether it had a graph of gradients
object    class, limit, attributes, items     also any container; `limit` is a deque's length or an array's shape
tuple     class, items, attributes       also a frozenset
sealed    class, state
function  module, attributes             its `__code__` may be a name in that module
class     module, name                   for a class of ours, the module is only a hint
method    owner, name
called    class, arguments
number    type, bytes as hex
bytes     places
dtype     type
"""

import collections
import enum
import functools
import itertools
import types
import weakref
from collections.abc import Hashable, Mapping
from concurrent import futures
from concurrent.futures import Future
from typing import Any, TypeAlias

import numpy as np

from runner.backends import lookup
from runner.interface.state import SCALARS, Blob, Place, State, is_tensor, keyed, name_of, opened, plain_key
from runner.system.project import find_class, module_of
from runner.walk.baseline import Baseline, Entry
from runner.walk.checksums import PIECE_BYTES, array_in, memory_of, pieces
from runner.walk.contents import (
    CALLED_VALUES,
    Items,
    access_to,
    can_be_made,
    contents_of,
    find_code,
    is_view,
    kind_of,
    native_base,
)
from runner.walk.modules import MODULES

# All that a `called` node may call, beside an Enum.
CALLABLE = (*CALLED_VALUES, functools.partial, np.random.Generator, weakref.ref)
SET_ORDER = "the order of a set"
_SECONDS_FOR_A_FUTURE = 5

# What another state tree saves anyway, so that a node can refer to it: by `memory_of`, the place of each object, and
# the object. Holding that keeps its id from being used again.
Elsewhere: TypeAlias = dict[Hashable, tuple[Place, Any]]


class UnsavableError(Exception):
    def __init__(self, culprit: Any) -> None:
        self.culprit = culprit


class Encoder:
    """`elsewhere` is what another state tree saves anyway.

    Attributes:
        doubt: What it has last met that does not come back quite as it was.
    """

    def __init__(self, baseline: Baseline, elsewhere: Elsewhere) -> None:
        self.nodes: list[Any] = []  # One that is still to be written has its entry in the baseline, or None.
        self.doubt = ""
        self._baseline, self._elsewhere = baseline, elsewhere
        self._numbers: dict[int, int] = {}
        self._objects: list[Any] = []  # One for each node. Holding it keeps its id from being used again.
        self.buffers: list[Any] = []  # Bytes, or blobs of them.
        self._pool: int | None = None
        self._ignored: set[int] = set()

    def encode(self, value: Any, ignored: frozenset[str] = frozenset()) -> Any:
        """Raises UnsavableError, and then leaves no node behind. `ignored` is as in `Entry`."""
        first = len(self.nodes)
        self._ignore(value, ignored)
        reference = self._refer(value)
        try:
            # A loop and no recursion, since a linked list may be long.
            for number in itertools.count(first):
                if number == len(self.nodes):
                    break
                self.nodes[number] = self._node(self._objects[number], self.nodes[number])
        except UnsavableError:
            for each in self._objects[first:]:
                del self._numbers[id(each)]
            del self.nodes[first:], self._objects[first:]
            raise
        return reference

    def source_of(self, value: Any) -> str | None:
        found = self._elsewhere and self._elsewhere.get(memory_of(value))
        return name_of(found[0]) if found else None

    def place(self, data: bytes | np.ndarray) -> list[int]:
        """Copies them, and returns their buffer, start and end. A whole piece gets a buffer of its own."""
        if len(data) > PIECE_BYTES // 8:
            self.buffers.append(bytes(data))
            return [len(self.buffers) - 1, 0, len(data)]
        if self._pool is None or len(self.buffers[self._pool]) > PIECE_BYTES:
            self._pool = len(self.buffers)
            self.buffers.append(bytearray())
        self.buffers[self._pool] += bytes(data)
        return [self._pool, (end := len(self.buffers[self._pool])) - len(data), end]

    def _ignore(self, value: Any, names: Any) -> None:
        for name in names:
            found = value
            for attribute in name.removeprefix(".").split("."):
                found = getattr(found, "__dict__", {}).get(attribute)
            if kind_of(found) in ("watched", "opaque") and id(found) not in self._baseline.entries:
                self._ignored.add(id(found))

    def _refer(self, value: Any) -> Any:
        if type(value) in SCALARS:
            return value
        if (number := self._numbers.get(key := id(value))) is None:
            if key in self._ignored:
                return None
            number = self._numbers[key] = len(self.nodes)
            self.nodes.append(self._baseline.entries.get(key))
            self._objects.append(value)
        return [number]

    def _named(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self._refer(each) for name, each in attributes.items()}

    def _node(self, value: Any, entry: Entry | None) -> list[Any]:
        if entry:
            return ["built", entry.path, entry.layout]
        # These come in thousands, and need few of the checks below.
        if type(value) in (dict, list, Blob) and (found := self._elsewhere.get(id(value))):
            keys = plain_key(found[0])
            return ["blob", keys, list(value.arrays)] if type(value) is Blob else ["saved", keys]
        if type(value) in (dict, list):
            return ["object", self._refer(type(value)), None, {}, self._items(value)]
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return self._array(value)
        if (backend := lookup.of_object(value)) and (plain := backend.unwrapped(value)) is not value:
            return self._node(plain, self._baseline.entries.get(id(plain)))
        if isinstance(value, futures.Future):
            futures.wait([value], _SECONDS_FOR_A_FUTURE)
        kind, cls = kind_of(value), type(value)
        if kind == "array":
            return self._array(value)
        if kind == "tensor":
            return self._tensor(value)
        if isinstance(value, tuple | frozenset) and can_be_made(cls):
            attributes, items = contents_of(value)
            return ["tuple", self._refer(cls), list(map(self._refer, items or ())), self._named(attributes)]
        if kind == "value":
            return self._value(value)
        if isinstance(value, type):
            return self._class(value)
        if kind == "sealed" and (access := access_to(value)) and access.make:
            return ["sealed", self._refer(cls), self._refer(access.get(value))]
        if kind != "holder":
            raise UnsavableError(value)
        return self._holder(value)

    def _holder(self, value: Any) -> list[Any]:
        cls: Any = type(value)
        attributes, items = contents_of(value)
        if cls in (types.MethodType, types.BuiltinMethodType):
            if getattr(value.__self__, value.__name__, None) != value:
                raise UnsavableError(value)
            return ["method", self._refer(value.__self__), value.__name__]
        if cls is types.FunctionType and MODULES.has(module := value.__globals__.get("__name__")):
            code: types.CodeType = value.__code__
            if id(code) not in self._baseline.entries and find_code(module, code.co_qualname) is code:
                attributes["__code__"] = code.co_qualname
            return ["function", module, self._named(attributes)]
        if cls in CALLABLE:
            arguments = [value()] if cls is weakref.ref else attributes.values()
            return ["called", self._refer(cls), list(map(self._refer, arguments))]
        if not (can_be_made(cls) or cls in (np.ndarray, types.CellType)):
            raise UnsavableError(value)
        if isinstance(value, set):
            self.doubt = SET_ORDER
        self._ignore(value, getattr(cls, "unsaved_attributes", ()))
        limit = value.shape if cls is np.ndarray else value.maxlen if native_base(cls) is collections.deque else None
        return ["object", self._refer(cls), limit, self._named(attributes), self._items(items)]

    def _items(self, items: Items) -> list[Any]:
        flat = list(itertools.chain.from_iterable(items.items()) if isinstance(items, dict) else items or ())
        return [each if type(each) in SCALARS else self._refer(each) for each in flat]

    def _value(self, value: Any) -> list[Any]:
        if isinstance(value, enum.Enum):
            return ["called", self._refer(type(value)), [self._refer(value.value)]]
        if isinstance(value, np.generic):
            return ["number", _describe(value.dtype), value.tobytes().hex()]
        if isinstance(value, np.dtype):
            return ["dtype", _describe(value)]
        if isinstance(value, bytes):
            return ["bytes", [self.place(piece) for piece in pieces(np.frombuffer(value, np.uint8))]]
        arguments = (value.real, value.imag) if isinstance(value, complex) else value.__reduce__()[1]
        return ["called", self._refer(type(value)), list(map(self._refer, arguments))]

    def _class(self, cls: type) -> list[Any]:
        module, name = ("types", "CellType") if cls is types.CellType else (module_of(cls), cls.__qualname__)
        if find_class(module, name) is not cls:
            raise UnsavableError(cls)
        return ["class", module, name]

    def _array(self, array: np.ndarray) -> list[Any]:
        if type(array) is not np.ndarray:
            raise UnsavableError(array)
        if is_view(array):
            base: Any = array.base
            offset = array.__array_interface__["data"][0] - base.__array_interface__["data"][0]
            return ["view", self._refer(base), offset, _describe(array.dtype), array.shape, array.strides]
        return self._numbers_of(array, self.source_of(array))

    def _numbers_of(self, array: np.ndarray, source: str | None) -> list[Any]:
        # The order in memory decides how sums round.
        axes = None if array.flags.c_contiguous else np.argsort(-np.abs(array.strides), kind="stable").tolist()
        if not source:
            data = [array.tobytes()] if array.nbytes < PIECE_BYTES else pieces(array)
        return ["array", _describe(array.dtype), array.shape, axes, source or list(map(self.place, data))]

    def _tensor(self, tensor: Any) -> list[Any]:
        backend = lookup.of_tensor(tensor)
        assert backend
        try:
            numbers = self._numbers_of(array_in(tensor), self.source_of(tensor))
        except TypeError:
            raise UnsavableError(tensor) from None
        if has_graph := backend.has_graph(tensor):
            self.doubt = "a tensor with a graph of gradients"
        attributes = self._named(contents_of(tensor)[0])
        return ["tensor", backend.name, backend.own_form_of(tensor), numbers, attributes, has_graph]


@functools.cache
def _describe(dtype: np.dtype) -> Any:
    return dtype.name if dtype.name == "bfloat16" else np.lib.format.dtype_to_descr(dtype)


def places_in(tree: State, baseline: Baseline) -> Elsewhere:
    """Of its arrays and tensors, and of the blobs, lists and dictionaries that a checkpoint gives back as they are."""
    places: Elsewhere = {}

    def visit(node: Any, place: Place) -> bool:
        """Returns whether it may be part of such a list or dictionary."""
        cls = type(node)
        if isinstance(node, np.ndarray) or (cls is not dict and is_tensor(node)):
            places[key := memory_of(node)] = place, node
            return cls is np.ndarray and not is_view(node) and key not in baseline.entries
        if isinstance(node, Future):
            visit(node.result(), place)
        if isinstance(inner := opened(node), (dict, list)):
            are_plain = [type(child) in SCALARS or visit(child, (*place, key)) for key, child in keyed(inner)]
            is_plain = all(are_plain) and (cls is list or (cls is dict and SCALARS.issuperset(map(type, node))))
        else:
            is_plain = cls is Blob and _is_plain_blob(node)
        # One that is in two places would come back as two.
        if not is_plain or (key := id(node)) in places or key in baseline.entries:
            return isinstance(node, np.generic)
        places[key] = place, node
        return cls is not Blob  # Its arrays come back in another order.

    visit(tree, ())
    return places


def _is_plain_blob(blob: Blob) -> bool:
    is_in_order = all(type(array) is np.ndarray and array.flags.c_contiguous for array in blob.arrays.values())
    return is_in_order and vars(blob).keys() <= {"arrays", "digest"}
