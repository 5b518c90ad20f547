"""Layers as plain variables and TensorFlow ops. Initial weights come from NumPy, the same on every device."""

import math

import numpy as np
import tensorflow as tf


class Layer:
    """Holds variables by dotted name, its sublayers' included."""

    def __init__(self) -> None:
        self.variables: dict[str, tf.Variable] = {}

    def add_variable(self, name: str, initial: np.ndarray) -> tf.Variable:
        self.variables[name] = tf.Variable(initial.astype(np.float32))
        return self.variables[name]

    def add_layer(self, name: str, layer: "Layer") -> None:
        self.variables |= {f"{name}.{inner}": variable for inner, variable in layer.variables.items()}

    def copy_from(self, other: "Layer") -> None:
        for name, variable in self.variables.items():
            variable.assign(other.variables[name], read_value=False)


class _Affine(Layer):
    def __init__(self, kernel_shape: tuple[int, ...], rng: np.random.Generator) -> None:
        super().__init__()
        bound = 1 / math.sqrt(math.prod(kernel_shape[:-1]))
        self.kernel = self.add_variable("kernel", rng.uniform(-bound, bound, kernel_shape))
        self.bias = self.add_variable("bias", rng.uniform(-bound, bound, kernel_shape[-1]))


class Conv(_Affine):
    def __init__(
        self, channels: int, filters: int, size: int, stride: int, padding: str, rng: np.random.Generator
    ) -> None:
        super().__init__((size, size, channels, filters), rng)
        self._stride, self._padding = stride, padding

    def __call__(self, images: tf.Tensor) -> tf.Tensor:
        return tf.nn.bias_add(tf.nn.conv2d(images, self.kernel, self._stride, self._padding), self.bias)


class Dense(_Affine):
    """With `noise_scale`, the noisy layer with factorized noise of Fortunato et al. (2018)."""

    def __init__(self, inputs: int, outputs: int, rng: np.random.Generator, noise_scale: float | None = None) -> None:
        super().__init__((inputs, outputs), rng)
        self.noise_size = 0
        if noise_scale is not None:
            self.noise_size = inputs + outputs
            sigma = noise_scale / math.sqrt(inputs)
            self.kernel_sigma = self.add_variable("kernel_sigma", np.full((inputs, outputs), sigma))
            self.bias_sigma = self.add_variable("bias_sigma", np.full(outputs, sigma))

    def __call__(self, inputs: tf.Tensor, noise: tf.Tensor | None = None) -> tf.Tensor:
        """`noise` is `noise_size` standard normal numbers, shared by the batch. None gives the mean output."""
        outputs = tf.nn.bias_add(tf.matmul(inputs, self.kernel), self.bias)
        if noise is None:
            return outputs
        noise_in, noise_out = tf.split(tf.sign(noise) * tf.sqrt(tf.abs(noise)), list(self.kernel.shape))
        # Equal to perturbing the kernel by an outer product, without ever building that matrix.
        return outputs + (tf.matmul(inputs * noise_in, self.kernel_sigma) + self.bias_sigma) * noise_out
