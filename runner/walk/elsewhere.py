"""Finds what another state tree saves anyway, so that the walk can refer to it and need not save it again."""

from collections.abc import Hashable
from concurrent.futures import Future
from typing import Any, TypeAlias

import numpy as np

from runner.backends import lookup
from runner.interface.state import SCALARS, Blob, Place, State, is_tensor, keyed, opened
from runner.walk.baseline import Baseline
from runner.walk.contents import is_view

# By `memory_of`, the place of each object, and the object. Holding that keeps its id from being used again.
Elsewhere: TypeAlias = dict[Hashable, tuple[Place, Any]]


def memory_of(value: Any) -> Hashable:
    """Equal for two arrays or tensors that are the same numbers in the same memory."""
    backend = None if type(value) is np.ndarray else lookup.of_tensor(value)
    return backend.memory_of(value) if backend else id(value)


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
