"""Reads an environment's observations into our specs, and refuses those that do not fit their space."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from runner.envs.returns import LARGEST_FLOAT, as_numbers, describe, element
from runner.envs.settings import Environment
from runner.interface.specs import ArraySpec, EnvSpec, Layout
from runner.system import nest
from runner.system.errors import BadReturnError, UsageError, require
from runner.system.text import counted

# Up to this size, Python's sum finds a NaN sooner than NumPy does.
_FEW_ELEMENTS = 64
_EXACT_IN_FLOAT32 = 2**24
_ROUNDED = (
    "The agent gets float32, which would round this whole number. Scale it down in a wrapper. If rounding does no "
    "harm, add @gymnasium.wrappers.DtypeObservation to Environment.wrappers, with DtypeObservation.dtype = 'float32'."
)


class ObservationReader:
    """Tuples become dictionaries with the keys "0", "1" and so on."""

    def __init__(self, space: spaces.Space, environment: Environment, name: str = "observation") -> None:
        self._name, self._is_tuple = name, isinstance(space, spaces.Tuple)
        self._children: dict[Any, ObservationReader] = {}
        self._array = None
        if isinstance(space, spaces.Dict | spaces.Tuple):
            children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
            self._children = {key: ObservationReader(each, environment, f"{name}.{key}") for key, each in children}
            self.spec: nest.Nest = {str(key): child.spec for key, child in self._children.items()}
            self.layouts: dict[str, Layout] = {}
            for child in self._children.values():
                self.layouts |= child.layouts
        else:
            self._array = _ArrayReader(space, environment, name)
            self.spec, self.layouts = self._array.spec, {name: self._array.layout}

    def read(self, value: Any) -> nest.Nest:
        """Always a copy, since environments may reuse their buffers."""
        if self._array:
            return self._array.read(value)
        if self._is_tuple and isinstance(value, tuple | list) and len(value) != len(self._children):
            raise BadReturnError(
                f"{self._name} as {describe(value)}, but its observation_space declares {len(self._children)}."
            )
        return {str(key): child.read(self._part(value, key)) for key, child in self._children.items()}

    def _part(self, value: Any, key: Any) -> Any:
        try:
            return value[key]
        except (LookupError, TypeError):
            raise BadReturnError(
                f"{self._name} as {describe(value)}, which lacks the part {key!r} that its observation_space declares."
            ) from None


class _ArrayReader:
    def __init__(self, space: Any, environment: Environment, name: str) -> None:
        self._name, self._space = name, space
        self._limits: tuple[Any, Any] | None = None  # For whole numbers: the lowest and the highest.
        start: Any = 0
        axes, categories = None, None
        match space:
            case spaces.Discrete() | spaces.MultiDiscrete():
                counts, start = space.n if isinstance(space, spaces.Discrete) else space.nvec, space.start
                dtype, categories, self._limits = "int32", int(np.max(counts)), (start, start + counts - 1)
                require(
                    categories <= 2**31 or environment.revision < 3,
                    f"The {name} has the space {space}, whose values do not fit int32. Split it up in a wrapper.",
                )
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
            if environment.revision > 1 and (axes := channels_last(given, environment.channels_first)):
                height, width, *channels = (given[axis] for axis in axes)
                shape = (height, width, math.prod(channels))
            shape = (*shape, 1) if dtype == "uint8" and len(shape) == 2 else shape or (1,)
        is_flat = environment.revision == 1 and not (dtype == "uint8" and len(shape) == 3)
        self.spec = ArraySpec(shape, dtype, categories, is_flat=is_flat)
        self.layout = Layout(given, space.dtype.name, axes, start)
        self._is_lenient = environment.revision == 1  # Those runs may have begun with a stray axis of size 1.
        is_whole = space.dtype.kind in "iu" and environment.revision > 2
        self._largest_unchecked = _EXACT_IN_FLOAT32 if is_whole else LARGEST_FLOAT
        self._is_short_vector = len(given) == 1 and given[0] <= _FEW_ELEMENTS

    def read(self, value: Any) -> np.ndarray:
        given, (shape, _, axes, _) = as_numbers(value, self._name), self.layout
        if given.shape != shape:
            is_harmless = given.squeeze().shape == tuple(side for side in shape if side != 1)
            if not (is_harmless and (given.size == 1 or self._is_lenient)):
                raise BadReturnError(
                    f"{self._name} of shape {given.shape}, but its observation_space declares {shape}. "
                    "Make the two agree."
                )
            given = given.reshape(shape)
        array = self._as_floats(given) if self._limits is None else self._as_whole_numbers(given, *self._limits)
        if axes:
            array = np.ascontiguousarray(array.transpose(axes))
        return array if array.shape == self.spec.shape else array.reshape(self.spec.shape)

    def _as_floats(self, given: np.ndarray) -> np.ndarray:
        # A NaN fails the comparison too. Nearly all observations pass it, and need no second look.
        size = sum(map(abs, given.tolist())) if self._is_short_vector else float(np.abs(given).max(initial=0))
        if not size <= self._largest_unchecked:
            self._refuse(
                given, ~(np.abs(given.astype(float)) <= LARGEST_FLOAT), "Every value must be finite, and fit float32."
            )
            if self._largest_unchecked == _EXACT_IN_FLOAT32:
                self._refuse(given, given.astype(np.float32) != given.astype(np.longdouble), _ROUNDED)
        return given.astype(np.float32, "C")

    def _as_whole_numbers(self, given: np.ndarray, low: Any, high: Any) -> np.ndarray:
        if given.dtype == np.uint8 and self.spec.dtype == "uint8":
            return given.copy()
        fits = (given >= low) & (given <= high)
        if given.dtype.kind == "f":
            fits &= given == np.floor(given)
        if not fits.all():
            low, high = (np.broadcast_to(each, fits.shape)[~fits][0] for each in (low, high))
            declared = f"{type(self._space).__name__} of {self._space.dtype}, so a whole number from {low} to {high}"
            self._refuse(given, ~fits, f"Its observation_space declares a {declared}. Make the two agree.")
        return np.array(given.astype(np.int64) - self.layout.start, self.spec.dtype, order="C")

    def _refuse(self, given: np.ndarray, is_bad: np.ndarray, way_out: str) -> None:
        if is_bad.any():
            raise BadReturnError(f"{element(self._name, given, is_bad)} ({given.dtype}). {way_out}")


def channels_last(shape: tuple[int, ...], channels_first: bool | None) -> tuple[int, ...] | None:
    """The transposition to height, width and channels, if one is needed. A fourth axis in front counts frames."""
    if len(shape) not in (3, 4) or channels_first is False:
        return None
    first, middle, last = shape[-3:]
    if channels_first is None:
        channels_first = first != middle and (middle == last or 2 * first <= min(middle, last))
    if len(shape) == 4:
        return (2, 3, 0, 1) if channels_first else (1, 2, 0, 3)
    return (1, 2, 0) if channels_first else None


def readings(spec: EnvSpec) -> Iterator[str]:
    """How each array of the observation was read, in words."""
    for name, leaf in nest.leaves(spec.observation, "observation").items():
        layout = spec.layouts.get(name) or Layout(leaf.frame.shape, leaf.dtype)
        if leaf.image_shape is None:
            yield f"The {name} is {leaf}."
            continue
        height, width, channels = leaf.image_shape
        given = f"{layout.dtype}{list(layout.shape)}{', channels first,' if layout.axes else ''}"
        stacked = f", from {leaf.frames} frames" if leaf.frames > 1 else ""
        yield (
            f"The {name} {given} is read as an image {height} high and {width} wide "
            f"with {counted(channels, 'channel')}{stacked}."
        )
