"""For an exported policy: in TensorFlow, what `runner.envs` does between an environment and the agent."""

import dataclasses

import numpy as np
import tensorflow as tf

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


def read_observation(spec: EnvSpec, observation: nest.Nest) -> nest.Nest:
    specs, leaves = nest.leaves(spec.observation, "observation"), nest.leaves(observation, "observation")
    for name, (_, _, axes, start) in _layouts(spec).items():
        if axes:
            transposed = tf.transpose(leaves[name], [0, *(axis + 1 for axis in axes)])
            leaves[name] = tf.reshape(transposed, [-1, *specs[name].shape])
        if np.any(start):
            leaves[name] -= np.asarray(start, np.int32)
    return nest.from_leaves(spec.observation, leaves, "observation")


def mask_spec(spec: EnvSpec) -> ArraySpec:
    choices = getattr(spec.actions, "choices", None)
    return ArraySpec((choices.mask_size,), "bool") if choices else spec.mask


def read_mask(spec: EnvSpec, mask: tf.Tensor) -> tf.Tensor:
    if choices := getattr(spec.actions, "choices", None):
        return tf.reduce_all(tf.gather(mask, choices.combinations() + choices.offsets, axis=1), axis=2)
    return mask


def to_env(spec: Actions, action: tf.Tensor) -> tf.Tensor:
    action = tf.cast(action, spec.dtype)
    if isinstance(spec, ContinuousActions):
        action = tf.clip_by_value(action, spec.low, spec.high)
        action = tf.cast(tf.round(action), tf.int64) if spec.is_whole else action
        return action if spec.env_shape is None else tf.reshape(action, [-1, *spec.env_shape])
    if isinstance(spec, DiscreteActions):
        if spec.choices is None:
            return action + spec.start
        return to_env(spec.choices, tf.gather(spec.choices.combinations(), action))
    return tf.reshape(action + np.array(spec.start, np.int32), [-1, *spec.env_shape])
