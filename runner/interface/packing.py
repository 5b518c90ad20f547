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
    opened,
    snapshot,
    unsavable,
)

_NUMBER_TYPES = frozenset(
    ["bool", "bfloat16", "float16", "float32", "float64"]
    + [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
)
_BIT_GENERATORS = {
    kind.__name__: kind
    for kind in (np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64, np.random.MT19937)
}


@dataclasses.dataclass
class Packed:
    """A tree taken apart for storage.

    Attributes:
        skeleton: The tree as JSON, with {"$kind": name} in place of each leaf that is held elsewhere.
        forms: By dotted name, the `form` of each copy of a tensor, tuple or node. They are no part of the digest.
    """

    skeleton: Any
    arrays: dict[str, np.ndarray]
    blobs: dict[str, Blob]
    forms: dict[str, str] = dataclasses.field(default_factory=dict)

    def digest(self) -> str:
        return digest_arrays(self.skeleton, self.arrays)


def pack(tree: State) -> Packed:
    """Raises RunnerError with the name of any leaf that cannot be saved, or would not come back."""
    packed = Packed(None, {}, {})

    def visit(node: Any, place: Place) -> Any:
        node = detached(opened(node), place)
        if isinstance(node, TensorCopy | TupleCopy | NodeCopy) and node.form:
            packed.forms[name_of(place)] = node.form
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
        for key in node:
            if type(key) is not int and (not isinstance(key, str) or key.startswith("$")):
                raise unsavable(place, f"its key {key!r} is not a string or an int, or starts with $")
        children = {key: visit(child, (*place, key)) for key, child in node.items()}
        return children if all(isinstance(key, str) for key in node) else {"$items": list(map(list, children.items()))}

    def visit_array(node: Any, place: Place) -> Any:
        name, array = name_of(place), np.asarray(node)
        if array.dtype.name not in _NUMBER_TYPES or not array.dtype.isnative:
            raise unsavable(place, f"it holds {array.dtype}, not real numbers of up to 64 bits in native byte order")
        if hasattr(node, "mask"):
            raise unsavable(place, "it is a masked array, so save its data and its mask apart")
        if name in packed.arrays:
            raise unsavable(place, "another array has the same dotted name")
        packed.arrays[name] = array
        return {"$scalar" if isinstance(node, np.generic) else "$array": name}

    packed.skeleton = visit(tree, ())
    return packed


def digest_of(node: Any) -> str:
    return pack({"leaf": node}).digest()


def unpack(packed: Packed) -> State:
    """Imports no framework: what was a tensor, a tuple or a node comes as a copy of that."""

    def visit(node: Any, place: Place) -> Any:
        form = packed.forms.get(name_of(place)) if packed.forms else None
        match node:
            case {"$array": name}:
                return TensorCopy(packed.arrays[name], form) if form else packed.arrays[name]
            case {"$scalar": name}:
                return packed.arrays[name][()]
            case {"$blob": digest}:
                return packed.blobs[digest]
            case {"$generator": saved}:
                bit_generator = _BIT_GENERATORS[saved["bit_generator"]](0)
                bit_generator.state = visit(saved, place)
                return np.random.Generator(bit_generator)
            case dict():
                children = {key: visit(child, (*place, key)) for key, child in node.get("$items", node.items())}
                return NodeCopy(children, form) if form else children
            case list():
                items = [visit(child, (*place, index)) for index, child in enumerate(node)]
                return TupleCopy(items, form) if form else items
        return node

    return visit(packed.skeleton, ())


def as_saved(tree: State) -> State:
    """A copy, in the form in which a checkpoint would give it back."""
    return unpack(pack(snapshot(tree)))


def _hint_for(leaf: Any) -> str:
    """Names the part to save, for the objects that people tend to hand over whole."""
    parts = {"state_dict": "state_dict()", "get_state": "get_state()", "variables": "variables"}
    return next((f", so give its {part} instead" for name, part in parts.items() if hasattr(leaf, name)), "")
