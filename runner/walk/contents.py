"""Sorts objects into kinds, and reads and writes what they hold, also where only a getter and a setter show it."""

import argparse
import array
import collections
import contextlib
import datetime
import decimal
import enum
import fractions
import functools
import io
import operator
import pathlib
import queue
import random
import socket
import sys
import threading
import types
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np

from runner.backends import lookup
from runner.backends.base import Access
from runner.interface.agent import Agent
from runner.interface.state import SCALARS
from runner.system.project import module_of, owner_of_module
from runner.walk.modules import MODULES

# value:    never changes, so it has no identity worth keeping.
# array, tensor: numbers that may change in place.
# sealed:   shows its state only through a getter and a setter, as a random generator does.
# part:     one of the runner's, which has `get_state` and `set_state`.
# holder:   holds other objects: a container, an instance, or a class, function or module of the user's.
# watched:  its state can be seen but not set, as an iterator's.
# opaque:   a handle or a library's machinery, such as a lock, a logger or a compiled function.
Kind: TypeAlias = Literal["value", "array", "tensor", "sealed", "part", "holder", "watched", "opaque"]
Items: TypeAlias = dict[Any, Any] | list[Any] | None

# Each is made again by calling its class with the arguments of its `__reduce__`.
CALLED_VALUES = (
    *(range, slice, complex, fractions.Fraction, decimal.Decimal, pathlib.PosixPath, pathlib.PurePosixPath),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone),
)
MAPPINGS = (collections.OrderedDict, collections.defaultdict, dict)
_SEQUENCES = (list, collections.deque, set, tuple, frozenset)
_CONTAINERS = (*MAPPINGS, *_SEQUENCES, types.SimpleNamespace)
# The rest of the standard library is machinery.
_STANDARD_HOLDERS = (argparse.Namespace, queue.Queue, collections.UserDict, collections.UserList, collections.ChainMap)
_HANDLES = (type(threading.Lock()), type(threading.RLock()), threading.Thread, io.IOBase, socket.socket, queue.Queue)
# What these refer to is fixed when they are made.
_LINKS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget", "fset"),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    np.random.Generator: ("bit_generator",),
    types.CodeType: (),
    types.CellType: (),
    weakref.ref: (),
}
BASE = "(base)"  # The array of which another is a view. It has no name of its own.
_FUNCTION_FIELDS = ("__code__", "__closure__", "__defaults__", "__kwdefaults__")
_IS_HEAP_TYPE, _HAS_NO_CONSTRUCTOR = 1 << 9, 1 << 7
_SEED_FIELDS = ("entropy", "spawn_key", "pool_size", "n_children_spawned")

_RESTORED_ELSEWHERE: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

_Result = TypeVar("_Result")


def _by_class(function: Callable[[Any], _Result]) -> Callable[[type], _Result]:
    return functools.cache(function)


class Contents(NamedTuple):
    """A shallow copy of what one object holds."""

    attributes: dict[str, Any]
    items: Items = None

    def slots(self, how: str) -> dict[Any, Any]:
        """The attributes for ".", and otherwise the items by key or index."""
        if how == ".":
            return self.attributes
        return self.items if isinstance(self.items, dict) else dict(enumerate(self.items or ()))


def leave_out(value: object) -> None:
    """For an object that is restored by other means, as an environment is. No walk enters it, except as a root."""
    with contextlib.suppress(TypeError):
        _RESTORED_ELSEWHERE[id(value)] = value


def is_left_out(value: object) -> bool:
    return id(value) in _RESTORED_ELSEWHERE


def kind_of(value: Any) -> Kind:
    cls: Any = type(value)
    if cls in SCALARS or (cls is tuple and SCALARS.issuperset(map(type, value))):
        return "value"
    kind = _kind_of_class(cls)
    if kind == "array" and value.dtype.hasobject:
        return "holder" if value.dtype == object else "opaque"
    if kind == "sealed" and not access_to(value):
        return "opaque"
    if kind != "holder" or cls in _CONTAINERS:
        return kind
    if is_left_out(value):
        return "opaque"
    if cls is types.FunctionType:
        return "holder" if MODULES.has(value.__globals__.get("__name__")) or "__wrapped__" in vars(value) else "opaque"
    if issubclass(cls, type):
        return "holder" if is_users(value) else "opaque"
    # A library's object that holds a file, a lock or a thread is a service, such as a writer of logs, and no state.
    if is_third_party(cls) and any(issubclass(type(each), _HANDLES) for each in _own_attributes(value).values()):
        return "opaque"
    return "holder"


@_by_class
def _kind_of_class(cls: Any) -> Kind:
    if cls in CALLED_VALUES or issubclass(cls, np.generic | enum.Enum | bytes | np.dtype):
        return "value"
    if issubclass(cls, np.ndarray):
        return "array"
    if (backend := lookup.of_class(cls)) and backend.is_tensor_class(cls):
        return "tensor"
    if access_to_class(cls):
        return "sealed"
    if cls in _LINKS or cls is types.FunctionType or issubclass(cls, (type, *_STANDARD_HOLDERS)):
        return "holder"
    saves_itself = any(is_ours(each) and {"get_state", "set_state"} <= vars(each).keys() for each in cls.__mro__)
    if saves_itself and not issubclass(cls, Agent):
        return "part"
    if is_users(cls) or native_base(cls) in _CONTAINERS or (backend and backend.looks_inside(cls)):
        return "holder"
    is_standard = _is_standard(cls)
    shows_state = hasattr(cls, "__next__") or hasattr(cls, "cache_info") or not is_standard
    if is_table(cls) or (native_base(cls) and shows_state):
        return "watched" if not backend or backend.name == "numpy" else "opaque"
    # A library's class with a finalizer stands for something outside the process.
    return "opaque" if is_standard or hasattr(cls, "__del__") or (backend and backend.is_machinery(cls)) else "holder"


def is_handle(value: Any) -> bool:
    return kind_of(value) in ("watched", "opaque")


def is_table(cls: type) -> bool:
    """As pandas's are. Others that turn into an array may have to read it from a file, which may be huge."""
    return hasattr(cls, "__array__") and any(hasattr(cls, name) for name in ("memory_usage", "estimated_size"))


def _is_standard(cls: type) -> bool:
    return module_of(cls).partition(".")[0] in sys.stdlib_module_names


def is_users(cls: type) -> bool:
    return MODULES.has(getattr(cls, "__module__", None))


@_by_class
def is_ours(cls: Any) -> bool:
    return owner_of_module(module_of(cls)) == "ours"


@_by_class
def is_third_party(cls: type) -> bool:
    backend = lookup.of_class(cls)
    return not (is_users(cls) or is_ours(cls) or _is_standard(cls) or (backend and backend.looks_inside(cls)))


@_by_class
def native_base(cls: type) -> Any:
    """The nearest base that is not written in Python, or None if that is `object`."""
    for base in cls.__mro__[:-1]:
        flags, makes = base.__flags__, isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        if makes or flags & _HAS_NO_CONSTRUCTOR or not flags & _IS_HEAP_TYPE:
            return base
    return None


@_by_class
def can_be_made(cls: type) -> bool:
    """Whether an empty instance, given the same contents, is the same object again."""
    backend = lookup.of_class(cls)
    is_plain = native_base(cls) in (None, *_CONTAINERS) and not issubclass(cls, queue.Queue)
    return is_plain and not hasattr(cls, "__del__") and not (backend and backend.looks_inside(cls))


def contents_of(value: Any) -> Contents:
    cls: Any = type(value)
    if cls is list or cls is tuple:
        return Contents({}, list(value))
    if cls in _LINKS:
        return _links_of(value)
    if (backend := lookup.of_class(cls)) and (backend.looks_inside(cls) or backend.is_tensor_class(cls)):
        return Contents(*backend.contents_of(value))
    if issubclass(cls, np.ndarray):
        attributes = {BASE: value.base} if is_view(value) else {}
        attributes |= {name: each for name, each in _own_attributes(value).items() if name != "_mmap"}
        return Contents(attributes, list(value.flat) if value.dtype == object else None)
    if issubclass(cls, type | types.ModuleType):
        return Contents({name: each for name, each in vars(value).items() if not _is_pythons_own(name, each)})
    attributes = _own_attributes(value)
    if cls is types.FunctionType:
        if not MODULES.has(value.__globals__.get("__name__")):
            return Contents({"__wrapped__": value.__wrapped__})
        return Contents(attributes | {name: getattr(value, name) for name in _FUNCTION_FIELDS})
    base = native_base(cls)
    if base in MAPPINGS:
        factory = {"default_factory": value.default_factory} if base is collections.defaultdict else {}
        return Contents(attributes | factory, dict(base.items(value)))
    return Contents(attributes, list(base.__iter__(value)) if base in _SEQUENCES else None)


def is_view(array: np.ndarray) -> bool:
    """Whether it shows part of an array whose memory is one block, so that its place there can be saved."""
    base = array.base
    return type(base) is np.ndarray and base.flags.c_contiguous and not base.dtype.hasobject and array.size > 0


def find_code(module: str, name: str) -> types.CodeType | None:
    """Of a function inside another, by its qualified name. None unless just one has that name."""
    outer: Any = sys.modules.get(module)
    for part in name.partition(".<locals>.")[0].split("."):
        outer = getattr(outer, part, None)
    found = [outer.__code__] if isinstance(outer, types.FunctionType) else []
    for code in found:
        found += [each for each in code.co_consts if type(each) is types.CodeType]
    named = [each for each in found if each.co_qualname == name]
    return named[0] if len(named) == 1 else None


def _links_of(value: Any) -> Contents:
    if type(value) is types.CodeType:
        # By name, since versions of Python differ in which comprehensions have code of their own.
        inner, counts = {}, collections.Counter[str]()
        for code in (each for each in value.co_consts if type(each) is types.CodeType):
            counts[code.co_name] += 1
            inner[f"{code.co_name} {counts[code.co_name]}"] = code
        return Contents({}, inner)
    if type(value) is types.CellType:
        with contextlib.suppress(ValueError):
            return Contents({"cell_contents": value.cell_contents})
    return Contents({name: getattr(value, name) for name in _LINKS[type(value)]})


def _is_pythons_own(name: str, value: object) -> bool:
    return name.startswith("__") and name.endswith("__") and not isinstance(value, types.FunctionType)


def _own_attributes(value: Any) -> dict[str, Any]:
    """Without calling any code of its class."""
    cls: Any = type(value)
    attributes = dict(object.__getattribute__(value, "__dict__")) if cls.__dictoffset__ else {}
    for name, slot in _slots(cls).items():
        with contextlib.suppress(AttributeError):
            attributes[name] = slot.__get__(value)
    return attributes


@_by_class
def _slots(cls: type) -> dict[str, Any]:
    return {
        name: slot
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, slot in vars(base).items()
        if isinstance(slot, types.MemberDescriptorType)
    }


def set_attribute(owner: Any, name: str, value: Any) -> None:
    cls: Any = type(owner)
    if (backend := lookup.of_class(cls)) and (backend.looks_inside(cls) or backend.is_tensor_class(cls)):
        backend.set_attribute(owner, name, value)
    elif issubclass(cls, type):
        type.__setattr__(owner, name, value)
    elif name in _slots(cls) or name in (*_FUNCTION_FIELDS, "cell_contents", "default_factory"):
        object.__setattr__(owner, name, value)
    else:
        vars(owner)[name] = value


def delete_attribute(owner: Any, name: str) -> None:
    delete: Callable[[Any, str], None] = type.__delattr__ if isinstance(owner, type) else object.__delattr__
    with contextlib.suppress(AttributeError):
        delete(owner, name)


def set_items(owner: Any, items: Mapping[Any, Any] | list[Any]) -> None:
    """In place, and past any methods that its class overrides."""
    cls: Any = type(owner)
    base = native_base(cls)
    if (backend := lookup.of_class(cls)) and backend.looks_inside(cls):
        backend.set_items(owner, list(items))
    elif base is np.ndarray:
        for place, item in zip(np.ndindex(owner.shape), items, strict=True):
            owner[place] = item
    elif isinstance(items, Mapping):
        base.clear(owner)
        for key, item in items.items():
            base.__setitem__(owner, key, item)
    else:
        base.clear(owner)
        (set.update if base is set else base.extend)(owner, items)


def is_same(one: Any, other: Any) -> bool:
    """The very same object, or the same plain value."""
    if one is other:
        return True
    return type(one) is type(other) and kind_of(one) == kind_of(other) == "value" and repr(one) == repr(other)


def _seeds_of(sequence: Any) -> dict[str, Any] | None:
    return {name: getattr(sequence, name) for name in _SEED_FIELDS} if sequence is not None else None


def _set_bits(bits: Any, state: dict[str, Any]) -> None:
    # With its seed sequence, from which `spawn` makes further generators.
    bits.__setstate__((state["bits"], state["seeds"] and np.random.SeedSequence(**state["seeds"])))


def _set_buffer(buffer: Any, state: tuple[str, bytes]) -> None:
    buffer[:] = array.array(*state) if isinstance(buffer, array.array) else state[1]


def _from_seed(cls: Callable[[int], Any], _: Any) -> Any:
    return cls(0)


# The sealed kinds: random generators, buffers, futures and files.
_ACCESS: dict[type, Access] = {
    random.Random: Access(random.Random.getstate, random.Random.setstate, _from_seed, is_random=True),
    np.random.RandomState: Access(
        lambda generator: generator.get_state(legacy=False),
        np.random.RandomState.set_state,
        lambda cls, state: cls(getattr(np.random, state["bit_generator"])(0)),
        is_random=True,
    ),
    np.random.BitGenerator: Access(
        lambda bits: {"bits": bits.state, "seeds": _seeds_of(bits.seed_seq)}, _set_bits, _from_seed, is_random=True
    ),
    np.random.SeedSequence: Access(
        _seeds_of, lambda sequence, state: sequence.__init__(**state), _from_seed, is_random=True
    ),
    bytearray: Access(lambda buffer: ("B", bytes(buffer)), _set_buffer, lambda cls, _: cls()),
    array.array: Access(lambda buffer: (buffer.typecode, bytes(buffer)), _set_buffer, lambda cls, state: cls(state[0])),
    Future: Access(Future.result, Future.set_result, lambda cls, _: cls()),
    io.IOBase: Access(lambda file: file.tell(), lambda file, place: file.seek(place)),
}


def access_to_class(cls: type) -> Access | None:
    backend = lookup.of_class(cls)
    own = next((access for base, access in _ACCESS.items() if issubclass(cls, base)), None)
    return own or (backend.access_to(cls) if backend else None)


def access_to(value: Any) -> Access | None:
    """None for a file that is no input with a place in it, such as a log or a pipe, and for a job without a result."""
    if isinstance(value, Future) and (not value.done() or value.cancelled() or value.exception()):
        return None
    if isinstance(value, io.IOBase) and (value.closed or value.writable() or not value.seekable()):
        return None
    return None if isinstance(value, random.SystemRandom) else access_to_class(type(value))


def are_same(one: Items, other: Items) -> bool:
    """The same items in the same order."""
    if isinstance(one, dict) and isinstance(other, dict):
        return are_same(list(one), list(other)) and are_same(list(one.values()), list(other.values()))
    if one is None or other is None:
        return one is other
    return len(one) == len(other) and (all(map(operator.is_, one, other)) or all(map(is_same, one, other)))
