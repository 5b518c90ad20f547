"""A policy as a TensorFlow graph that needs neither this project nor gin to run."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from runner.envs import forms
from runner.interface.agent import Policy
from runner.interface.specs import EnvSpec
from runner.system import nest
from runner.system.console import say

tnp = tf.experimental.numpy


class PolicyGraph(tf.Module):
    """It takes observations and masks, and gives actions, as the environment has them."""

    def __init__(self, policy: Policy, spec: EnvSpec) -> None:
        super().__init__()
        actions = forms.ActionForms(spec.actions, tnp)
        one_carry = nest.map_leaves(np.asarray, policy.initial_carry(1))

        def decide(observation: nest.Nest, mask: tf.Tensor, carry: nest.Nest, seed: tf.Tensor) -> dict[str, Any]:
            observation = forms.observations_to_agent(spec, observation, tnp)
            action, carry, diagnostics = policy(observation, actions.masks_to_agent(mask), carry, seed)
            action = actions.to_env(tnp.asarray(action, spec.actions.dtype))
            return {"action": action, "carry": carry, "diagnostics": dict(diagnostics)}

        def initial_carry(rows: tf.Tensor) -> nest.Nest:
            return nest.map_leaves(lambda leaf: tf.repeat(leaf, rows, axis=0), one_carry)

        def trace(rows: int | None) -> Any:
            def batch(leaf: Any) -> tf.TensorSpec:
                return tf.TensorSpec((rows, *leaf.shape), leaf.dtype)

            carry = nest.map_leaves(lambda leaf: batch(leaf[0]), one_carry)
            observation = nest.map_leaves(batch, forms.observation_spec(spec))
            inputs = (observation, batch(actions.mask_spec), carry, tf.TensorSpec([2], tf.int32))
            # Under XLA as in evaluation, since random draws and rounding differ without it.
            self.__call__ = tf.function(decide, input_signature=inputs, jit_compile=True, autograph=False)
            return self.__call__.get_concrete_function()

        try:
            traced = trace(None)
        except (TypeError, ValueError):
            say("This policy's code needs to know its batch size, so it will take one row at a time.")
            traced = trace(1)
        # Only those that it reads, which leaves out the noise scales of noisy layers.
        self.weights = list(traced.variables)
        self.initial_carry = tf.function(initial_carry, input_signature=[tf.TensorSpec([], tf.int32)], autograph=False)

    def save(self, folder: Path) -> None:
        try:
            tf.saved_model.save(self, str(folder.resolve()), signatures=self._serving_signature())
        except tf.errors.OpError as error:
            raise OSError(error) from None

    def inputs(self) -> dict[str, tf.TensorSpec]:
        """By the flat names of the serving signature."""
        return _flat(dict(zip(("observation", "mask", "carry", "seed"), self.__call__.input_signature, strict=True)))

    def _serving_signature(self) -> Any:
        def serve(*flat: tf.Tensor) -> dict[str, tf.Tensor]:
            return _flat(self.__call__(*tf.nest.pack_sequence_as(self.__call__.input_signature, flat)))

        named = [tf.TensorSpec.from_spec(spec, name) for name, spec in self.inputs().items()]
        return tf.function(serve, autograph=False).get_concrete_function(*named)


def _flat(nests: dict[str, nest.Nest]) -> dict[str, Any]:
    """In the order of `tf.nest.flatten`, under names that TensorFlow takes as they are."""
    leaves = [pair for root, each in nests.items() for pair in nest.leaves(each, root).items()]
    flat: dict[str, Any] = {}
    for dotted, leaf in leaves:
        name = re.sub(r"[^A-Za-z0-9]", "_", dotted)
        flat[f"{name}_{len(flat)}" if name in flat else name] = leaf
    return flat
