"""Takes a state tree apart into JSON, arrays and blobs, and puts it together again."""

import dataclasses
from concurrent.futures import Future
from typing import Any

import numpy as np

from runner.interface.state import (
    Blob,
    NodeCopy,
    Place,
    State,
    TensorCopy,
    TupleCopy,
    detached,
    digest_arrays,
    name_of,
    named_leaves,
    opened,
    plain_key,
    snapshot,
    unsavable,
)
from runner.system.number_types import SAFETENSORS_NAMES

_BIT_GENERATORS = {
    kind.__name__: kind
    for kind in (np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64, np.random.MT19937)
}


@dataclasses.dataclass
class Packed:
    """A tree taken apart for storage.

    Attributes:
        skeleton: The tree as JSON, with {"$kind": name} in place of each leaf that is held elsewhere.
        notes: By dotted name, what else it takes to make the same objects again. They are no part of the digest.
            "form" is that of a tensor, tuple or node. "axes" is their order in memory, which decides how sums round.
            "same_as" names an earlier place that holds the very same object.
    """

    skeleton: Any
    arrays: dict[str, np.ndarray]
    blobs: dict[str, Blob]
    notes: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)

    def digest(self) -> str:
        return digest_arrays(self.skeleton, self.arrays)


def pack(tree: State) -> Packed:
    """Raises RunnerError with the name of any leaf that cannot be saved, or would not come back."""
    packed = Packed(None, {}, {})
    first_names: dict[int, tuple[str, Any]] = {}  # Holding the object keeps its id from being used again.

    def note(place: Place, **values: Any) -> None:
        packed.notes.setdefault(name_of(place), {}).update(values)

    def visit(node: Any, place: Place) -> Any:
        node = detached(opened(node), place)
        if isinstance(node, TensorCopy | TupleCopy | NodeCopy) and node.form:
            note(place, form=node.form)
        if isinstance(node, np.ndarray | np.random.Generator | TensorCopy):
            if id(node) in first_names:
                note(place, same_as=first_names[id(node)][0])
            first_names.setdefault(id(node), (name_of(place), node))
        if isinstance(node, Future):
            return visit(node.result(), place)
        if isinstance(node, dict):
            return visit_dict(node, place)
        if isinstance(node, list):
            return [visit(child, (*place, index)) for index, child in enumerate(node)]
        if isinstance(node, Blob):
            packed.blobs[node.digest] = node
            return {"$blob": node.digest}
        if isinstance(node, np.random.Generator):
            if (kind := type(node.bit_generator).__name__) not in _BIT_GENERATORS:
                raise unsavable(place, f"its bit generator is a {kind}, which is not one of NumPy's")
            return {"$generator": visit(node.bit_generator.state, place)}
        if isinstance(node, np.ndarray | np.generic | TensorCopy):
            return visit_array(node, place)
        if node is None or isinstance(node, bool | int | float | str):
            return node
        raise unsavable(place, f"its type is {type(node).__name__}{_hint_for(node)}")

    def visit_dict(node: dict, place: Place) -> Any:
        children = {plain_key(key): child for key, child in node.items()}
        for key, child in children.items():
            if not _is_savable_key(key):
                raise unsavable(
                    place, f"its key {key!r} is not a string, a number or a tuple of them, or starts with $"
                )
            children[key] = visit(child, (*place, key))
        return children if all(isinstance(key, str) for key in node) else {"$items": list(map(list, children.items()))}

    def visit_array(node: Any, place: Place) -> Any:
        name, array = name_of(place), np.asarray(node)
        if array.dtype.name not in SAFETENSORS_NAMES or not array.dtype.isnative:
            raise unsavable(place, f"it holds {array.dtype}, not real numbers of up to 64 bits in native byte order")
        if hasattr(node, "mask"):
            raise unsavable(place, "it is a masked array, so save its data and its mask apart")
        if name in packed.arrays:
            raise unsavable(place, "another array has the same dotted name")
        if not array.flags.c_contiguous:
            note(place, axes=np.argsort(-np.abs(array.strides), kind="stable").tolist())
        packed.arrays[name] = array
        return {"$scalar" if isinstance(node, np.generic) else "$array": name}

    packed.skeleton = visit(tree, ())
    return packed


def _is_savable_key(key: Any) -> bool:
    if isinstance(key, tuple):
        return all(map(_is_savable_key, key))
    return not key.startswith("$") if isinstance(key, str) else type(key) in (bool, int, float)


def digest_of(node: Any) -> str:
    return pack({"leaf": node}).digest()


def leaf_digests(tree: Any) -> dict[str, str]:
    return {name: digest_of(leaf) for name, leaf in named_leaves(tree).items()}


def unpack(packed: Packed) -> State:
    """Imports no framework: what was a tensor, a tuple or a node comes as a copy of that."""

    made: dict[str, Any] = {}

    def visit(node: Any, place: Place) -> Any:
        name = name_of(place)
        notes = packed.notes.get(name, {})
        made[name] = made[notes["same_as"]] if "same_as" in notes else make(node, place, notes)
        return made[name]

    def make(node: Any, place: Place, notes: dict[str, Any]) -> Any:
        form = notes.get("form")
        match node:
            case {"$array": name}:
                array = laid_out(packed.arrays[name], notes["axes"]) if "axes" in notes else packed.arrays[name]
                return TensorCopy(array, form) if form else array
            case {"$scalar": name}:
                return packed.arrays[name][()]
            case {"$blob": digest}:
                return packed.blobs[digest]
            case {"$generator": saved}:
                bit_generator = _BIT_GENERATORS[saved["bit_generator"]](0)
                bit_generator.state = visit(saved, place)
                return np.random.Generator(bit_generator)
            case dict():
                pairs = ((_as_key(key), child) for key, child in node.get("$items", node.items()))
                children = {key: visit(child, (*place, key)) for key, child in pairs}
                return NodeCopy(children, form) if form else children
            case list():
                items = [visit(child, (*place, index)) for index, child in enumerate(node)]
                return TupleCopy(items, form) if form else items
        return node

    return visit(packed.skeleton, ())


def _as_key(key: Any) -> Any:
    return tuple(map(_as_key, key)) if isinstance(key, list) else key


def laid_out(array: np.ndarray, axes: list[int]) -> np.ndarray:
    return np.ascontiguousarray(array.transpose(axes)).transpose(np.argsort(axes))


def as_saved(tree: State) -> State:
    """A copy, in the form in which a checkpoint would give it back."""
    return unpack(pack(snapshot(tree)))


def _hint_for(leaf: Any) -> str:
    """Names the part to save, for the objects that people tend to hand over whole."""
    parts = {"state_dict": "state_dict()", "get_state": "get_state()", "variables": "variables"}
    return next((f", so give its {part} instead" for name, part in parts.items() if hasattr(leaf, name)), "")
