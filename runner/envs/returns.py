"""Checks the form of what `reset` and `step` return. The functions' messages go on from "step returned"."""

import math
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from runner.errors import BadReturnError

LARGEST_FLOAT = float(np.finfo(np.float32).max)

_SEQUENCES = (tuple, list)
_MAPPINGS = (dict, Mapping)  # The first is the quick case.
_PARTS = {"reset": ("observation", "info"), "step": ("observation", "reward", "terminated", "truncated", "info")}


class CheckedMethod:
    """Stands in for the `reset` or `step` of one layer, whose mistake would otherwise crash the wrapper around it."""

    def __init__(self, layer: object, name: str) -> None:
        self._method: Callable[..., Any] = getattr(layer, name)
        self._name, self._parts = f"{type(layer).__name__}.{name}", _PARTS[name]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            result = self._method(*arguments, **keywords)
        except TypeError as error:
            is_in_the_call = error.__traceback__ is not None and error.__traceback__.tb_next is None
            if not is_in_the_call or "seed" not in keywords:
                raise
            raise BadReturnError(f"{error}. Define it as reset(self, *, seed=None, options=None).") from None
        if not isinstance(result, _SEQUENCES) or len(result) != len(self._parts):
            raise BadReturnError(f"{self._name} returned {describe(result)}. Return ({', '.join(self._parts)}).")
        if not isinstance(result[-1], _MAPPINGS):
            raise BadReturnError(
                f"{self._name} returned {describe(result[-1])} as its info. "
                f"Return ({', '.join(self._parts)}), where info is a dictionary such as {{}}."
            )
        return result


class RewardTap:
    """Stands in for the `step` of the environment itself, and keeps the rewards that its wrappers will change."""

    def __init__(self, step: Callable[..., Any]) -> None:
        self._step = step
        self._rewards: list[Any] = []

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        result = self._step(*arguments, **keywords)
        self._rewards.append(result[1])
        return result

    def take(self) -> float | None:
        """The sum since the last call, or None if they are no single numbers, as with several objectives."""
        rewards, self._rewards = self._rewards, []
        try:
            return sum((each if type(each) is float else float(np.asarray(each).item()) for each in rewards), 0.0)
        except (TypeError, ValueError):
            return None


def read_reward(value: Any) -> float:
    if type(value) is not float:
        given = as_numbers(value, "reward")
        if given.size != 1:
            raise BadReturnError(f"a reward of shape {given.shape}. It must be one number.")
        value = float(given.item())
    if not math.fabs(value) <= LARGEST_FLOAT:
        raise BadReturnError(f"reward = {value}. It must be finite, and fit float32.")
    return value


def read_flag(value: Any, name: str) -> bool:
    if value is False or value is True:
        return value
    given = as_numbers(value, name)
    if given.size != 1 or given.item() not in (0, 1):
        raise BadReturnError(f"{name} = {reprlib.repr(value)}. It must be True or False.")
    return bool(given.item())


def as_numbers(value: Any, name: str) -> np.ndarray:
    try:
        given = np.asarray(value)
        if given.dtype.kind in "fiub":
            return given
        if given.dtype.kind == "O":  # As a row of a table with mixed columns is.
            return np.array([float(each) for each in given.flat]).reshape(given.shape)
    except (TypeError, ValueError):
        pass
    raise BadReturnError(f"{name} = {reprlib.repr(value)}, which is no number or array of numbers.")


def element(name: str, array: np.ndarray, is_bad: np.ndarray) -> str:
    """The first bad one, as in "observation[1] = nan"."""
    place = np.argwhere(is_bad)[0].tolist()
    return f"{name}{place or ''} = {array[tuple(place)]}"


def describe(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"an array of shape {value.shape}"
    if isinstance(value, tuple | list):
        return f"{len(value)} value{'' if len(value) == 1 else 's'}"
    return f"a dictionary with the keys {reprlib.repr(list(value))}" if isinstance(value, dict) else reprlib.repr(value)
