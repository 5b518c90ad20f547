"""Translates observations, actions, masks and rewards between an environment's forms and the agent's.

Training, a loaded policy and a SavedModel all use it, so `xp` is NumPy or TensorFlow's version of it. What does not fit
raises a BadReturnError, to whose message callers add a start such as "step returned".
"""

import contextlib
import dataclasses
import math
import numbers
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from runner.interface.specs import (
    Actions,
    ArraySpec,
    ContinuousActions,
    DiscreteActions,
    EnvSpec,
    Layout,
    MultiDiscreteActions,
)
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
_MAX_COMBINATIONS = 1024
_LARGEST_FLOAT = float(np.finfo(np.float32).max)
_MAX_INFO_DEPTH = 3


class ArrayReader:
    """Reads one array of an observation, and refuses what does not fit its space."""

    _largest_unchecked = _LARGEST_FLOAT

    def __init__(self, space: Any, channels_first: bool | None, name: str) -> None:
        self._name, self._space = name, space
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
        self._is_rearranged = bool(axes or np.any(start))
        self._is_short_vector = len(given) == 1 and given[0] <= _FEW_ELEMENTS

    def read(self, value: Any) -> np.ndarray:
        given = _as_numbers(value, self._name)
        if given.shape != self.layout.shape:
            given = self._reshaped(given)
        array = self._as_floats(given) if self._limits is None else self._as_whole_numbers(given, *self._limits)
        if self._is_rearranged:
            array = np.ascontiguousarray(_array_to_agent(array[None], self.layout, self.spec))
        return array if array.shape == self.spec.shape else array.reshape(self.spec.shape)

    def _reshaped(self, given: np.ndarray) -> np.ndarray:
        """Only a single number may come in another shape."""
        shape = self.layout.shape
        if given.size != 1 or math.prod(shape) != 1:
            raise BadReturnError(
                f"{self._name} of shape {given.shape}, but its observation_space declares {shape}. Make the two agree."
            )
        return given.reshape(shape)

    def _as_floats(self, given: np.ndarray) -> np.ndarray:
        # A NaN fails the comparison too. Nearly all observations pass it, and need no second look.
        size = sum(map(abs, given.tolist())) if self._is_short_vector else float(np.abs(given).max(initial=0))
        if not size <= self._largest_unchecked:
            self._check_large_values(given)
        return given.astype(np.float32, "C")

    def _check_large_values(self, given: np.ndarray) -> None:
        fits = np.abs(given.astype(float)) <= _LARGEST_FLOAT
        self._refuse(given, ~fits, "Every value must be finite, and fit float32.")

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
        return given.astype(np.int64).astype(self.spec.dtype, "C")

    def _refuse(self, given: np.ndarray, is_bad: np.ndarray, way_out: str) -> None:
        if is_bad.any():
            raise BadReturnError(f"{_element(self._name, given, is_bad)} ({given.dtype}). {way_out}")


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
        if self._space.dtype.kind in "iu":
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


def observation_spec(spec: EnvSpec) -> nest.Nest:
    """The observation as the environment gives it."""
    leaves = nest.leaves(spec.observation, "observation")
    for name, layout in _layouts(spec).items():
        if layout.axes:
            leaves[name] = dataclasses.replace(leaves[name], shape=layout.shape)
    return nest.from_leaves(spec.observation, leaves, "observation")


def observations_to_agent(spec: EnvSpec, batch: nest.Nest, xp: Any = np) -> nest.Nest:
    specs, leaves = nest.leaves(spec.observation, "observation"), nest.leaves(batch, "observation")
    leaves = {name: _array_to_agent(leaves[name], layout, specs[name], xp) for name, layout in _layouts(spec).items()}
    return nest.from_leaves(spec.observation, leaves, "observation")


def observation_to_env(spec: EnvSpec, observation: nest.Nest) -> nest.Nest:
    """The inverse of `observations_to_agent`, for a single one."""
    leaves = nest.leaves(observation, "observation")
    for name, (shape, _, axes, start) in _layouts(spec).items():
        leaf = (
            leaves[name].reshape([shape[axis] for axis in axes]).transpose(np.argsort(axes)) if axes else leaves[name]
        )
        leaves[name] = leaf + np.asarray(start, leaf.dtype)
    return nest.from_leaves(spec.observation, leaves, "observation")


def _array_to_agent(batch: Any, layout: Layout, spec: ArraySpec, xp: Any = np) -> Any:
    """Puts an image's channels last, or counts categories from 0."""
    if layout.axes:
        return xp.reshape(xp.transpose(batch, [0, *(axis + 1 for axis in layout.axes)]), [-1, *spec.shape])
    return batch - np.asarray(layout.start).astype(np.int32) if np.any(layout.start) else batch


def _layouts(spec: EnvSpec) -> dict[str, Layout]:
    """Whoever stacks frames puts the channels last first, so a stacked image comes in the agent's layout."""
    return {
        name: spec.layouts[name] if name in spec.layouts and leaf.frames == 1 else Layout(leaf.shape, leaf.dtype)
        for name, leaf in nest.leaves(spec.observation, "observation").items()
    }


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


def action_spec(env: gymnasium.Env, *, enumerates: bool) -> Actions:
    """With `enumerates`, several choices at once become one choice among their combinations."""
    space: Any = env.action_space
    match space:
        case spaces.Discrete():
            named = env.has_wrapper_attr("get_action_meanings")
            meanings = tuple(map(str, env.get_wrapper_attr("get_action_meanings")())) if named else ()
            # A wrapper may have changed the actions since they were named.
            meanings = meanings if len(meanings) == space.n else tuple(map(str, range(space.n)))
            return DiscreteActions(meanings, int(space.start))
        case spaces.MultiDiscrete():
            choices = MultiDiscreteActions(_flat(space.nvec), _flat(space.start), space.shape)
            return _enumerated(choices, space) if enumerates else choices
        case spaces.MultiBinary():
            bits = math.prod(space.shape)
            choices = MultiDiscreteActions((2,) * bits, (0,) * bits, space.shape)
            return _enumerated(choices, space) if enumerates else choices
        case spaces.Box():
            env_shape = None if len(space.shape) == 1 else space.shape
            return ContinuousActions(_flat(space.low), _flat(space.high), env_shape, space.dtype.kind != "f")
    raise UsageError(
        f"The action space {space} is not supported. "
        "Use Environment.wrappers to make it Discrete, MultiDiscrete, MultiBinary or Box."
    )


def _flat(array: np.ndarray) -> tuple[Any, ...]:
    return tuple(array.ravel().tolist())


def _enumerated(choices: MultiDiscreteActions, space: spaces.Space) -> DiscreteActions:
    count = math.prod(choices.counts)
    require(
        count <= _MAX_COMBINATIONS,
        f"The actions {space} have {f'{count:,}' if count < 10**12 else 'over a trillion'} combinations. This agent "
        f"needs an output for each, and the limit is {_MAX_COMBINATIONS:,}. Use ACKTR or A2C, which make each choice "
        "by itself, or offer fewer actions with Environment.wrappers.",
    )
    meanings = tuple(",".join(map(str, each)) for each in choices.combinations() + choices.start)
    return DiscreteActions(meanings, choices=choices)


class ActionForms:
    """Translates a batch of the agent's actions for the environment, and the environment's masks for the agent.

    Actions are worked out in numbers of so many `bits`. `mask_spec` is the mask as the environment gives it.
    """

    def __init__(self, spec: Actions, xp: Any = np, bits: int = 32) -> None:
        self._xp, self._own, self._combinations = xp, spec, None
        if isinstance(spec, DiscreteActions) and spec.choices:
            self._own, self._combinations = spec.choices, spec.choices.combinations()
            self._places_in_mask = self._combinations + spec.choices.offsets
        if isinstance(self._own, ContinuousActions):
            self._low, self._high = np.array([self._own.low, self._own.high], f"float{bits}")
        elif isinstance(self._own, MultiDiscreteActions):
            self._start = np.array(self._own.start, f"int{bits}")
        self.mask_spec = ArraySpec((self._own.mask_size,), "bool")

    def to_env(self, actions: Any) -> Any:
        own, xp = self._own, self._xp
        if isinstance(own, DiscreteActions):
            return actions + own.start
        if isinstance(own, MultiDiscreteActions):
            choices = actions if self._combinations is None else xp.take(self._combinations, actions, axis=0)
            return xp.reshape(choices + self._start, [-1, *own.env_shape])
        actions = xp.clip(actions, self._low, self._high)
        actions = xp.asarray(xp.around(actions), np.int64) if own.is_whole else actions
        return actions if own.env_shape is None else xp.reshape(actions, [-1, *own.env_shape])

    def masks_to_agent(self, masks: Any) -> Any:
        if self._combinations is None:
            return masks
        return self._xp.all(self._xp.take(masks, self._places_in_mask, axis=-1), axis=-1)


class GymActionForms(ActionForms):
    """For one Gymnasium environment, whose space may have bounds that 32 bits cannot hold."""

    def __init__(self, spec: Actions, space: Any) -> None:
        super().__init__(spec, bits=64)
        self._space = space

    def one_to_env(self, action: np.ndarray) -> Any:
        if isinstance(self._own, DiscreteActions):
            return self.to_env(int(action))
        # The empty index makes a plain number of an array without axes.
        return self.to_env(action).reshape(self._space.shape).astype(self._space.dtype)[()]

    def read_mask(self, value: Any, name: str, *, needs_action: bool) -> np.ndarray | None:
        own = self._own
        if isinstance(own, ContinuousActions):
            return None
        is_factored = isinstance(own, MultiDiscreteActions)
        if is_factored and isinstance(value, tuple | list):  # One mask for each choice, as Gymnasium's spaces take.
            value = [each for part in value for each in _as_numbers(part, name).ravel()]
        given = _as_numbers(value, name)
        if given.shape != (own.mask_size,) and not (is_factored and given.size == own.mask_size):
            what = "option of each choice" if is_factored else "action"
            raise BadReturnError(
                f"{name} of shape {given.shape}. It needs {own.mask_size} entries: one for each {what}."
            )
        if given.dtype.kind in "fi" and not (given >= 0).all():
            raise BadReturnError(f"{_element(name, given, ~(given >= 0))}. Use 1 for a legal action and 0 for another.")
        mask = given.astype(bool).ravel()
        offsets = own.offsets if isinstance(own, MultiDiscreteActions) else [0]
        if needs_action and not np.logical_or.reduceat(mask, offsets).all():
            raise BadReturnError(
                f"{name} = {np.array2string(given, threshold=50)}, which leaves no legal action. "
                "Allow one, or end the episode."
            )
        return self.masks_to_agent(mask)


def random_actions(spec: Actions, mask: np.ndarray, rng: np.random.RandomState) -> np.ndarray:
    """A legal action for each row of `mask`."""
    if isinstance(spec, ContinuousActions):
        return rng.uniform(-1, 1, (len(mask), *spec.shape))
    scores = np.where(mask, rng.random_sample(mask.shape), -1)
    if isinstance(spec, DiscreteActions):
        return scores.argmax(axis=1)
    return np.stack([part.argmax(axis=1) for part in np.split(scores, spec.offsets[1:], axis=1)], axis=1)


def read_reward(value: Any) -> float:
    if type(value) is not float:
        given = _as_numbers(value, "reward")
        if given.size != 1:
            raise BadReturnError(f"a reward of shape {given.shape}. It must be one number.")
        value = float(given.item())
    if not math.fabs(value) <= _LARGEST_FLOAT:
        raise BadReturnError(f"reward = {value}. It must be finite, and fit float32.")
    return value


def read_flag(value: Any, name: str) -> bool:
    if value is False or value is True:
        return value
    given = _as_numbers(value, name)
    if given.size != 1 or given.item() not in (0, 1):
        raise BadReturnError(f"{name} = {reprlib.repr(value)}. It must be True or False.")
    return bool(given.item())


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


def _as_numbers(value: Any, name: str) -> np.ndarray:
    try:
        given = np.asarray(value)
        if given.dtype.kind in "fiub":
            return given
        if given.dtype.kind == "O":  # Such as a row of a table with mixed column types.
            return np.array([float(each) for each in given.flat]).reshape(given.shape)
    except (TypeError, ValueError):
        pass
    raise BadReturnError(f"{name} = {reprlib.repr(value)}, which is not a number or an array of numbers.")


def _element(name: str, array: np.ndarray, is_bad: np.ndarray) -> str:
    """Describes the first bad element, as in "observation[1] = nan"."""
    place = np.argwhere(is_bad)[0].tolist()
    return f"{name}{place or ''} = {array[tuple(place)]}"


def describe(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"an array of shape {value.shape}"
    if isinstance(value, tuple | list):
        return counted(len(value), "value")
    return f"a dictionary with the keys {reprlib.repr(list(value))}" if isinstance(value, dict) else reprlib.repr(value)
