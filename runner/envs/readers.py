"""Reads what a Gymnasium environment returns.

`take` copies a value and checks its form, at once, since environments may reuse their buffers. `convert` then checks
the numbers of many rows together, and brings them to the agent's forms. What does not fit raises a BadReturnError, to
whose message callers add a start such as "step returned".
"""

import contextlib
import functools
import math
import numbers
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from runner.backends import lookup
from runner.envs.forms import ActionForms, array_to_agent, channels_last
from runner.envs.simulator import Row
from runner.interface.specs import Actions, ArraySpec, DiscreteActions, Layout, MultiDiscreteActions
from runner.interface.state import as_array
from runner.system import nest
from runner.system.errors import BadReturnError, UsageError
from runner.system.text import counted

# Up to this size, Python's sum finds a NaN sooner than NumPy does.
_FEW_ELEMENTS = 32
_EXACT_IN_FLOAT32 = 2**24
_ROUNDED = (
    "The agent gets float32, which would round this whole number. Scale it down in a wrapper. If rounding does no "
    "harm, add @gymnasium.wrappers.DtypeObservation to Environment.wrappers, with DtypeObservation.dtype = 'float32'."
)
_FLOAT32 = np.dtype(np.float32)
_LARGEST_FLOAT = float(np.finfo(np.float32).max)
_PLAIN_NUMBERS = frozenset((float, int, np.float64, np.float32, np.int64))
_MAX_INFO_DEPTH = 3
# Where a batch's info has them: in Gymnasium, before its version 1, and in stable-baselines3.
LAST_OBSERVATIONS = ("final_obs", "final_observation", "terminal_observation")


class ArrayReader:
    """Reads one array of an observation, and refuses what does not fit its space."""

    _largest_unchecked = _LARGEST_FLOAT

    def __init__(self, space: Any, channels_first: bool | None, name: str) -> None:
        self._name, self._kind = name, type(space).__name__
        self._limits: tuple[Any, Any] | None = None  # For whole numbers: the lowest and the highest.
        start: Any = 0
        axes, categories = None, None
        match space:
            case spaces.Discrete() | spaces.MultiDiscrete():
                counts, start = space.n if isinstance(space, spaces.Discrete) else space.nvec, space.start
                dtype, categories, self._limits = "int32", int(np.max(counts)), (start, start + counts - 1)
            case spaces.MultiBinary():
                dtype, self._limits = "int8", (0, 1)
            case spaces.Box() if space.dtype == np.uint8:
                dtype, self._limits = "uint8", (0, 255)
            case spaces.Box():
                dtype = "float32"
            case _:
                raise UsageError(
                    f"The {name} has the space {space}, which is not supported. Use Environment.wrappers to turn it "
                    "into Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of those."
                )
        shape = given = tuple(map(int, space.shape))
        if not categories:
            if axes := channels_last(given, channels_first):
                height, width, *channels = (given[axis] for axis in axes)
                shape = (height, width, math.prod(channels))
            shape = (*shape, 1) if dtype == "uint8" and len(shape) == 2 else shape or (1,)
        self.spec = ArraySpec(shape, dtype, categories)
        self.layout = Layout(given, space.dtype.name, axes, start)
        self._is_rearranged, self._has_its_shape = bool(axes or np.any(start)), shape == given

    def take(self, value: Any, rows: tuple[int, ...] = ()) -> np.ndarray:
        """`rows` is the leading axis of a batch. That is not copied, since it may not need to be."""
        given, shape = as_numbers(value, self._name), rows + self.layout.shape
        given = given if given.shape == shape else self._reshaped(given, shape)
        return np.ascontiguousarray(given) if rows else given.copy()

    def convert(self, given: np.ndarray) -> np.ndarray:
        array = self._as_floats(given) if self._limits is None else self._as_whole_numbers(given, *self._limits)
        if self._is_rearranged:
            array = np.ascontiguousarray(array_to_agent(array, self.layout, self.spec))
        return array if self._has_its_shape else array.reshape(len(array), *self.spec.shape)

    def _reshaped(self, given: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Only single numbers may come in another shape."""
        if given.size != math.prod(shape) or math.prod(self.layout.shape) != 1:
            raise BadReturnError(
                f"{self._name} of shape {given.shape}, but its observation_space declares {shape}. Make the two agree."
            )
        return given.reshape(shape)

    def _as_floats(self, given: np.ndarray) -> np.ndarray:
        if not _size_of(given) <= self._largest_unchecked:  # Nearly all observations need no second look.
            self._check_large_values(given)
        return given if given.dtype is _FLOAT32 else given.astype(np.float32)

    def _check_large_values(self, given: np.ndarray) -> None:
        fits = np.abs(given.astype(float)) <= _LARGEST_FLOAT
        self._refuse(given, ~fits, "Every value must be finite, and fit float32.")

    def _as_whole_numbers(self, given: np.ndarray, low: Any, high: Any) -> np.ndarray:
        if given.dtype == np.uint8 and self.spec.dtype == "uint8":
            return given
        fits = (given >= low) & (given <= high)
        if given.dtype.kind == "f":
            fits &= given == np.floor(given)
        if not fits.all():
            low, high = (np.broadcast_to(each, fits.shape)[~fits][0] for each in (low, high))
            declared = f"{self._kind} of {self.layout.dtype}, so a whole number from {low} to {high}"
            self._refuse(given, ~fits, f"Its observation_space declares a {declared}. Make the two agree.")
        return given.astype(np.int64).astype(self.spec.dtype)

    def _refuse(self, given: np.ndarray, is_bad: np.ndarray, way_out: str) -> None:
        if is_bad.any():
            raise _bad_element(self._name, given, is_bad, f" ({given.dtype}). {way_out}")


class ExactArrayReader(ArrayReader):
    """For what the agent gets: it also refuses whole numbers that the agent's types would change."""

    def __init__(self, space: Any, channels_first: bool | None, name: str) -> None:
        super().__init__(space, channels_first, name)
        if (self.spec.categories or 0) > 2**31:
            raise UsageError(
                f"The {name} has the space {space}, whose values do not fit int32. Split it up in a wrapper."
            )
        if space.dtype.kind in "iu":
            self._largest_unchecked = _EXACT_IN_FLOAT32

    def _check_large_values(self, given: np.ndarray) -> None:
        super()._check_large_values(given)
        if np.dtype(self.layout.dtype).kind in "iu":
            self._refuse(given, given.astype(np.float32) != given.astype(np.longdouble), _ROUNDED)


class ObservationReader:
    """Brings one environment's observations to `spec`. Tuples become dictionaries with the keys "0", "1" and so on."""

    def __init__(
        self, space: spaces.Space, kind: type[ArrayReader], channels_first: bool | None, name: str = "observation"
    ) -> None:
        self._name, self._is_tuple = name, isinstance(space, spaces.Tuple)
        self._children: dict[Any, ObservationReader] = {}
        self._array = None
        if isinstance(space, spaces.Dict | spaces.Tuple):
            children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
            self._children = {
                key: ObservationReader(each, kind, channels_first, f"{name}.{key}") for key, each in children
            }
            self.spec: nest.Nest = {str(key): child.spec for key, child in self._children.items()}
            self.layouts: dict[str, Layout] = {}
            for child in self._children.values():
                self.layouts |= child.layouts
        else:
            self._array = kind(space, channels_first, name)
            self.spec, self.layouts = self._array.spec, {name: self._array.layout}

    def read(self, value: Any) -> nest.Nest:
        """Takes and converts a single one."""
        converted = self.convert(nest.map_leaves(lambda leaf: leaf[None], self.take(value)))
        return nest.map_leaves(lambda leaf: leaf[0], converted)

    def convert(self, taken: nest.Nest) -> nest.Nest:
        if self._array:
            return self._array.convert(taken)
        return {str(key): child.convert(taken[str(key)]) for key, child in self._children.items()}

    def take(self, value: Any, rows: tuple[int, ...] = ()) -> nest.Nest:
        if self._array:
            return self._array.take(value, rows)
        if self._is_tuple and isinstance(value, tuple | list) and len(value) != len(self._children):
            raise BadReturnError(
                f"{self._name} as {describe(value)}, but its observation_space declares {len(self._children)}."
            )
        return {str(key): child.take(self._part(value, key), rows) for key, child in self._children.items()}

    def _part(self, value: Any, key: Any) -> Any:
        try:
            return value[key]
        except (LookupError, TypeError):
            raise BadReturnError(
                f"{self._name} as {describe(value)}, which lacks the part {key!r} that its observation_space declares."
            ) from None


class MaskReader:
    """`name` says where the environment gives its masks."""

    def __init__(self, spec: Actions, name: str) -> None:
        own = spec.choices or spec if isinstance(spec, DiscreteActions) else spec
        self.size, self._name, self._spec = own.mask_size, name, spec
        self._is_factored = isinstance(own, MultiDiscreteActions)
        counts = own.counts if isinstance(own, MultiDiscreteActions) else (self.size,)
        self._choices = np.eye(len(counts), dtype=bool).repeat(counts, axis=0)  # Which choice each option is of.

    def take(self, value: Any, rows: tuple[int, ...] = ()) -> np.ndarray:
        is_factored, name = self._is_factored, self._name
        if is_factored and not rows and isinstance(value, tuple | list):  # One for each choice, as Gymnasium's take.
            value = [each for part in value for each in as_numbers(part, name).ravel()]
        given, shape = as_numbers(value, name), (*rows, self.size)
        if given.shape != shape and not (is_factored and given.size == math.prod(shape)):
            what = "option of each choice" if is_factored else "action"
            raise BadReturnError(
                f"{name} of shape {given.shape}. It needs {f'{rows[0]} rows of ' if rows else ''}{self.size} entries: "
                f"one for each {what}."
            )
        return (given if given.shape == shape else given.reshape(shape)).copy()

    def convert(self, given: np.ndarray, is_closing: np.ndarray) -> np.ndarray:
        if given.dtype.kind in "fi" and not (given >= 0).all():
            raise _bad_element(self._name, given, ~(given >= 0), ". Use 1 for a legal action and 0 for another.")
        masks = given.astype(bool)
        has_action = (masks @ self._choices).all(axis=1)
        if not (fits := has_action | is_closing).all():
            error = BadReturnError(
                f"{self._name} = {np.array2string(given[fits.argmin()], threshold=50)}, which leaves no legal action. "
                "Allow one, or end the episode."
            )
            error.row = int(fits.argmin())
            raise error
        return self._forms.masks_to_agent(masks)

    @functools.cached_property
    def _forms(self) -> ActionForms:
        """Made only now, since a worker sends its reader to the runner, and this cannot be pickled."""
        return ActionForms(self._spec)


class RowReader:
    """Converts rows whose parts these two have taken."""

    def __init__(self, observations: ObservationReader, masks: MaskReader) -> None:
        self.observations, self.masks = observations, masks

    def convert(self, rows: Row) -> Row:
        observation, reward, first, terminated, truncated, mask, seat = rows
        require_finite_rewards(reward)
        converted = self.observations.convert(observation)
        if mask is None and converted is observation:
            return rows
        mask = None if mask is None else self.masks.convert(mask, terminated | truncated)
        return Row(converted, reward, first, terminated, truncated, mask, seat)


def take_reward(value: Any) -> float:
    if type(value) in _PLAIN_NUMBERS:
        return float(value)
    given = as_numbers(value, "reward")
    if given.size != 1:
        raise BadReturnError(f"a reward of shape {given.shape}. It must be one number.")
    return float(given.item())


def require_finite_rewards(rewards: np.ndarray) -> None:
    if not _size_of(rewards) <= _LARGEST_FLOAT and (is_bad := ~(np.abs(rewards) <= _LARGEST_FLOAT)).any():
        raise _bad_element("reward", rewards, is_bad, ". It must be finite, and fit float32.")


def take_flag(value: Any, name: str) -> bool:
    if type(value) is bool or type(value) is np.bool_:
        return bool(value)
    given = as_numbers(value, name)
    if given.size != 1 or given.item() not in (0, 1):
        raise BadReturnError(f"{name} = {reprlib.repr(value)}. It must be True or False.")
    return bool(given.item())


def take_column(value: Any, name: str, rows: int, dtype: type) -> np.ndarray:
    """A batch's rewards or flags."""
    given = as_numbers(value, name)
    if given.shape not in ((rows,), (rows, 1)):
        raise BadReturnError(f"{name} of shape {given.shape}. It needs one entry for each of the {rows:,} copies.")
    column: np.ndarray = given.reshape(rows).astype(dtype)
    if dtype is bool and given.dtype != bool and (is_bad := column != given.ravel()).any():
        raise _bad_element(name, given.ravel(), is_bad, ". It must be True or False.")
    return column


def numbers_in(info: Mapping[Any, Any], prefix: str = "") -> dict[str, float]:
    """The single numbers in an `info`, as in `Episodes`. Those in inner dictionaries get dotted names."""
    found: dict[str, float] = {}
    for key, value in info.items():
        if isinstance(value, dict) and prefix.count(".") < _MAX_INFO_DEPTH:
            found |= numbers_in(value, f"{prefix}{key}.")
        elif isinstance(value, numbers.Real) or getattr(value, "shape", None) in ((), (1,)):
            with contextlib.suppress(TypeError, ValueError, OverflowError):
                number = float(value.item() if hasattr(value, "item") else value)
                found[f"{prefix}{key}"] = math.inf if math.isnan(number) else number
    return found


def columns_in(info: Mapping[Any, Any], rows: int, prefix: str = "") -> dict[str, np.ndarray]:
    """The same for a batch, in whose `info` "_key" tells which copies have given "key"."""
    found: dict[str, np.ndarray] = {}
    for key, value in info.items():
        if isinstance(value, dict) and prefix.count(".") < _MAX_INFO_DEPTH:
            found |= columns_in(value, rows, f"{prefix}{key}.")
        elif not (str(key).startswith("_") and key[1:] in info) and key not in LAST_OBSERVATIONS:
            with contextlib.suppress(BadReturnError):
                column = take_column(value, key, rows, float)
                column[np.isnan(column)] = math.inf
                found[f"{prefix}{key}"] = np.where(info[f"_{key}"], column, math.nan) if f"_{key}" in info else column
    return found


def last_observations_in(info: Mapping[Any, Any]) -> Any:
    return next((info[key] for key in LAST_OBSERVATIONS if key in info), None)


def as_numbers(value: Any, name: str) -> np.ndarray:
    try:
        given = (
            value if type(value) is np.ndarray else as_array(value) if lookup.of_tensor(value) else np.asarray(value)
        )
        if given.dtype.kind in "fiub":
            return given
        if given.dtype.kind == "O":  # Such as a row of a table with mixed column types.
            return np.array([float(each) for each in given.flat]).reshape(given.shape)
    except (TypeError, ValueError):
        pass
    raise BadReturnError(f"{name} = {reprlib.repr(value)}, which is not a number or an array of numbers.")


def _size_of(array: np.ndarray) -> float:
    """At least that of its largest number. A NaN gives NaN, which fails any comparison."""
    if array.size <= _FEW_ELEMENTS:
        return sum(map(abs, array.ravel().tolist()))
    return float(np.abs(array).max())


def _bad_element(name: str, rows: np.ndarray, is_bad: np.ndarray, more: str) -> BadReturnError:
    """Names the first, as in "observation[1] = nan"."""
    row, *place = np.argwhere(is_bad)[0].tolist()
    error = BadReturnError(f"{name}{place or ''} = {rows[row, *place]}{more}")
    error.row = row
    return error


def describe(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"an array of shape {value.shape}"
    if isinstance(value, tuple | list):
        return counted(len(value), "value")
    return f"a dictionary with the keys {reprlib.repr(list(value))}" if isinstance(value, dict) else reprlib.repr(value)
