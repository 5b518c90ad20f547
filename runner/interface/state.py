"""State trees: how everything that must survive a restart is handed over.

This module walks, copies and checks trees, packing.py readies them for the disk, and restoring.py hands them back.
A `Future` in a tree counts as its result.
"""

import copy
import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, TypeAlias

import numpy as np

from runner.backends import lookup
from runner.backends.base import name_of_dtype
from runner.system.errors import DivergedError, RunnerError
from runner.system.interpreter import uncollected

State: TypeAlias = dict[str, Any]
"""A dictionary to save. It may nest dictionaries, lists, tuples and pytrees.

Its leaves are numbers, text, None, arrays, tensors, variables, NumPy generators and blobs.
"""
Place: TypeAlias = tuple[Any, ...]

# The key for what the runner has found by itself. That may hold times or unfilled memory, so no digest covers it.
FOUND = "@found"

_SMALL_BYTES = 2**12


class Blob:
    """Named arrays that become read-only. However many checkpoints hold a blob, it is written once.

    >>> blob = runner.Blob({"actions": np.arange(3)})
    >>> blob.arrays["actions"]
    array([0, 1, 2])
    """

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.arrays = dict(arrays)
        for array in self.arrays.values():
            array.setflags(write=False)

    @classmethod
    def known(cls, digest: str, arrays: Mapping[str, np.ndarray]) -> "Blob":
        """For the runner: a blob that was read back, and so needs no hashing."""
        blob = cls(arrays)
        blob.digest = digest
        return blob

    @functools.cached_property
    def digest(self) -> str:
        """For the runner: the hash by which it is stored."""
        return digest_arrays(None, self.arrays)


@dataclasses.dataclass(frozen=True, eq=False)
class TensorCopy:
    """The values of a framework's tensor, which `np.asarray` reads. `form` is as in `Backend.form_of`."""

    values: Any
    form: str

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype) if copy else np.asarray(self.values, dtype)


class TupleCopy(list):
    """The items of a tuple. `form` names its class."""

    def __init__(self, items: Iterable[Any], form: str) -> None:
        super().__init__(items)
        self.form = form


class NodeCopy(dict):
    """The children of a framework's own container. `form` names its class."""

    def __init__(self, children: Mapping[Any, Any], form: str) -> None:
        super().__init__(children)
        self.form = form


SCALARS = frozenset({type(None), bool, int, float, str})
_PLAIN = (type(None), int, float, str, np.ndarray, np.generic, np.random.Generator, Blob, TensorCopy, Future)
_OPEN = (dict, list, *_PLAIN)
_CONTAINERS = (dict, list)


def raw_bytes(array: np.ndarray) -> memoryview:
    """The array's bytes in row-major order, without a copy where it is laid out that way."""
    if array.nbytes < _SMALL_BYTES:  # Then a copy is quicker.
        return memoryview(array.tobytes())
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def digest_arrays(skeleton: Any, arrays: Mapping[str, np.ndarray]) -> str:
    shapes = {name: _describe(array) for name, array in arrays.items()}
    hasher = hashlib.sha256(json.dumps([skeleton, shapes], sort_keys=True).encode())
    for name in sorted(arrays):
        hasher.update(raw_bytes(arrays[name]))
    return hasher.hexdigest()


def name_of(place: Place) -> str:
    return ".".join(str(plain_key(key)) for key in place)


def keyed(node: dict | list) -> Iterable[tuple[Any, Any]]:
    return node.items() if isinstance(node, dict) else enumerate(node)


def named_children(node: dict | list, prefix: str) -> Iterator[tuple[Any, Any, str]]:
    """Each key and child, with the prefix of the names below it. A prefix is a dotted name and a dot, or is empty."""
    for key, child in keyed(node):
        yield key, child, f"{prefix}{key if type(key) is str else plain_key(key)!s}."


def plain_key(key: Any) -> Any:
    """With Python's numbers in place of NumPy's, which a dictionary takes for the same."""
    if isinstance(key, tuple):
        return tuple(map(plain_key, key))
    return key.item() if isinstance(key, np.generic) else key


def class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, TensorCopy) or (not isinstance(leaf, _PLAIN) and lookup.of_tensor(leaf) is not None)


def opened(node: Any) -> Any:
    """Any container as a dictionary or a list of its children. A leaf stays as it is."""
    if isinstance(node, _OPEN) or is_tensor(node):
        return node
    if isinstance(node, tuple):
        return TupleCopy(node, class_name(type(node)))
    if backend := lookup.of_container(node):
        return NodeCopy(backend.children_of(node) or {}, class_name(type(node)))
    return dict(node) if isinstance(node, Mapping) else node


def walk(tree: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Yields each leaf with its place. Empty containers count as leaves."""
    tree = opened(tree)
    if isinstance(tree, Future):
        yield from walk(tree.result(), place)
    elif isinstance(tree, _CONTAINERS) and tree:
        for key, child in keyed(tree):
            yield from walk(child, (*place, key))
    else:
        yield place, tree


def named_leaves(tree: Any, only: Collection[str] | None = None) -> dict[str, Any]:
    """By dotted name, without the empty containers. Given `only` some names, it enters no other branch."""
    leaves = {}
    ways = {way for name in only or () for way in itertools.accumulate(f"{part}." for part in name.split("."))}

    def visit(node: Any, prefix: str) -> None:
        if isinstance(node := opened(node), _CONTAINERS):
            for _, child, below in named_children(node, prefix):
                if only is None or below in ways:
                    visit(child, below)
        elif isinstance(node, Future):
            visit(node.result(), prefix)
        else:
            leaves[prefix[:-1]] = node

    visit(tree, "")
    return leaves


def map_tree(function: Callable[[Place, Any], Any], tree: Any, place: Place = ()) -> Any:
    """A tree of dictionaries and lists, with what `function` gives for each leaf and its place."""
    tree = opened(tree)
    if isinstance(tree, dict):
        children = {key: map_tree(function, child, (*place, key)) for key, child in tree.items()}
        return NodeCopy(children, tree.form) if isinstance(tree, NodeCopy) else children
    if isinstance(tree, list):
        items = [map_tree(function, child, (*place, index)) for index, child in enumerate(tree)]
        return TupleCopy(items, tree.form) if isinstance(tree, TupleCopy) else items
    return function(place, tree)


@uncollected()
def snapshot(tree: Any) -> Any:
    """A copy that later training cannot alter. An object that is in two places is one object there too."""
    copies: dict[int, tuple[Any, Any]] = {}  # Holding the original keeps its id from being used again.

    def copy_of(place: Place, leaf: Any) -> Any:
        if type(leaf) in SCALARS:
            return leaf
        if (key := id(leaf)) not in copies:
            copies[key] = leaf, _copy(leaf, place)
        return copies[key][1]

    return map_tree(copy_of, tree)


def _copy(leaf: Any, place: Place) -> Any:
    if type(leaf) is np.ndarray:
        return leaf.copy("K")
    return copy.deepcopy(leaf) if isinstance(leaf, np.ndarray | np.random.Generator) else detached(leaf, place)


def detached(leaf: Any, place: Place = ()) -> Any:
    """A framework's tensor as a TensorCopy, and anything else as it is."""
    if isinstance(leaf, _PLAIN) or (backend := lookup.of_tensor(leaf)) is None:
        return leaf
    try:
        return TensorCopy(backend.copy(leaf), backend.form_of(leaf))
    except TypeError as error:
        raise unsavable(place, str(error).rstrip(".")) from None


def as_array(leaf: Any) -> np.ndarray:
    return np.asarray(detached(leaf))


def unsavable(place: Place, why: str) -> RunnerError:
    return RunnerError(
        f"Cannot save {name_of(place)}: {why}. State holds dictionaries, lists, tuples and pytrees of numbers, "
        "strings, arrays, tensors, variables, NumPy generators and blobs."
    )


def layout(tree: Any) -> dict[str, str]:
    """The kind, type and shape of each leaf, by dotted name."""
    return {name_of(place): _describe(detached(leaf, place)) for place, leaf in walk(tree)}


def _describe(leaf: Any) -> str:
    if isinstance(leaf, (np.ndarray, TensorCopy)):
        values = leaf.values if isinstance(leaf, TensorCopy) else leaf
        return f"{name_of_dtype(values.dtype)}{list(values.shape)}"
    for kind, name in ((dict, "dict"), (list, "list"), (np.random.Generator, "generator"), (Blob, "blob")):
        if isinstance(leaf, kind):
            return name
    return "value"


class DivergenceCheck:
    """Looks at the policy's weights and at all tensors. An agent's other NumPy arrays may hold a NaN on purpose.

    Args:
        at_first: The tree of a newly built agent. What is infinite there, as an attention mask is, may stay so.
    """

    def __init__(self, at_first: State) -> None:
        arrays = {name: as_array(leaf) for name, leaf in _checked(at_first).items()}
        self._may_be_infinite = {name for name, array in arrays.items() if np.isinf(array).any()}
        # Deterministic PyTorch fills `torch.empty` with NaN.
        self._unfilled = {name for name, array in arrays.items() if not _is_weight(name) and np.isnan(array).any()}

    def __call__(self, tree: State) -> None:
        for name, leaf in _checked(tree).items():
            array = as_array(leaf)
            if name in self._unfilled or np.isfinite(array).all():
                continue
            # Outside the policy, minus infinity is most likely the logit of an illegal action.
            is_infinite = np.isinf(array) if _is_weight(name) else array == np.inf
            if np.isnan(array).any() or (is_infinite.any() and name not in self._may_be_infinite):
                raise DivergedError(name)


def _is_weight(name: str) -> bool:
    return name.startswith("policy.")


def _checked(tree: State) -> dict[str, Any]:
    return {name: leaf for name, leaf in named_leaves(tree).items() if is_tensor(leaf) or _is_weight(name)}
