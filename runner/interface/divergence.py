"""Finds weights that are no longer finite."""

from typing import Any

import numpy as np

from runner.interface.state import State, as_array, is_tensor, named_leaves
from runner.system.errors import DivergedError


class DivergenceCheck:
    """Looks at the policy's weights and at all tensors. An agent's other NumPy arrays may hold a NaN on purpose.

    Args:
        at_first: The tree of a newly built agent. What is infinite there, as an attention mask is, may stay so.
    """

    def __init__(self, at_first: State) -> None:
        self._may_be_infinite = {name for name, leaf in _checked(at_first).items() if np.isinf(as_array(leaf)).any()}

    def __call__(self, tree: State) -> None:
        for name, leaf in _checked(tree).items():
            array = as_array(leaf)
            if np.isnan(array).any() if name in self._may_be_infinite else not np.isfinite(array).all():
                raise DivergedError(name)


def _checked(tree: State) -> dict[str, Any]:
    return {name: leaf for name, leaf in named_leaves(tree).items() if is_tensor(leaf) or name.startswith("policy.")}
