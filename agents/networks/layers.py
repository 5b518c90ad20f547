"""Layers as plain variables and TensorFlow ops."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from agents.kfac.blocks import Block, ConvBlock, DenseBlock, Trace
from agents.networks.initializers import Initializer, fan_in
from runner import require

_EPSILON = 1e-5


class Layer:
    """Holds variables by dotted name, and the K-FAC blocks that cover them, including those of its sublayers."""

    def __init__(self) -> None:
        self.variables: dict[str, tf.Variable] = {}
        self.blocks: list[Block] = []

    def add_variable(self, name: str, initial: np.ndarray) -> tf.Variable:
        self.variables[name] = tf.Variable(initial.astype(np.float32))
        return self.variables[name]

    def add_block(self, block: Block) -> Block:
        self.blocks.append(block)
        return block

    def add_layer(self, name: str, layer: "Layer") -> None:
        self.variables |= {f"{name}.{inner}": variable for inner, variable in layer.variables.items()}
        self.blocks += layer.blocks

    def copy_from(self, other: "Layer") -> None:
        for name, variable in self.variables.items():
            variable.assign(other.variables[name], read_value=False)


class _Affine(Layer):
    def __init__(self, kernel_shape: tuple[int, ...], rng: np.random.Generator, init: Initializer) -> None:
        super().__init__()
        kernel, bias = init(kernel_shape, rng)
        self.kernel = self.add_variable("kernel", kernel)
        self.bias = self.add_variable("bias", bias)
        self.norm: tuple[tf.Variable, tf.Variable] | None = None

    def add_layer_norm(self) -> None:
        """Then `activate` first standardizes the outputs at each place (Ba et al., 2016)."""
        self.norm = (
            self.add_variable("gain", np.ones(self.bias.shape)),
            self.add_variable("shift", np.zeros(self.bias.shape)),
        )

    def activate(self, outputs: tf.Tensor) -> tf.Tensor:
        if self.norm:
            gain, shift = (tf.cast(each, outputs.dtype) for each in self.norm)
            outputs = tf.nn.bias_add(standardize(outputs) * gain, shift)
        return tf.nn.relu(outputs)


class Conv(_Affine):
    def __init__(
        self,
        channels: int,
        filters: int,
        size: int,
        stride: int,
        padding: str,
        rng: np.random.Generator,
        init: Initializer = fan_in,
    ) -> None:
        super().__init__((size, size, channels, filters), rng, init)
        self.size, self.stride, self.padding = size, stride, padding
        self._block = self.add_block(ConvBlock(self.kernel, self.bias, stride, padding))

    def __call__(self, images: tf.Tensor, trace: Trace | None = None, scale: float = 1.0) -> tf.Tensor:
        """Convolves `scale * images` in the images' dtype. The scale is applied to the kernel, which is smaller."""
        kernel = tf.cast(self.kernel if scale == 1 else self.kernel * scale, images.dtype)
        products = tf.nn.conv2d(images, kernel, self.stride, self.padding)
        outputs = tf.nn.bias_add(products, tf.cast(self.bias, images.dtype))
        if trace:
            trace.record(self._block, images if scale == 1 else images * scale, outputs)
        return outputs


class Dense(_Affine):
    """A dense layer. With `noise_scale`, it is the noisy layer with factorized noise of Fortunato et al. (2018)."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        rng: np.random.Generator,
        noise_scale: float | None = None,
        init: Initializer = fan_in,
    ) -> None:
        super().__init__((inputs, outputs), rng, init)
        self._block = self.add_block(DenseBlock(self.kernel, self.bias))
        self.noise_size = 0
        if noise_scale is not None:
            self.noise_size = inputs + outputs
            sigma = noise_scale / math.sqrt(inputs)
            self.kernel_sigma = self.add_variable("kernel_sigma", np.full((inputs, outputs), sigma))
            self.bias_sigma = self.add_variable("bias_sigma", np.full(outputs, sigma))

    def __call__(self, inputs: tf.Tensor, noise: tf.Tensor | None = None, trace: Trace | None = None) -> tf.Tensor:
        """`noise` is `noise_size` standard normal numbers, shared by the batch. None gives the mean output."""
        outputs = tf.nn.bias_add(tf.matmul(inputs, self.kernel), self.bias)
        if trace:
            trace.record(self._block, inputs, outputs)
        if noise is None:
            return outputs
        noise_in, noise_out = self._factors(noise)
        # Equal to perturbing the kernel by an outer product, without ever building that matrix.
        return outputs + (tf.matmul(inputs * noise_in, self.kernel_sigma) + self.bias_sigma) * noise_out

    def perturbed(self, noise: tf.Tensor | None) -> Callable[[tf.Tensor], tf.Tensor]:
        """The layer as a function, with this noise applied.

        Building the noisy kernel halves the matrix products, which is faster for a few dozen rows or more.
        """
        if noise is None:
            return self
        noise_in, noise_out = self._factors(noise)
        kernel = self.kernel + self.kernel_sigma * tf.matmul(noise_in[:, None], noise_out[None])
        bias = self.bias + self.bias_sigma * noise_out
        return lambda inputs: tf.nn.bias_add(tf.matmul(inputs, kernel), bias)

    def _factors(self, noise: tf.Tensor) -> list[tf.Tensor]:
        return tf.split(tf.sign(noise) * tf.sqrt(tf.abs(noise)), list(self.kernel.shape))


def add_dense_layers(
    owner: Layer,
    widths: Sequence[int],
    rng: np.random.Generator,
    init: Initializer,
    noise_scale: float | None = None,
    *,
    layer_norm: bool = False,
) -> list[Dense]:
    """Adds to `owner` a dense layer from each width to the next, named dense0, dense1 and so on."""
    layers = [Dense(*shape, rng, noise_scale, init) for shape in itertools.pairwise(widths)]
    for index, layer in enumerate(layers):
        if layer_norm:
            layer.add_layer_norm()
        owner.add_layer(f"dense{index}", layer)
    return layers


def standardize(x: tf.Tensor) -> tf.Tensor:
    """Along the last axis."""
    centered = x - tf.reduce_mean(x, axis=-1, keepdims=True)
    # Not rsqrt, whose approximation differs between Intel and AMD.
    return centered / tf.sqrt(tf.reduce_mean(tf.square(centered), axis=-1, keepdims=True) + _EPSILON)


def require_widths(parameter: str, widths: Sequence[int]) -> None:
    require(all(width > 0 for width in widths), f"Each width in {parameter} must be above 0.")
