"""For a policy outside the runner: what `runner.envs` does between an environment and the agent.

`xp` is NumPy, or TensorFlow's version of it for a SavedModel.
"""

import dataclasses
from typing import Any

import numpy as np

from runner.interface.specs import Actions, ArraySpec, ContinuousActions, DiscreteActions, EnvSpec, Layout
from runner.system import nest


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
