"""The numbers outside the policy that training has moved and that its score depends on, such as running means.

They lie in the user's observation wrappers, or are shared through the user's classes and modules. They are saved with
each policy, and its evaluations start from them.
"""

import contextlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any, ClassVar

import gymnasium
import numpy as np

from runner.envs import stock
from runner.envs.simulator import Statistics
from runner.interface.state import FOUND

# Beyond these, it is a table or a buffer and no statistic.
_MAX_DEPTH, _MAX_KEYS, _MAX_ELEMENTS = 2, 500, 2**17
_NOT_THE_USERS = ("gymnasium", "gym", "runner", *sys.stdlib_module_names)
_NOT_ENTERED = (gymnasium.Env, gymnasium.Space, type, ModuleType, FunctionType)


class Learned:
    """Takes newly built objects, by name."""

    _shared: ClassVar[dict[tuple[type, ...], "Learned"]] = {}

    def __init__(self, owners: Mapping[str, Any]) -> None:
        self._owners = owners
        self._built = self._numbers()

    @classmethod
    def by_wrappers(cls, wrappers: Mapping[str, Any]) -> "Learned":
        own = {name: each for name, each in wrappers.items() if not stock.known_wrapper_name(each)}
        return cls({name: each for name, each in own.items() if isinstance(each, gymnasium.ObservationWrapper)})

    @classmethod
    def in_common(cls, layers: Iterable[Any]) -> "Learned":
        """In the classes of these layers and in their modules, since the first such environment was built."""
        kinds = tuple(type(each) for each in layers if not stock.is_stock(each))
        if kinds not in cls._shared:
            bases = [base for kind in kinds for base in kind.__mro__]
            own = [base for base in bases if base.__module__.partition(".")[0] not in _NOT_THE_USERS]
            modules = {each.__module__: sys.modules[each.__module__] for each in own if each.__module__ in sys.modules}
            cls._shared[kinds] = cls({f"{each.__module__}:{each.__name__}": each for each in own} | modules)
        return cls._shared[kinds]

    def changed(self) -> dict[str, np.ndarray]:
        """Settings are left out, since an evaluation may have others."""
        numbers = self._numbers()
        return {name: now for name, now in numbers.items() if not np.array_equal(now, self._built.get(name, ()))}

    def load(self, statistics: Statistics) -> None:
        for name, owner, key, old in list(self._slots()) if statistics else ():
            if name in statistics and not (_is_numeric(old) and np.array_equal(old, statistics[name])):
                array = np.array(statistics[name])
                new = array.item() if not array.shape and not isinstance(old, np.ndarray | np.number) else array
                if isinstance(owner, dict):
                    owner[key] = new
                else:
                    (setattr if isinstance(owner, type) else object.__setattr__)(owner, key, new)

    def _numbers(self) -> dict[str, np.ndarray]:
        arrays = {name: np.asarray(value) for name, _, _, value in self._slots() if _is_numeric(value)}
        return {
            name: array.copy()
            for name, array in arrays.items()
            if array.dtype.kind in "fiu" and array.size <= _MAX_ELEMENTS and np.isfinite(array).all()
        }

    def _slots(self) -> Iterator[tuple[str, Any, Any, Any]]:
        """What the owners and their helpers hold: each with its name, its owner, its key there and its value."""
        queue = [(f"{FOUND}/{name}", owner, 0) for name, owner in self._owners.items()]
        for prefix, owner, depth in queue:
            with contextlib.suppress(TypeError):  # It has no attributes.
                held = owner if isinstance(owner, dict) else vars(owner)
                for key, value in list(held.items()) if len(held) <= _MAX_KEYS else ():
                    if key not in ("env", "_saved_kwargs", "__builtins__"):
                        yield (name := f"{prefix}/{key}"), owner, key, value
                        if depth < _MAX_DEPTH and not isinstance(value, _NOT_ENTERED):
                            queue.append((name, value, depth + 1))


def _is_numeric(value: Any) -> bool:
    return isinstance(value, int | float | np.number | np.ndarray)
