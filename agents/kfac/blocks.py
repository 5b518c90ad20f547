"""How layers declare their parts of the Fisher matrix.

A block treats its variables as one matrix of inputs by outputs, and approximates its Fisher matrix by the
Kronecker product of an input factor and an output factor. Blocks are independent of one another.
"""

import abc
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import tensorflow as tf

# Patches are subsampled: neighbouring ones are much alike, and using all would cost more than the gradient does.
MAX_PATCHES = 2048


class Block(abc.ABC):
    """The block of the Fisher matrix for `variables`, which share their last axis and are stacked along the others."""

    def __init__(self, *variables: tf.Variable | None) -> None:
        self.variables = [variable for variable in variables if variable is not None]
        self._heights = [math.prod(variable.shape[:-1]) for variable in self.variables]
        self.shape: tuple[int, int] = (sum(self._heights), self.variables[0].shape[-1])

    def join(self, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
        """Stacks one tensor for each variable into the block's matrix."""
        return tf.concat([_rows(tensor) for tensor in tensors], axis=0)

    def split(self, matrix: tf.Tensor) -> list[tf.Tensor]:
        parts = tf.split(matrix, self._heights)
        return [tf.reshape(part, variable.shape) for part, variable in zip(parts, self.variables, strict=True)]

    @abc.abstractmethod
    def factors(self, inputs: tf.Tensor, gradients: tf.Tensor, seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """One batch's input and output factor. `gradients` are those of the log-likelihood at the outputs."""


class DenseBlock(Block):
    """The block for `inputs @ kernel + bias`. The time steps of a recurrent layer count as independent rows."""

    def __init__(self, kernel: tf.Variable, bias: tf.Variable | None = None) -> None:
        super().__init__(kernel, bias)
        self._has_bias = bias is not None

    def factors(self, inputs: tf.Tensor, gradients: tf.Tensor, seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        rows = _rows(inputs)
        if self._has_bias:
            rows = tf.concat([rows, tf.ones_like(rows[:, :1])], axis=1)
        return _second_moment(rows), _second_moment(_rows(gradients))


class ConvBlock(DenseBlock):
    """A dense layer on each patch, with the positions taken as uncorrelated (Grosse and Martens, 2016)."""

    def __init__(self, kernel: tf.Variable, bias: tf.Variable | None, stride: int, padding: str) -> None:
        super().__init__(kernel, bias)
        self._size, self._stride, self._padding = kernel.shape[0], stride, padding

    def factors(self, inputs: tf.Tensor, gradients: tf.Tensor, seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        places = gradients.shape[1:3]
        input_factor, output_factor = super().factors(self._patches(inputs, places, seed), gradients, seed)
        return input_factor, output_factor * math.prod(places)

    def _patches(self, images: tf.Tensor, places: Sequence[int], seed: tf.Tensor) -> tf.Tensor:
        """Up to MAX_PATCHES rows, each ordered like the kernel: by row, column and channel."""
        if self._padding == "SAME":
            spans = [(count - 1) * self._stride + self._size for count in places]
            missing = [max(0, span - side) for span, side in zip(spans, images.shape[1:3], strict=True)]
            images = tf.pad(images, [(0, 0), *((each // 2, each - each // 2) for each in missing), (0, 0)])
        count, height, width, _ = images.shape
        pixels = np.arange(count * height * width, dtype=np.int32).reshape(count, height, width)
        corners = pixels[:, :: self._stride, :: self._stride][:, : places[0], : places[1]].ravel()
        if len(corners) > MAX_PATCHES:
            corners = tf.gather(corners, tf.random.stateless_uniform([MAX_PATCHES], seed, 0, len(corners), tf.int32))
        patches = tf.gather(_rows(images), corners[:, None] + pixels[0, : self._size, : self._size].ravel())
        return tf.reshape(patches, [corners.shape[0], -1])


class VectorBlock(Block):
    """The block for `inputs * vector`, such as a layer norm's gain or, with inputs of 1, its shift.

    One row's gradient is no larger than the vector, so this block is the full matrix and not a factorization.
    A diagonal approximation would ignore that many elements can change the policy in the same way.
    """

    def factors(self, inputs: tf.Tensor, gradients: tf.Tensor, seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.ones([1, 1]), _second_moment(_rows(inputs * gradients))


class KnownBlock(Block):
    """A vector whose Fisher matrix is known to be `information` times the identity. It is not traced."""

    def __init__(self, vector: tf.Variable, information: float) -> None:
        super().__init__(vector)
        self._information = information

    def factors(self, inputs: tf.Tensor, gradients: tf.Tensor, seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.ones([1, 1]), self._information * tf.eye(self.shape[1])


class Weights(dict[str, tf.Variable]):
    """Trainable variables by name, with the blocks that their layers declared. Only K-FAC reads the blocks."""

    def __init__(self, variables: Mapping[str, tf.Variable], blocks: Iterable[Block]) -> None:
        super().__init__(variables)
        self.blocks = list(blocks)


class Trace:
    """Notes each block's inputs and outputs during one forward pass under `tape`."""

    def __init__(self, tape: tf.GradientTape) -> None:
        self._tape = tape
        self._inputs: dict[Block, tf.Tensor] = {}
        self._outputs: dict[Block, tf.Tensor] = {}

    def record(self, block: Block, inputs: tf.Tensor, outputs: tf.Tensor) -> None:
        if block in self._inputs:
            raise ValueError("A block is recorded once in a pass. Stack all of its uses along a leading axis.")
        self._inputs[block], self._outputs[block] = inputs, outputs

    def probe(self, shape: Sequence[int]) -> tf.Tensor:
        """Zeros to add to the outputs inside a loop. They get the outputs' gradient, so record them instead."""
        zeros = tf.zeros(shape)
        self._tape.watch(zeros)
        return zeros

    def backpropagate(self, log_likelihood: tf.Tensor) -> dict[Block, tuple[tf.Tensor, tf.Tensor]]:
        """Each recorded block's inputs, and the gradients at its outputs."""
        gradients = self._tape.gradient(log_likelihood, list(self._outputs.values()), unconnected_gradients="zero")
        return dict(zip(self._inputs, zip(self._inputs.values(), gradients, strict=True), strict=True))


def _rows(tensor: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tensor, [-1, tensor.shape[-1]])


def _second_moment(rows: tf.Tensor) -> tf.Tensor:
    return tf.matmul(rows * (1 / rows.shape[0]), rows, transpose_a=True)
