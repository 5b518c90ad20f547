"""State trees: how everything that must survive a restart is handed over.

A tree is made of dictionaries with string keys, lists, and these leaves: None, bool, int, float, str, NumPy
arrays and scalars, TensorFlow variables, `numpy.random.Generator` and `Blob`. A `Future` stands for its result.
"""

import copy
import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import Any, TypeAlias

import numpy as np

from runner.system.errors import RunnerError

State: TypeAlias = dict[str, Any]
Place: TypeAlias = tuple[str | int, ...]

_BIT_GENERATORS = {
    kind.__name__: kind
    for kind in (np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64, np.random.MT19937)
}


class Blob:
    """Named arrays that never change. However many checkpoints hold a blob, it is hashed and written once."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.arrays = dict(arrays)
        for array in self.arrays.values():
            array.setflags(write=False)

    @functools.cached_property
    def digest(self) -> str:
        return _digest(None, self.arrays)


@dataclasses.dataclass
class Packed:
    """A tree taken apart for storage. In `skeleton`, {"$kind": name} stands for a leaf held elsewhere."""

    skeleton: Any
    arrays: dict[str, np.ndarray]
    blobs: dict[str, Blob]

    def digest(self) -> str:
        return _digest(self.skeleton, self.arrays)


def raw_bytes(array: np.ndarray) -> memoryview:
    """The array's bytes in row-major order, without a copy where it is laid out that way."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _digest(skeleton: Any, arrays: Mapping[str, np.ndarray]) -> str:
    shapes = {name: _describe(array) for name, array in arrays.items()}
    hasher = hashlib.sha256(json.dumps([skeleton, shapes], sort_keys=True).encode())
    for name in sorted(arrays):
        hasher.update(raw_bytes(arrays[name]))
    return hasher.hexdigest()


def name_of(place: Place) -> str:
    return ".".join(map(str, place))


def is_tensor(leaf: Any) -> bool:
    # By duck typing, since reading a checkpoint must not import TensorFlow.
    return hasattr(leaf, "numpy")


def walk(tree: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Yields each leaf with its place. Empty containers count as leaves."""
    if isinstance(tree, Future):
        yield from walk(tree.result(), place)
    elif isinstance(tree, Mapping) and tree:
        for key, child in tree.items():
            yield from walk(child, (*place, key))
    elif isinstance(tree, list | tuple) and tree:
        for index, child in enumerate(tree):
            yield from walk(child, (*place, index))
    else:
        yield place, tree


def snapshot(tree: Any) -> Any:
    """A copy that later training cannot alter. It is cheap: TensorFlow copies a variable only on write."""
    if isinstance(tree, Mapping):
        return {key: snapshot(child) for key, child in tree.items()}
    if isinstance(tree, list | tuple):
        return [snapshot(child) for child in tree]
    if hasattr(tree, "read_value"):
        return tree.read_value()
    if isinstance(tree, np.ndarray | np.random.Generator):
        return copy.deepcopy(tree)
    return tree


def pack(tree: State) -> Packed:
    packed = Packed(None, {}, {})

    def visit(node: Any, place: Place) -> Any:
        if isinstance(node, Future):
            return visit(node.result(), place)
        if isinstance(node, Mapping):
            for key in node:
                if not isinstance(key, str) or key.startswith("$"):
                    raise _unsavable(place, f"its key {key!r} is not a string, or starts with $")
            return {key: visit(child, (*place, key)) for key, child in node.items()}
        if isinstance(node, list | tuple):
            return [visit(child, (*place, index)) for index, child in enumerate(node)]
        if isinstance(node, Blob):
            packed.blobs[node.digest] = node
            return {"$blob": node.digest}
        if isinstance(node, np.random.Generator):
            return {"$generator": visit(node.bit_generator.state, place)}
        if isinstance(node, np.ndarray | np.generic) or is_tensor(node):
            name, array = name_of(place), np.asarray(node)
            if array.dtype.kind not in "biuf":
                raise _unsavable(place, f"it holds {array.dtype}, not numbers")
            if name in packed.arrays:
                raise _unsavable(place, "another array has the same dotted name")
            packed.arrays[name] = array
            return {"$scalar" if isinstance(node, np.generic) else "$array": name}
        if node is None or isinstance(node, bool | int | float | str):
            return node
        raise _unsavable(place, f"it is a {type(node).__name__}")

    packed.skeleton = visit(tree, ())
    return packed


def digest_of(node: Any) -> str:
    return pack({"leaf": node}).digest()


def unpack(packed: Packed) -> State:
    def visit(node: Any) -> Any:
        match node:
            case {"$array": name}:
                return packed.arrays[name]
            case {"$scalar": name}:
                return packed.arrays[name][()]
            case {"$blob": digest}:
                return packed.blobs[digest]
            case {"$generator": saved}:
                bit_generator = _BIT_GENERATORS[saved["bit_generator"]](0)
                bit_generator.state = visit(saved)
                return np.random.Generator(bit_generator)
            case dict():
                return {key: visit(child) for key, child in node.items()}
            case list():
                return [visit(child) for child in node]
        return node

    return visit(packed.skeleton)


def as_saved(tree: State) -> State:
    """A copy, in the form in which a checkpoint would give it back."""
    return unpack(pack(snapshot(tree)))


def _unsavable(place: Place, why: str) -> RunnerError:
    return RunnerError(
        f"Cannot save {name_of(place)}: {why}. State holds dictionaries with string keys, lists, numbers, "
        "strings, arrays, variables, NumPy generators and blobs."
    )


def layout(tree: State) -> dict[str, str]:
    """The kind, type and shape of each leaf, by dotted name."""
    return {name_of(place): _describe(leaf) for place, leaf in walk(tree)}


def _describe(leaf: Any) -> str:
    if isinstance(leaf, np.ndarray) or is_tensor(leaf):
        return f"{leaf.dtype.name}{list(leaf.shape)}"
    for kind, name in ((Mapping, "dict"), (list | tuple, "list"), (np.random.Generator, "generator")):
        if isinstance(leaf, kind):
            return name
    return "blob" if isinstance(leaf, Blob) else "value"


def assign(variables: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    """Loads arrays into the TensorFlow variables of the same names, all of them or none."""
    wanted, given = layout(dict(variables)), layout(dict(arrays))
    for name in sorted(wanted.keys() | given.keys()):
        if wanted.get(name) != given.get(name):
            raise RunnerError(
                f"Cannot restore {name}: saved {given.get(name, 'nothing')}, here {wanted.get(name, 'nothing')}."
            )
    for name, variable in variables.items():
        variable.assign(arrays[name])
