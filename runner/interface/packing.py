"""Takes a state tree apart into JSON, arrays and blobs, and puts it together again."""

import dataclasses
import json
from collections.abc import Collection
from concurrent.futures import Future
from typing import Any

import numpy as np

from runner.backends.base import SAFETENSORS_NAMES, name_of_dtype
from runner.interface.state import (
    FOUND,
    SCALARS,
    Blob,
    NodeCopy,
    State,
    TensorCopy,
    TupleCopy,
    detached,
    digest_arrays,
    named_children,
    named_leaves,
    opened,
    plain_key,
    snapshot,
    unsavable,
)
from runner.system.interpreter import uncollected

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
        with_found: The dictionaries in the skeleton that have the key `FOUND`.
    """

    skeleton: Any
    arrays: dict[str, np.ndarray]
    blobs: dict[str, Blob]
    notes: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    with_found: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def digest(self) -> str:
        return digest_arrays(self.skeleton, self.arrays)

    def text_without_found(self) -> str:
        """The skeleton as a checkpoint's digest covers it."""
        taken = [each.pop(FOUND) for each in self.with_found]
        text = json.dumps(self.skeleton, sort_keys=True, check_circular=False)
        for each, found in zip(self.with_found, taken, strict=True):
            each[FOUND] = found
        return text


@uncollected()
def pack(tree: State) -> Packed:
    """Raises RunnerError with the name of any leaf that cannot be saved, or would not come back."""
    packed = Packed(None, {}, {})
    first_names: dict[int, tuple[str, Any]] = {}  # Holding the object keeps its id from being used again.

    def note(name: str, **values: Any) -> None:
        packed.notes.setdefault(name, {}).update(values)

    def visit(node: Any, prefix: str) -> Any:
        if type(node) in SCALARS:
            return node
        if type(node) is np.ndarray:
            return visit_leaf(node, prefix[:-1])
        node, name = opened(node), prefix[:-1]
        if not isinstance(node, (dict, list)):
            return visit_leaf(detached(node, (name,)), name)
        if isinstance(node, (TupleCopy, NodeCopy)) and node.form:
            note(name, form=node.form)
        if isinstance(node, dict):
            return visit_dict(node, prefix)
        return [visit(child, below) for _, child, below in named_children(node, prefix)]

    def visit_dict(node: dict, prefix: str) -> Any:
        children, has_other_keys = {}, False
        for key, child, below in named_children(node, prefix):
            if type(key) is not str or key.startswith("$"):
                has_other_keys |= not isinstance(key, str)
                if not _is_savable_key(key := plain_key(key)):
                    why = f"its key {key!r} is not a string, a number or a tuple of them, or starts with $"
                    raise unsavable((prefix[:-1],), why)
            children[key] = visit(child, below)
        if has_other_keys:
            return {"$items": list(map(list, children.items()))}
        if FOUND in children:
            packed.with_found.append(children)
        return children

    def visit_leaf(node: Any, name: str) -> Any:
        if isinstance(node, TensorCopy) and node.form:
            note(name, form=node.form)
        if isinstance(node, (np.ndarray, np.random.Generator, TensorCopy)):
            here = name, node
            if (first := first_names.setdefault(id(node), here)) is not here:
                note(name, same_as=first[0])
        if isinstance(node, (np.ndarray, np.generic, TensorCopy)):
            return visit_array(node, name)
        if isinstance(node, Blob):
            packed.blobs[node.digest] = node
            return {"$blob": node.digest}
        if isinstance(node, Future):
            return visit(node.result(), f"{name}.")
        if isinstance(node, np.random.Generator):
            if (kind := type(node.bit_generator).__name__) not in _BIT_GENERATORS:
                raise unsavable((name,), f"its bit generator is a {kind}, which is not one of NumPy's")
            return {"$generator": visit(node.bit_generator.state, f"{name}.")}
        if isinstance(node, int | float | str):
            return node
        raise unsavable((name,), f"its type is {type(node).__name__}{_hint_for(node)}")

    def visit_array(node: Any, name: str) -> Any:
        place, array = (name,), np.asarray(node)
        if name_of_dtype(array.dtype) not in SAFETENSORS_NAMES or not array.dtype.isnative:
            raise unsavable(place, f"it holds {array.dtype}, not real numbers of up to 64 bits in native byte order")
        if hasattr(node, "mask"):
            raise unsavable(place, "it is a masked array, so save its data and its mask apart")
        if name in packed.arrays:
            raise unsavable(place, "another array has the same dotted name")
        if not array.flags.c_contiguous:
            note(name, axes=np.argsort(-np.abs(array.strides), kind="stable").tolist())
        packed.arrays[name] = array
        return {"$scalar" if isinstance(node, np.generic) else "$array": name}

    packed.skeleton = visit(tree, "")
    return packed


def _is_savable_key(key: Any) -> bool:
    if isinstance(key, tuple):
        return all(map(_is_savable_key, key))
    return not key.startswith("$") if isinstance(key, str) else type(key) in (bool, int, float)


def digest_of(node: Any) -> str:
    return pack({"leaf": node}).digest()


def leaf_digests(tree: Any, only: Collection[str] | None = None) -> dict[str, str]:
    return {name: digest_of(leaf) for name, leaf in named_leaves(tree, only).items()}


@uncollected()
def unpack(packed: Packed) -> State:
    """Imports no framework: what was a tensor, a tuple or a node comes as a copy of that."""

    made: dict[str, Any] = {}

    def visit(node: Any, prefix: str) -> Any:
        if type(node) in SCALARS:
            return node
        notes = packed.notes.get(name := prefix[:-1], {})
        made[name] = made[notes["same_as"]] if "same_as" in notes else make(node, prefix, notes)
        return made[name]

    def make(node: Any, prefix: str, notes: dict[str, Any]) -> Any:
        form = notes.get("form")
        if isinstance(node, list):
            items = [visit(child, below) for _, child, below in named_children(node, prefix)]
            return TupleCopy(items, form) if form else items
        if not isinstance(node, dict):
            return node
        if "$array" in node:
            array = packed.arrays[node["$array"]]
            array = laid_out(array, notes["axes"]) if "axes" in notes else array
            return TensorCopy(array, form) if form else array
        if "$scalar" in node:
            return packed.arrays[node["$scalar"]][()]
        if "$blob" in node:
            return packed.blobs[node["$blob"]]
        if "$generator" in node:
            bit_generator = _BIT_GENERATORS[node["$generator"]["bit_generator"]](0)
            bit_generator.state = visit(node["$generator"], prefix)
            return np.random.Generator(bit_generator)
        if "$items" in node:
            node = {as_key(key): child for key, child in node["$items"]}
        children = {key: visit(child, below) for key, child, below in named_children(node, prefix)}
        return NodeCopy(children, form) if form else children

    return visit(packed.skeleton, "")


def as_text(tree: State) -> str:
    """One line of JSON, for a small tree without blobs."""
    packed = pack(tree)
    arrays = {name: (each.dtype.str, each.shape, each.tobytes().hex()) for name, each in packed.arrays.items()}
    return json.dumps([packed.skeleton, arrays, packed.notes])


def from_text(text: str) -> State:
    skeleton, texts, notes = json.loads(text)
    arrays = {
        name: np.frombuffer(bytearray.fromhex(digits), dtype).reshape(shape)
        for name, (dtype, shape, digits) in texts.items()
    }
    return unpack(Packed(skeleton, arrays, {}, notes))


def as_key(key: Any) -> Any:
    """With tuples again where JSON has made lists of them."""
    return tuple(map(as_key, key)) if isinstance(key, list) else key


def laid_out(array: np.ndarray, axes: list[int]) -> np.ndarray:
    return np.ascontiguousarray(array.transpose(axes)).transpose(np.argsort(axes))


def as_saved(tree: State) -> State:
    """A copy, in the form in which a checkpoint would give it back."""
    return unpack(pack(snapshot(tree)))


def _hint_for(leaf: Any) -> str:
    """Names the part to save, for the objects that people tend to hand over whole."""
    parts = {"state_dict": "state_dict()", "get_state": "get_state()", "variables": "variables"}
    return next((f", so give its {part} instead" for name, part in parts.items() if hasattr(leaf, name)), "")
