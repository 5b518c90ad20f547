"""Hands saved state back in the forms in which its owner held it, and loads arrays into variables."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from runner.backends import lookup
from runner.interface.state import (
    NodeCopy,
    Place,
    TensorCopy,
    TupleCopy,
    as_array,
    class_name,
    layout,
    map_tree,
    name_of,
    named_leaves,
    opened,
)
from runner.system.errors import RunnerError
from runner.system.project import find_class


def restored(saved: Any, like: Any = None, *, root: Place = ()) -> Any:
    """Makes tensors, tuples and nodes of their copies.

    `like` is what a newly built owner holds. It gives what a checkpoint cannot: devices, and classes with their code.
    """
    tensors: dict[TensorCopy, Any] = {}  # One that is in two places is made once.

    def visit(saved: Any, like: Any, place: Place) -> Any:
        if isinstance(saved, TensorCopy):
            if saved not in tensors:
                tensors[saved] = _tensor(np.asarray(saved), saved.form, like)
            return tensors[saved]
        if not isinstance(saved, dict | list):
            return saved
        likes = _by_key(opened(like))
        children = {key: visit(child, likes.get(key), (*place, key)) for key, child in _by_key(saved).items()}
        if isinstance(saved, NodeCopy):
            return _node(saved.form, children, like, place)
        if isinstance(saved, dict):
            return _dict_like(like, children)
        if isinstance(saved, TupleCopy):
            return tuple.__new__(_tuple_class(saved, like, place), children.values())
        return list(children.values())

    return visit(saved, like, root)


def _dict_like(like: Any, children: dict[Any, Any]) -> dict[Any, Any]:
    """Of the same kind, such as a defaultdict, or a module's state_dict with its metadata."""
    if not isinstance(like, dict) or type(like) is dict:
        return children
    same_kind = copy.copy(like)
    same_kind.clear()
    same_kind.update(children)
    return same_kind


def _by_key(container: Any) -> Mapping[Any, Any]:
    if isinstance(container, list):
        return dict(enumerate(container))
    return container if isinstance(container, dict) else {}


def _tensor(array: np.ndarray, form: str, like: Any) -> Any:
    return lookup.named(form.split()[0]).restore(array, form, like) if form else array


def _tuple_class(saved: TupleCopy, like: Any, place: Place) -> type[tuple]:
    """Found among the classes that exist already, since a checkpoint must not choose what is imported."""
    if isinstance(like, tuple) and saved.form.endswith(f".{type(like).__qualname__}"):  # Its module may have moved.
        return type(like)
    if found := [kind for kind in _with_subclasses(tuple) if class_name(kind) == saved.form]:
        return found[-1]
    module, _, name = saved.form.rpartition(".")
    if (moved := find_class(module, name)) and issubclass(moved, tuple):
        return moved
    raise RunnerError(f"Cannot restore {name_of(place)}: it was a {saved.form}, and no loaded module defines that.")


def _with_subclasses(kind: type[tuple]) -> Iterator[type]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _with_subclasses(subclass)


def _node(form: str, children: dict[Any, Any], like: Any, place: Place) -> Any:
    backend = lookup.of_container(like) if isinstance(opened(like), NodeCopy) else None
    if backend is None or opened(like).keys() != children.keys():
        raise RunnerError(
            f"Cannot restore {name_of(place)}: it was a {form}, and a newly built agent has none with the same fields "
            "there. Build it in __init__, or hand over its leaves."
        )
    return backend.with_children(like, children)


def assign(variables: Any, arrays: Any) -> None:
    """Loads saved arrays into the variables at the same places of a tree, all or none."""
    variables, arrays = named_leaves(variables), named_leaves(arrays)
    _require_same_layout(variables, arrays)
    for name, variable in variables.items():
        if not _can_assign(variable):
            raise RunnerError(
                f"Cannot restore {name}: a {type(variable).__name__} cannot be changed in place. "
                "Replace it by the saved value."
            )
    for name, variable in variables.items():
        _assign(variable, as_array(arrays[name]))


def with_values(variables: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    """Like `assign`, but JAX's arrays are replaced. Returns a tree like `variables` that holds the result."""
    _require_same_layout(named_leaves(variables), arrays)

    def load(place: Place, leaf: Any) -> Any:
        array, backend = arrays[name_of(place)], lookup.of_tensor(leaf)
        if backend and backend.is_immutable:
            return TensorCopy(array, backend.form_of(leaf))
        _assign(leaf, array)
        return leaf

    return restored(map_tree(load, variables), variables)


def _can_assign(variable: Any) -> bool:
    backend = lookup.of_tensor(variable) or lookup.named("numpy")
    return backend.is_weight(variable) and not backend.is_immutable


def _assign(variable: Any, array: np.ndarray) -> None:
    (lookup.of_tensor(variable) or lookup.named("numpy")).assign(variable, array)


def _require_same_layout(variables: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    wanted, given = (layout(each) if each else {} for each in (variables, arrays))
    for name in sorted(wanted.keys() | given.keys()):
        if wanted.get(name) != given.get(name):
            raise RunnerError(
                f"Cannot restore {name}: saved {given.get(name, 'nothing')}, here {wanted.get(name, 'nothing')}."
            )
