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
