"""From observations to features."""

import itertools
import math
from collections.abc import Sequence

import gin
import numpy as np
import tensorflow as tf

from agents.initializers import Initializer, fan_in
from agents.kfac.blocks import Trace
from agents.layers import Conv, Layer, add_dense_layers, require_widths
from runner import nest
from runner.errors import require
from runner.specs import ArraySpec

# A batch of images is convolved in pieces, which cores can share. The numbers are fixed, as they change bits.
_MAX_PIECES = 8
_LEAST_PIECE_ROWS = 16


@gin.configurable(module="agents", denylist=["observation", "rng", "init"])
class Torso(Layer):
    """Convolves images, one-hots categories, flattens the rest, joins it all and applies `hidden` layers.

    Args:
        convolutions: Filters, kernel size and stride of each. The default is that of Mnih et al. (2015).
        input_range: If set, the lowest and highest value of each element of a vector, which are mapped to -1 and 1.
        bfloat16: Convolves batches of 16 rows or more in bfloat16. The weights stay in float32.
    """

    def __init__(
        self,
        observation: nest.Nest,
        rng: np.random.Generator,
        convolutions: tuple[tuple[int, ...], ...] = ((32, 8, 4), (64, 4, 2), (64, 3, 1)),
        padding: str = "VALID",
        hidden: tuple[int, ...] = (),
        input_range: tuple[tuple[float, ...], ...] | None = None,
        init: Initializer = fan_in,
        bfloat16: bool = False,
    ) -> None:
        super().__init__()
        self._bfloat16 = bfloat16
        require(padding in ("VALID", "SAME"), f"Torso.padding must be 'VALID' or 'SAME', not {padding!r}.")
        require(
            all(len(each) == 3 and min(each) > 0 for each in convolutions),
            "Torso.convolutions must list (filters, kernel size, stride), each above 0.",
        )
        require_widths("Torso.hidden", hidden)
        self._specs: dict[str, ArraySpec] = nest.leaves(observation, "observation")
        self._input_range = None if input_range is None else _checked_range(input_range, observation)
        self._convolutions: dict[str, list[Conv]] = {name: [] for name in self._specs}
        joined = 0
        for name, spec in self._specs.items():
            if spec.is_image:
                joined += self._add_convolutions(name, convolutions, padding, rng, init)
            else:
                joined += math.prod(spec.shape) * (spec.categories or 1)

        widths = (joined, *hidden)
        self._dense = add_dense_layers(self, widths, rng, init)
        self.width = widths[-1]
        self.is_convolutional = any(self._convolutions.values())

    def _add_convolutions(
        self,
        name: str,
        convolutions: Sequence[Sequence[int]],
        padding: str,
        rng: np.random.Generator,
        init: Initializer,
    ) -> int:
        """Returns the number of outputs."""
        *sides, channels = self._specs[name].shape
        for index, (filters, size, stride) in enumerate(convolutions):
            sides = [math.ceil((side - (size - 1) * (padding == "VALID")) / stride) for side in sides]
            require(
                min(sides) > 0,
                f"The image {self._specs[name]} (height, width, channels) is too small for Torso.convolutions. "
                "Bind smaller ones, or () to flatten it.",
            )
            self._convolutions[name].append(Conv(channels, filters, size, stride, padding, rng, init))
            self.add_layer(f"{name}.conv{index}", self._convolutions[name][-1])
            channels = filters
        return math.prod(sides) * channels

    def __call__(self, observation: nest.Nest, trace: Trace | None = None) -> tf.Tensor:
        parts = []
        for name, x in nest.leaves(observation, "observation").items():
            x = self._convolve(name, x, trace) if self._convolutions[name] else self._encode(self._specs[name], x)
            parts.append(tf.reshape(x, [-1, math.prod(x.shape[1:])]))
        features = tf.concat(parts, axis=1)
        for layer in self._dense:
            features = tf.nn.relu(layer(features, trace=trace))
        return features

    def _encode(self, spec: ArraySpec, x: tf.Tensor) -> tf.Tensor:
        x = tf.one_hot(x, spec.categories) if spec.categories else tf.cast(x, tf.float32)
        if spec.dtype == "uint8":
            x *= 1 / 255
        if self._input_range is not None:
            low, high = self._input_range
            x = 2 * (x - low) / (high - low) - 1
        return x

    def _convolve(self, name: str, images: tf.Tensor, trace: Trace | None) -> tf.Tensor:
        rows = images.shape[0] or 0
        pieces = 0 if trace else min(_MAX_PIECES, rows // _LEAST_PIECE_ROWS)
        dtype = tf.bfloat16 if self._bfloat16 and pieces else tf.float32

        def convolve(pixels: tf.Tensor) -> tf.Tensor:
            x = tf.cast(pixels, dtype)
            for index, convolution in enumerate(self._convolutions[name]):
                x = tf.nn.relu(convolution(x, trace, scale=1 if index else 1 / 255))
            return tf.cast(x, tf.float32)

        if pieces < 2:
            return convolve(images)
        cuts = itertools.pairwise(rows * index // pieces for index in range(pieces + 1))
        return tf.concat([convolve(images[start:stop]) for start, stop in cuts], axis=0)


def _checked_range(bounds: Sequence[Sequence[float]], observation: nest.Nest) -> np.ndarray:
    is_vector = isinstance(observation, ArraySpec) and observation.dtype == "float32" and len(observation.shape) == 1
    require(
        is_vector
        and [len(each) for each in bounds] == [observation.shape[0]] * 2
        and all(low < high for low, high in zip(*bounds, strict=True)),
        f"Torso.input_range must be (lows, highs), with a low below its high for each element of {observation}.",
    )
    return np.array(bounds, np.float32)
