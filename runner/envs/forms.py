"""Translates between an environment and the agent."""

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

from runner.envs.settings import Environment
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


MAX_COMBINATIONS = 1024


class ActionTranslator:
    """With `enumerates`, several choices at once become one choice. Without `rounds`, integer ones are truncated."""

    def __init__(self, env: gymnasium.Env, *, enumerates: bool, rounds: bool) -> None:
        self._space: Any = env.action_space
        self.spec = self._own = _spec_of(env, rounds)
        self._combinations = None
        if enumerates and isinstance(self._own, MultiDiscreteActions):
            self.spec = _enumerated(self._own, self._space)
            self._combinations = self._own.combinations()

    def to_env(self, action: np.ndarray) -> Any:
        own, space = self._own, self._space
        if isinstance(own, DiscreteActions):
            return int(action) + own.start
        if isinstance(own, MultiDiscreteActions):
            choices = action if self._combinations is None else self._combinations[action]
            return (choices + own.start).reshape(space.shape).astype(space.dtype)
        action = np.clip(action.reshape(space.shape), space.low, space.high)
        return (np.rint(action) if own.is_whole else action).astype(space.dtype)

    def read_mask(self, value: Any, name: str, *, needs_action: bool) -> np.ndarray | None:
        own = self._own
        if value is None or isinstance(own, ContinuousActions):
            return None
        is_factored = isinstance(own, MultiDiscreteActions)
        if is_factored and isinstance(value, tuple | list):  # One mask for each choice, as Gymnasium's spaces take.
            value = [each for part in value for each in as_numbers(part, name).ravel()]
        given = as_numbers(value, name)
        if given.shape != (own.mask_size,) and not (is_factored and given.size == own.mask_size):
            what = "option of each choice" if is_factored else "action"
            raise BadReturnError(
                f"{name} of shape {given.shape}. It needs {own.mask_size} entries: one for each {what}."
            )
        if given.dtype.kind in "fi" and not (given >= 0).all():
            raise BadReturnError(f"{element(name, given, ~(given >= 0))}. Use 1 for a legal action and 0 for another.")
        mask = given.astype(bool).ravel()
        offsets = own.offsets if isinstance(own, MultiDiscreteActions) else [0]
        if needs_action and not np.logical_or.reduceat(mask, offsets).all():
            raise BadReturnError(
                f"{name} = {np.array2string(given, threshold=50)}, which leaves no legal action. "
                "Allow one, or end the episode."
            )
        return mask if self._combinations is None else mask[self._combinations + offsets].all(axis=1)


def _spec_of(env: gymnasium.Env, rounds: bool) -> Actions:
    space: Any = env.action_space
    match space:
        case spaces.Discrete():
            named = env.has_wrapper_attr("get_action_meanings")
            meanings = tuple(map(str, env.get_wrapper_attr("get_action_meanings")())) if named else ()
            # A wrapper may have changed the actions since they were named.
            meanings = meanings if len(meanings) == space.n else tuple(map(str, range(space.n)))
            return DiscreteActions(meanings, int(space.start))
        case spaces.MultiDiscrete():
            return MultiDiscreteActions(_flat(space.nvec), _flat(space.start), space.shape)
        case spaces.MultiBinary():
            bits = math.prod(space.shape)
            return MultiDiscreteActions((2,) * bits, (0,) * bits, space.shape)
        case spaces.Box():
            env_shape = None if len(space.shape) == 1 else space.shape
            return ContinuousActions(_flat(space.low), _flat(space.high), env_shape, rounds and space.dtype.kind != "f")
    raise UsageError(
        f"The action space {space} is not supported. "
        "Use Environment.wrappers to make it Discrete, MultiDiscrete, MultiBinary or Box."
    )


def _flat(array: np.ndarray) -> tuple[Any, ...]:
    return tuple(array.ravel().tolist())


def _enumerated(choices: MultiDiscreteActions, space: spaces.Space) -> DiscreteActions:
    count = math.prod(choices.counts)
    require(
        count <= MAX_COMBINATIONS,
        f"The actions {space} have {f'{count:,}' if count < 10**12 else 'over a trillion'} combinations. This agent "
        f"needs an output for each, and the limit is {MAX_COMBINATIONS:,}. Use ACKTR or A2C, which make each choice "
        "by itself, or offer fewer actions with Environment.wrappers.",
    )
    meanings = tuple(",".join(map(str, each)) for each in choices.combinations() + choices.start)
    return DiscreteActions(meanings, choices=choices)


def random_actions(spec: Actions, mask: np.ndarray, rng: np.random.RandomState) -> np.ndarray:
    """A legal action for each row of `mask`."""
    if isinstance(spec, ContinuousActions):
        return rng.uniform(-1, 1, (len(mask), *spec.shape))
    scores = np.where(mask, rng.random_sample(mask.shape), -1)
    if isinstance(spec, DiscreteActions):
        return scores.argmax(axis=1)
    return np.stack([part.argmax(axis=1) for part in np.split(scores, spec.offsets[1:], axis=1)], axis=1)


def _layouts(spec: EnvSpec) -> dict[str, Layout]:
    """Whoever stacks frames puts the channels last first, so a stacked image comes in the agent's layout."""
    return {
        name: spec.layouts[name] if name in spec.layouts and leaf.frames == 1 else Layout(leaf.shape, leaf.dtype)
        for name, leaf in nest.leaves(spec.observation, "observation").items()
    }


def observation_spec(spec: EnvSpec) -> nest.Nest:
    leaves = nest.leaves(spec.observation, "observation")
    for name, layout in _layouts(spec).items():
        if layout.axes:
            leaves[name] = dataclasses.replace(leaves[name], shape=layout.shape)
    return nest.from_leaves(spec.observation, leaves, "observation")


def read_observation(spec: EnvSpec, observation: nest.Nest, xp: Any = np) -> nest.Nest:
    specs, leaves = nest.leaves(spec.observation, "observation"), nest.leaves(observation, "observation")
    for name, (_, _, axes, start) in _layouts(spec).items():
        if axes:
            transposed = xp.transpose(leaves[name], [0, *(axis + 1 for axis in axes)])
            leaves[name] = xp.reshape(transposed, [-1, *specs[name].shape])
        if np.any(start):
            leaves[name] = leaves[name] - np.asarray(start, np.int32)
    return nest.from_leaves(spec.observation, leaves, "observation")


def write_observation(spec: EnvSpec, observation: nest.Nest) -> nest.Nest:
    """The inverse of `read_observation`, for a single one."""
    leaves = nest.leaves(observation, "observation")
    for name, (shape, _, axes, start) in _layouts(spec).items():
        leaf = (
            leaves[name].reshape([shape[axis] for axis in axes]).transpose(np.argsort(axes)) if axes else leaves[name]
        )
        leaves[name] = leaf + np.asarray(start, leaf.dtype)
    return nest.from_leaves(spec.observation, leaves, "observation")


def mask_spec(spec: EnvSpec) -> ArraySpec:
    choices = getattr(spec.actions, "choices", None)
    return ArraySpec((choices.mask_size,), "bool") if choices else spec.mask


def read_mask(spec: EnvSpec, mask: Any, xp: Any = np) -> Any:
    if choices := getattr(spec.actions, "choices", None):
        return xp.all(xp.take(mask, choices.combinations() + choices.offsets, axis=1), axis=2)
    return mask


def to_env(spec: Actions, action: Any, xp: Any = np) -> Any:
    action = xp.asarray(action, spec.dtype)
    if isinstance(spec, ContinuousActions):
        action = xp.minimum(xp.maximum(action, np.array(spec.low, spec.dtype)), np.array(spec.high, spec.dtype))
        action = xp.asarray(xp.around(action), np.int64) if spec.is_whole else action
        return action if spec.env_shape is None else xp.reshape(action, [-1, *spec.env_shape])
    if isinstance(spec, DiscreteActions):
        if spec.choices is None:
            return action + spec.start
        return to_env(spec.choices, xp.take(spec.choices.combinations(), action, axis=0), xp)
    return xp.reshape(action + np.array(spec.start, np.int32), [-1, *spec.env_shape])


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
