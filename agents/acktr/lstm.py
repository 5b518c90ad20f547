"""The LSTM, plain or with the layer normalization of Ba et al. (2016)."""

import numpy as np
import tensorflow as tf

from agents.kfac.blocks import DenseBlock, Trace, VectorBlock
from agents.networks.initializers import orthonormal
from agents.networks.layers import Layer, standardize
from runner import nest


class LSTM(Layer):
    """The gates are input, forget, output and candidate, in this order.

    With `layer_norm`, the input product, the recurrent product and the cell are each standardized and scaled by a gain.
    The gates' single bias replaces the shifts of both products, and the cell is carried on unnormalized.
    """

    def __init__(self, inputs: int, size: int, rng: np.random.Generator, *, layer_norm: bool) -> None:
        super().__init__()
        self._size, self._layer_norm = size, layer_norm
        initial = {
            "input_kernel": orthonormal((inputs, 4 * size), rng),
            "recurrent_kernel": orthonormal((size, 4 * size), rng),
            # The forget gate starts mostly open, or the cell would forget an input before any gradient could reach it.
            "bias": np.repeat([0, 1, 0, 0], size),
        }
        if layer_norm:
            initial |= {"input_gain": np.ones(4 * size), "recurrent_gain": np.ones(4 * size)}
            initial |= {"cell_gain": np.ones(size), "cell_shift": np.zeros(size)}
        own = {name: self.add_variable(name, value) for name, value in initial.items()}
        if layer_norm:
            blocks = {name: (DenseBlock if "kernel" in name else VectorBlock)(own[name]) for name in own}
        else:
            blocks = {
                "input_kernel": DenseBlock(own["input_kernel"], own["bias"]),
                "recurrent_kernel": DenseBlock(own["recurrent_kernel"]),
            }
        self._blocks = {name: self.add_block(block) for name, block in blocks.items()}

    def initial_carry(self, rows: int) -> nest.Nest:
        return {name: np.zeros((rows, self._size), np.float32) for name in ("hidden", "cell")}

    def __call__(
        self, inputs: tf.Tensor, carry: nest.Nest, first: tf.Tensor | None = None, trace: Trace | None = None
    ) -> tuple[tf.Tensor, nest.Nest]:
        """Returns an output for each row of `inputs`, and the last carry.

        Args:
            inputs: [time * streams, features], time-major.
            first: [time, streams], true where the carry is to be zeroed before the step. None for one step.
        """
        product = inputs @ self.variables["input_kernel"]
        standard = standardize(product) if self._layer_norm else None
        drive = (product if standard is None else standard * self.variables["input_gain"]) + self.variables["bias"]
        if first is None:
            last = self._step(carry, {"drive": drive})
            return last["hidden"], {name: last[name] for name in carry}

        time, streams = first.shape
        given = {"drive": tf.reshape(drive, [time, streams, -1]), "keep": 1 - tf.cast(first, tf.float32)[:, :, None]}
        if trace:
            given["product_probe"] = trace.probe([time, streams, 4 * self._size])
            given["cell_probe"] = trace.probe([time, streams, self._size])
        steps = self._unroll(carry, given, with_inner=trace is not None)
        if trace:
            uses = {
                "input_kernel": (inputs, product),
                "recurrent_kernel": (steps["previous"], given["product_probe"]),
                "bias": (1.0, drive),
                "input_gain": (standard, drive),
                "recurrent_gain": (steps["product"], given["drive"]),
                "cell_gain": (steps["standard_cell"], given["cell_probe"]),
                "cell_shift": (1.0, given["cell_probe"]),
            }
            for name, block in self._blocks.items():
                trace.record(block, *uses[name])
        return tf.reshape(steps["hidden"], [-1, self._size]), {name: steps[name][-1] for name in carry}

    def _unroll(self, carry: nest.Nest, given: dict[str, tf.Tensor], *, with_inner: bool) -> dict[str, tf.Tensor]:
        """Runs the steps in a graph loop, so that long rollouts compile as fast as short ones."""
        start = dict(carry)
        if with_inner:
            start |= {"previous": carry["hidden"], "standard_cell": carry["cell"], "product": given["drive"][0]}

        def step(before: dict[str, tf.Tensor], now: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
            after = self._step({name: before[name] * now["keep"] for name in carry}, now)
            return {name: after[name] for name in start}

        return tf.scan(step, given, start, parallel_iterations=1)

    def _step(self, carry: nest.Nest, now: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """The next carry, and the intermediate values that the K-FAC blocks take as their inputs."""
        product = carry["hidden"] @ self.variables["recurrent_kernel"] + now.get("product_probe", 0.0)
        if self._layer_norm:
            product = standardize(product)
        gates = now["drive"] + (product * self.variables["recurrent_gain"] if self._layer_norm else product)
        input_gate, forget_gate, output_gate, candidate = tf.split(gates, 4, axis=1)
        shown = standard = cell = tf.sigmoid(forget_gate) * carry["cell"] + tf.sigmoid(input_gate) * tf.tanh(candidate)
        if self._layer_norm:
            standard = standardize(cell)
            shown = standard * self.variables["cell_gain"] + self.variables["cell_shift"] + now.get("cell_probe", 0.0)
        hidden = tf.sigmoid(output_gate) * tf.tanh(shown)
        return {
            "hidden": hidden,
            "cell": cell,
            "previous": carry["hidden"],
            "product": product,
            "standard_cell": standard,
        }
