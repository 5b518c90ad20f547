"""From observations to action values."""

import functools
from collections.abc import Callable, Sequence

import gin
import numpy as np
import tensorflow as tf

from agents.networks.initializers import Initializer, fan_in, glorot, orthogonal, wide_fan_in
from agents.networks.layers import Dense, Layer, add_dense_layers, require_widths
from agents.networks.torso import Torso
from runner import nest, require

_INITIALIZERS = {"fan_in": fan_in, "wide_fan_in": wide_fan_in, "glorot": glorot, "orthogonal": orthogonal(2**0.5)}


class _Stream(Layer):
    """Dense layers with ReLU between them."""

    def __init__(
        self,
        widths: Sequence[int],
        rng: np.random.Generator,
        noise_scale: float | None,
        init: Initializer,
        layer_norm: bool,
    ) -> None:
        super().__init__()
        self._layers = add_dense_layers(self, widths[:-1], rng, init, noise_scale, layer_norm=layer_norm)
        self._layers.append(Dense(widths[-2], widths[-1], rng, noise_scale, init))
        self.add_layer("output", self._layers[-1])

    def with_noise(self, seed: tf.Tensor | None, *, many_rows: bool) -> Callable[[tf.Tensor], tf.Tensor]:
        sizes = [layer.noise_size for layer in self._layers]
        noises = [None] * len(sizes)
        if seed is not None and any(sizes):
            noises = tf.split(tf.random.stateless_normal([sum(sizes)], seed), sizes)
        *hidden, output = (
            layer.perturbed(noise) if many_rows else functools.partial(layer, noise=noise)
            for layer, noise in zip(self._layers, noises, strict=True)
        )

        def apply(x: tf.Tensor) -> tf.Tensor:
            for layer, affine in zip(self._layers, hidden, strict=False):
                x = layer.activate(affine(x))
            return output(x)

        return apply


@gin.configurable(module="agents", allowlist=["hidden", "noise_scale", "initializer"])
class QNetwork(Layer):
    """A torso, then one stream of `hidden` layers, or the two of Wang et al. (2016) if dueling."""

    def __init__(
        self,
        observation: nest.Nest,
        actions: int,
        outputs_per_action: int,
        rng: np.random.Generator,
        *,
        dueling: bool,
        noisy: bool,
        layer_norm: bool = False,
        subtracts_background: bool = False,
        hidden: tuple[int, ...] = (512,),
        noise_scale: float = 0.1,
        initializer: str = "fan_in",
    ) -> None:
        super().__init__()
        require_widths("QNetwork.hidden", hidden)
        require(
            initializer in _INITIALIZERS,
            f"QNetwork.initializer must be one of {', '.join(map(repr, _INITIALIZERS))}, not {initializer!r}.",
        )
        init = _INITIALIZERS[initializer]
        self._output_shape = [-1, actions, outputs_per_action]
        self.torso = Torso(
            observation, rng, init=init, layer_norm=layer_norm, subtracts_background=subtracts_background
        )
        self.add_layer("torso", self.torso)

        def stream(name: str, outputs: int) -> _Stream:
            built = _Stream((self.torso.width, *hidden, outputs), rng, noise_scale if noisy else None, init, layer_norm)
            self.add_layer(name, built)
            return built

        self._action_stream = stream("action", actions * outputs_per_action)
        self._value_stream = stream("value", outputs_per_action) if dueling else None
        self.per_action = [name for name in self.variables if name.startswith("action.output.")]

    def __call__(self, observation: nest.Nest, noise_seed: tf.Tensor | None = None) -> tf.Tensor:
        """Returns [batch, actions, outputs per action]. Without a seed, noisy layers give their mean."""
        return self.with_noise(noise_seed, many_rows=False)(observation)

    def with_noise(self, seed: tf.Tensor | None, *, many_rows: bool = True) -> Callable[[nest.Nest], tf.Tensor]:
        """The network under one draw of its noise. `many_rows` changes only which way is taken to the same sum."""
        action_stream = self._action_stream.with_noise(seed, many_rows=many_rows)
        value_stream = None
        if self._value_stream is not None:
            value_seed = None if seed is None else seed + tf.constant([1, 0])
            value_stream = self._value_stream.with_noise(value_seed, many_rows=many_rows)

        def apply(observation: nest.Nest) -> tf.Tensor:
            features = self.torso(observation, skip_repeats=many_rows)
            outputs = tf.reshape(action_stream(features), self._output_shape)
            if value_stream is None:
                return outputs
            return value_stream(features)[:, None, :] + outputs - tf.reduce_mean(outputs, axis=1, keepdims=True)

        return apply
