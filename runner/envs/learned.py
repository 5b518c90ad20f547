"""The numbers that the user's observation wrappers have learned, such as running means.

A policy is trained on what those wrappers show, so its evaluations start them from the same numbers.
"""

import contextlib
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import gymnasium
import numpy as np

from runner.envs import stock
from runner.envs.simulator import Statistics
from runner.interface.state import FOUND

# Beyond these, it is a table or a buffer and no statistic.
_MAX_DEPTH, _MAX_KEYS, _MAX_ELEMENTS = 2, 100, 2**17


class Learned:
    """`wrappers` are newly built, by name."""

    def __init__(self, wrappers: Mapping[str, Any]) -> None:
        self._wrappers = {
            f"{FOUND}/{name}": each
            for name, each in wrappers.items()
            if isinstance(each, gymnasium.ObservationWrapper) and not stock.known_wrapper_name(each)
        }
        self._built = self._numbers()

    def changed(self) -> Statistics:
        """Settings are left out, since an evaluation may have others."""
        return {
            name: now for name, now in self._numbers().items() if not np.array_equal(now, self._built.get(name, ()))
        }

    def load(self, statistics: Statistics) -> None:
        for name, holder, key in list(self._slots()):
            if name in statistics:
                array = np.array(statistics[name])
                holder[key] = array.item() if type(holder[key]) in (int, float) and not array.shape else array

    def _numbers(self) -> dict[str, np.ndarray]:
        values = ((name, holder[key]) for name, holder, key in self._slots())
        arrays = {
            name: np.asarray(each) for name, each in values if isinstance(each, int | float | np.number | np.ndarray)
        }
        return {
            name: array.copy()
            for name, array in arrays.items()
            if array.dtype.kind in "fiu" and array.size <= _MAX_ELEMENTS and np.isfinite(array).all()
        }

    def _slots(self) -> Iterator[tuple[str, dict[Any, Any], Any]]:
        """The attributes of the wrappers and of their helpers: each with its name, its dictionary and its key."""
        queue = [(name, vars(wrapper), 0) for name, wrapper in self._wrappers.items()]
        for prefix, holder, depth in queue:
            for key, value in holder.items() if len(holder) <= _MAX_KEYS else ():
                yield (name := f"{prefix}/{key}"), holder, key
                is_gymnasiums = isinstance(value, gymnasium.Env | gymnasium.Space) or key in ("env", "_saved_kwargs")
                if depth < _MAX_DEPTH and not is_gymnasiums and not isinstance(value, type | ModuleType):
                    with contextlib.suppress(TypeError):  # It has no attributes.
                        queue.append((name, value if isinstance(value, dict) else vars(value), depth + 1))
