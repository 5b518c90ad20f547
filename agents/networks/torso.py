"""From observations to features."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import gin
import numpy as np
import tensorflow as tf

from agents import device_plan
from agents.kfac.blocks import Trace
from agents.networks import distinct_patches
from agents.networks.initializers import Initializer, fan_in
from agents.networks.layers import Conv, Layer, add_dense_layers, require_widths
from runner import ArraySpec, UsageError, nest, require

# A batch of images is convolved in pieces, to use several cores. These numbers are fixed, as they affect rounding.
_MAX_PIECES = 8
LEAST_BATCH_ROWS = 16
_LEAST_TABLE_ROWS = 160  # More rows have more repeats.
BACKGROUND = ".background"  # Ends the name of each such variable.
_NATURE_CONVOLUTIONS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))


@gin.configurable(module="agents", denylist=["observation", "rng", "init", "layer_norm", "subtracts_background"])
class Torso(Layer):
    """Convolves images, one-hots categories, flattens the rest, joins it all and applies `hidden` layers.

    Args:
        convolutions: The filters, kernel size and stride of each layer. The default is that of Mnih et al. (2015).
            An image that is too small for the default is flattened. Any other convolutions must fit the image.
        input_range: If set, the lowest and highest value of each element of a vector, which are mapped to -1 and 1.
        bfloat16: Convolves batches of 16 rows or more in bfloat16. The weights stay in float32.

    Attributes:
        backgrounds: With `subtracts_background`, a variable for each image, which its owner sets and does not train.
            The features of that picture are subtracted from those of each image, so only what differs from it is left.
    """

    def __init__(
        self,
        observation: nest.Nest,
        rng: np.random.Generator,
        convolutions: tuple[tuple[int, ...], ...] = _NATURE_CONVOLUTIONS,
        padding: str = "VALID",
        hidden: tuple[int, ...] = (),
        input_range: tuple[tuple[float, ...], ...] | None = None,
        init: Initializer = fan_in,
        bfloat16: bool = False,
        layer_norm: bool = False,
        subtracts_background: bool = False,
    ) -> None:
        super().__init__()
        self._bfloat16, self._layer_norm = bfloat16, layer_norm
        require(padding in ("VALID", "SAME"), f"Torso.padding must be 'VALID' or 'SAME', not {padding!r}.")
        require(
            all(len(each) == 3 and min(each) > 0 for each in convolutions),
            "Torso.convolutions must list (filters, kernel size, stride), each above 0.",
        )
        require_widths("Torso.hidden", hidden)
        self._specs: dict[str, ArraySpec] = nest.leaves(observation, "observation")
        self._input_range = None if input_range is None else _checked_range(input_range, observation)
        self._convolutions: dict[str, list[Conv]] = {name: [] for name in self._specs}
        fitting = [name for name, spec in self._specs.items() if _fits(spec, convolutions, padding)]
        self._has_custom_convolutions = tuple(map(tuple, convolutions)) not in ((), _NATURE_CONVOLUTIONS)
        if self._has_custom_convolutions:
            _require_convolved(self._specs, fitting)
        self._has_convolutions = bool(convolutions)
        joined = 0
        for name, spec in self._specs.items():
            if name in fitting:
                joined += self._add_convolutions(name, convolutions, padding, rng, init)
            else:
                joined += math.prod(spec.shape) * (spec.categories or 1)
        self.backgrounds = {
            name: self.add_variable(name + BACKGROUND, np.zeros(self._specs[name].shape))
            for name in (fitting if subtracts_background and convolutions else ())
        }

        widths = (joined, *hidden)
        self._dense = add_dense_layers(self, widths, rng, init, layer_norm=layer_norm)
        self.width = widths[-1]
        self.is_convolutional = any(self._convolutions.values())

    def describe(self) -> str:
        """Says whether each array that could be an image is convolved or flattened."""
        if self._has_custom_convolutions and not self.is_convolutional:
            return "Torso.convolutions has no effect, as there is no image."
        why = ", as it is too small for Torso.convolutions" if self._has_convolutions else ""
        return " ".join(
            f"The {name} is convolved." if self._convolutions[name] else f"The {name} is flattened{why}."
            for name, spec in self._specs.items()
            if spec.image_shape
        )

    def _add_convolutions(
        self,
        name: str,
        convolutions: Sequence[Sequence[int]],
        padding: str,
        rng: np.random.Generator,
        init: Initializer,
    ) -> int:
        """Adds the convolutions for one image, and returns their number of output features."""
        *sides, channels = self._specs[name].image_shape or ()
        for index, (filters, size, stride) in enumerate(convolutions):
            sides = _sides_after(sides, size, stride, padding)
            self._convolutions[name].append(Conv(channels, filters, size, stride, padding, rng, init))
            if self._layer_norm:
                self._convolutions[name][-1].add_layer_norm()
            self.add_layer(f"{name}.conv{index}", self._convolutions[name][-1])
            channels = filters
        return math.prod(sides) * channels

    def __call__(self, observation: nest.Nest, trace: Trace | None = None, *, skip_repeats: bool = False) -> tf.Tensor:
        """With `skip_repeats`, a CPU convolves each distinct patch of a batch only once. XLA cannot compile that."""
        parts = []
        for name, x in nest.leaves(observation, "observation").items():
            if name in self.backgrounds:
                background = tf.cast(self.backgrounds[name], x.dtype)[None]
                x = self._convolve(name, tf.concat([x, background], axis=0), trace, skip_repeats)
                x = x[:-1] - x[-1]
            elif self._convolutions[name]:
                x = self._convolve(name, x, trace, skip_repeats)
            else:
                x = self._encode(self._specs[name], x)
            parts.append(tf.reshape(x, [-1, math.prod(x.shape[1:])]))
        features = tf.concat(parts, axis=1)
        for layer in self._dense:
            features = layer.activate(layer(features, trace=trace))
        return features

    def _encode(self, spec: ArraySpec, x: tf.Tensor) -> tf.Tensor:
        x = tf.one_hot(x, spec.categories) if spec.categories else tf.cast(x, tf.float32)
        if spec.dtype == "uint8":
            x *= 1 / 255
        if self._input_range is not None:
            low, high = self._input_range
            x = 2 * (x - low) / (high - low) - 1
        return x

    def _convolve(self, name: str, images: tf.Tensor, trace: Trace | None, skip_repeats: bool) -> tf.Tensor:
        spec, rows = self._specs[name], images.shape[0] or 0
        if len(spec.shape) == 2:
            height, width, frames = spec.image_shape or ()
            # With two axes, stacked frames lie side by side along the width. Each becomes a channel.
            images = tf.transpose(tf.reshape(images, [-1, height, frames, width]), [0, 1, 3, 2])
        first_scale = 1 / 255 if spec.dtype == "uint8" else 1
        layers, is_batch = self._convolutions[name], rows >= LEAST_BATCH_ROWS and not trace
        dtype = tf.bfloat16 if self._bfloat16 and is_batch else tf.float32

        def convolve(pixels: tf.Tensor) -> tf.Tensor:
            x = tf.cast(pixels, dtype)
            for index, convolution in enumerate(layers):
                x = convolution.activate(convolution(x, trace, scale=1 if index else first_scale))
            return tf.cast(x, tf.float32)

        def densely(pixels: tf.Tensor) -> tf.Tensor:
            return _in_pieces(convolve, pixels, LEAST_BATCH_ROWS)

        def with_tables(pixels: tf.Tensor) -> tf.Tensor:
            return distinct_patches.convolve(pixels, layers, first_scale, densely)

        if not is_batch or device_plan.is_for_gpu():
            return convolve(images)
        if skip_repeats and spec.dtype == "uint8" and dtype == tf.float32:
            return _in_pieces(with_tables, images, _LEAST_TABLE_ROWS)
        return densely(images)


def _in_pieces(function: Callable[[tf.Tensor], tf.Tensor], images: tf.Tensor, least_rows: int) -> tf.Tensor:
    rows = images.shape[0]
    pieces = min(_MAX_PIECES, rows // least_rows)
    if pieces < 2:
        return function(images)
    cuts = itertools.pairwise(rows * index // pieces for index in range(pieces + 1))
    return tf.concat([function(images[start:stop]) for start, stop in cuts], axis=0)


def _sides_after(sides: Sequence[int], size: int, stride: int, padding: str) -> list[int]:
    return [math.ceil((side - size + 1 if padding == "VALID" else side) / stride) for side in sides]


def _fits(spec: ArraySpec, convolutions: Sequence[Sequence[int]], padding: str) -> bool:
    sides = list(spec.image_shape or (0, 0))[:2]
    for _, size, stride in convolutions:
        sides = _sides_after(sides, size, stride, padding) if min(sides) > 0 else sides
    return min(sides) > 0


def _require_convolved(specs: Mapping[str, ArraySpec], fitting: Sequence[str]) -> None:
    """Raises UsageError if convolutions that the user has bound would skip an array of two or more axes.

    Such an array may be flattened only if it is marked `is_flat`, or if it is not an image and another array is
    convolved.
    """
    for name, spec in specs.items():
        if name in fitting or len(spec.shape) < 2 or spec.is_flat or (fitting and not spec.is_image):
            continue
        if spec.image_shape:
            raise UsageError(
                f"The {name}, an image of {spec.image_shape} (height, width, channels), is too small for "
                "Torso.convolutions. Bind smaller ones, or () to flatten it."
            )
        raise UsageError(
            f"Torso.convolutions cannot be applied to the {name}, {spec}. Make it a Box of two or three axes "
            "with Environment.wrappers, or bind Torso.convolutions = () to flatten it."
        )


def _checked_range(bounds: Sequence[Sequence[float]], observation: nest.Nest) -> np.ndarray:
    is_vector = isinstance(observation, ArraySpec) and observation.dtype == "float32" and len(observation.shape) == 1
    require(
        is_vector
        and [len(each) for each in bounds] == [observation.shape[0]] * 2
        and all(low < high for low, high in zip(*bounds, strict=True)),
        f"Torso.input_range must be (lows, highs), with a low below its high for each element of {observation}.",
    )
    return np.array(bounds, np.float32)
