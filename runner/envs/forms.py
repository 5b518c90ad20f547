"""Translates observations, actions and masks between an environment's forms and the agent's.

Training, a loaded policy and a SavedModel all use it, so `xp` is NumPy or TensorFlow's version of it.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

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
from runner.system.errors import UsageError, require
from runner.system.text import counted

_MAX_COMBINATIONS = 1024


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
    leaves = {name: array_to_agent(leaves[name], layout, specs[name], xp) for name, layout in _layouts(spec).items()}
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


def array_to_agent(batch: Any, layout: Layout, spec: ArraySpec, xp: Any = np) -> Any:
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


def spaces_of(env: Any) -> tuple[Any, Any]:
    """Those of the observations and the actions. Of a batch, those of one copy."""
    if isinstance(env, VectorEnv):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


def action_spec(env: Any, *, enumerates: bool) -> Actions:
    """With `enumerates`, several choices at once become one choice among their combinations."""
    _, space = spaces_of(env)
    match space:
        case spaces.Discrete():
            meanings = _meanings(env)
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


def _meanings(env: Any) -> tuple[str, ...]:
    name = "get_action_meanings"
    if isinstance(env, VectorEnv):
        method = getattr(env.unwrapped, name, None)
    else:
        method = env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
    return tuple(map(str, method())) if method else ()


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
    """For a Gymnasium environment, whose space may have bounds that 32 bits cannot hold."""

    def __init__(self, spec: Actions, space: Any) -> None:
        super().__init__(spec, bits=64)
        self._space = space
        self._first_action = self._own.start if isinstance(self._own, DiscreteActions) else None

    def one_to_env(self, action: np.ndarray) -> Any:
        if self._first_action is not None:
            return int(action) + self._first_action
        # The empty index makes a plain number of an array without axes.
        return self.to_env(action).reshape(self._space.shape).astype(self._space.dtype)[()]

    def each_to_env(self, actions: np.ndarray) -> Any:
        """What `one_to_env` gives for each."""
        if self._first_action is None:
            return self.all_to_env(actions)
        return (actions + self._first_action if self._first_action else actions).tolist()

    def all_to_env(self, actions: np.ndarray) -> np.ndarray:
        return self.to_env(actions).reshape(len(actions), *self._space.shape).astype(self._space.dtype)


def random_actions(spec: Actions, mask: np.ndarray, rng: np.random.RandomState) -> np.ndarray:
    """A legal action for each row of `mask`."""
    if isinstance(spec, ContinuousActions):
        return rng.uniform(-1, 1, (len(mask), *spec.shape))
    return best_actions(spec, np.where(mask, rng.random_sample(mask.shape), -1))


def best_actions(spec: Actions, scores: np.ndarray) -> np.ndarray:
    """For each row of `scores`, which has the shape of a mask, the first discrete action with the highest."""
    if isinstance(spec, MultiDiscreteActions):
        return np.stack([part.argmax(axis=1) for part in np.split(scores, spec.offsets[1:], axis=1)], axis=1)
    return scores.argmax(axis=1)
