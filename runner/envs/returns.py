"""Checks the values that `reset` and `step` return. Callers prefix each message, as with "step returned"."""

import contextlib
import math
import numbers
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from runner.system.errors import BadReturnError
from runner.system.text import counted

LARGEST_FLOAT = float(np.finfo(np.float32).max)
_MAX_INFO_DEPTH = 3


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
        if given.dtype.kind == "O":  # Such as a row of a table with mixed column types.
            return np.array([float(each) for each in given.flat]).reshape(given.shape)
    except (TypeError, ValueError):
        pass
    raise BadReturnError(f"{name} = {reprlib.repr(value)}, which is not a number or an array of numbers.")


def numbers_in(info: Mapping[Any, Any], prefix: str = "") -> dict[str, float]:
    """The single numbers in an `info`. Those in inner dictionaries get dotted names."""
    found: dict[str, float] = {}
    for key, value in info.items():
        if isinstance(value, dict) and prefix.count(".") < _MAX_INFO_DEPTH:
            found |= numbers_in(value, f"{prefix}{key}.")
        elif isinstance(value, numbers.Real) or getattr(value, "shape", None) in ((), (1,)):
            with contextlib.suppress(TypeError, ValueError, OverflowError):
                found[f"{prefix}{key}"] = float(value.item() if hasattr(value, "item") else value)
    return found


def element(name: str, array: np.ndarray, is_bad: np.ndarray) -> str:
    """Describes the first bad element, as in "observation[1] = nan"."""
    place = np.argwhere(is_bad)[0].tolist()
    return f"{name}{place or ''} = {array[tuple(place)]}"


def describe(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"an array of shape {value.shape}"
    if isinstance(value, tuple | list):
        return counted(len(value), "value")
    return f"a dictionary with the keys {reprlib.repr(list(value))}" if isinstance(value, dict) else reprlib.repr(value)
