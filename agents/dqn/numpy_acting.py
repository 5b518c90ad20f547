"""Runs a traced TensorFlow function in NumPy.

For the one row on which an agent acts, entering TensorFlow costs more than the arithmetic: several times more for
a small network, and a round trip besides on a GPU. Agents still describe their networks once, in TensorFlow.
scripts/bench_shortcuts.py measures what that gains.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from agents import device_plan
from runner import compiled

_Kernel: TypeAlias = Callable[..., Any]

# Beyond this many weights, fetching them from a GPU and multiplying on the host loses to the round trip.
_MAX_WEIGHTS_BESIDE_A_GPU = 500_000
# Skipping zeros pays in a layer with this many weights, if at most this share of its input is not zero.
_LEAST_SPARSE_WEIGHTS, _MAX_NONZERO = 500_000, 0.4
_ROWS_IN_CACHE = 256
_SLICE_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


class NumpyFunction:
    """Like `compiled`, for a function that returns one tensor and changes nothing.

    It keeps the values of the variables until `forget_variables`. Random numbers follow from their seed, but are not
    those that TensorFlow would draw. A function with an op that is not listed here is compiled after all.
    """

    def __init__(self, function: Callable[..., tf.Tensor]) -> None:
        self._function = function
        self._run: Callable[..., np.ndarray] | None = compiled(function) if tf.config.functions_run_eagerly() else None

    def __call__(self, *arguments: Any) -> np.ndarray:
        if self._run is None:
            try:
                self._run = _Program(_trace(self._function, arguments))
            except _UnsuitedError:
                self._run = compiled(self._function)
        return self._run(*arguments)

    def forget_variables(self) -> None:
        if isinstance(self._run, _Program):
            self._run.is_stale = True


def _trace(function: Callable[..., tf.Tensor], example: tuple) -> Any:
    specs = tf.nest.map_structure(lambda array: tf.TensorSpec.from_tensor(tf.constant(array)), example)
    return tf.function(function, autograph=False).get_concrete_function(*specs)


class _UnsuitedError(Exception):
    pass


class _Program:
    """The ops that the result needs, in order. Each reads slots of `_values` and fills one."""

    def __init__(self, traced: Any) -> None:
        self.is_stale = True
        graph, (result,) = traced.graph, traced.outputs
        captured = {inner.name: outer for outer, inner in graph.captures}
        self._arguments = len(graph.inputs) - len(captured)
        self._slots = {tensor.name: index for index, tensor in enumerate(graph.inputs[: self._arguments])}
        self._values: list[Any] = [None] * self._arguments
        self._variables: list[tuple[int, tf.Tensor, tf.DType]] = []
        self._steps: list[tuple[_Kernel, list[int], int]] = []
        self._captured = captured
        self._weights = 0
        self._result = self._slot_of(result)
        if self._weights > _MAX_WEIGHTS_BESIDE_A_GPU and device_plan.is_for_gpu():
            raise _UnsuitedError

    def __call__(self, *arguments: Any) -> np.ndarray:
        values = self._values
        if self.is_stale:
            for slot, handle, dtype in self._variables:
                values[slot] = np.asarray(tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype))
            self.is_stale = False
        values[: self._arguments] = tf.nest.flatten(arguments)
        for kernel, inputs, output in self._steps:
            values[output] = kernel(*[values[slot] for slot in inputs])
        return values[self._result]

    def _slot_of(self, tensor: tf.Tensor) -> int:
        if tensor.name not in self._slots:
            self._slots[tensor.name] = self._add(tensor)
        return self._slots[tensor.name]

    def _add(self, tensor: tf.Tensor) -> int:
        op = tensor.op
        if op.type in ("Identity", "StopGradient"):
            return self._slot_of(op.inputs[0])
        if op.type == "ReadVariableOp" and op.inputs[0].name in self._captured:
            self._weights += tensor.shape.num_elements()
            self._variables.append((len(self._values), self._captured[op.inputs[0].name], tensor.dtype))
            return self._new_slot(None)
        if (constant := tf.get_static_value(self._captured.get(tensor.name, tensor))) is not None:
            return self._new_slot(constant)
        kernel, operands = _kernel_for(tensor)
        inputs = [self._slot_of(each) for each in operands]
        self._steps.append((kernel, inputs, len(self._values)))
        return self._new_slot(None)

    def _new_slot(self, value: Any) -> int:
        self._values.append(value)
        return len(self._values) - 1


def _softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def _dot_without_zeros(row: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """Reading a large kernel takes longer than the arithmetic, and a ReLU often leaves most of the row at zero."""
    used, product = np.flatnonzero(row), np.zeros((1, kernel.shape[1]), kernel.dtype)
    if len(used) > _MAX_NONZERO * row.size:
        return np.dot(row, kernel)
    for start in range(0, len(used), _ROWS_IN_CACHE):
        piece = used[start : start + _ROWS_IN_CACHE]
        product += np.dot(row[:, piece], kernel.take(piece, axis=0))
    return product


_ELEMENTWISE: dict[str, _Kernel] = {
    "Abs": np.abs,
    "AddV2": np.add,
    "BiasAdd": np.add,
    "Mul": np.multiply,
    "RealDiv": np.divide,
    "Relu": functools.partial(np.maximum, np.float32(0)),
    "SelectV2": np.where,
    "Sign": np.sign,
    "Softmax": _softmax,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Tanh": np.tanh,
}


def _kernel_for(tensor: tf.Tensor) -> tuple[_Kernel, list[tf.Tensor]]:
    """A function that computes the tensor, and the tensors that it takes."""
    op, inputs = tensor.op, list(tensor.op.inputs)
    if not tensor.shape.is_fully_defined() or tensor.dtype == tf.bfloat16 or _is_channels_first(op):
        raise _UnsuitedError
    shape, dtype = tuple(tensor.shape), tensor.dtype.as_numpy_dtype
    match op.type:
        case name if name in _ELEMENTWISE:
            return _ELEMENTWISE[name], inputs
        case "MatMul" if not (op.get_attr("transpose_a") or op.get_attr("transpose_b")):
            is_large_row = shape[0] == 1 and inputs[1].shape.num_elements() >= _LEAST_SPARSE_WEIGHTS
            return _dot_without_zeros if is_large_row else np.dot, inputs
        case "Conv2D" if op.get_attr("padding") != b"EXPLICIT" and set(op.get_attr("dilations")) == {1}:
            return _convolution(op), inputs
        case "Cast":
            return lambda x: x.astype(dtype), inputs
        case "Reshape":
            return lambda x: x.reshape(shape), inputs[:1]
        case "StridedSlice" if _only_reshapes(op):
            return lambda x: x.reshape(shape), inputs[:1]
        case "StridedSlice" if inputs[1].shape == [1] and not any(map(op.get_attr, _SLICE_MASKS)):
            rows = slice(*(_known(each)[0] for each in inputs[1:]))
            return lambda x: x[rows], inputs[:1]
        case "SplitV":
            ends, axis = np.cumsum([0, *(each.shape[_known(inputs[2])] for each in op.outputs)]), _known(inputs[2])
            part = np.arange(*ends[tensor.value_index : tensor.value_index + 2])
            return lambda x: x.take(part, axis), inputs[:1]
        case "ConcatV2":
            axis = _known(inputs[-1])
            return lambda *parts: np.concatenate(parts, axis), inputs[:-1]
        case "OneHot" if op.get_attr("axis") == -1:
            return lambda x, on, off: np.where(x[..., None] == np.arange(shape[-1]), on, off), [inputs[0], *inputs[2:]]
        case "Sum" | "Mean":
            reduce, axes = np.sum if op.type == "Sum" else np.mean, tuple(np.ravel(_known(inputs[1])))
            return lambda x: reduce(x, axes).reshape(shape), inputs[:1]
        case "ArgMax":
            axis = _known(inputs[1])
            return lambda x: x.argmax(axis).astype(dtype), inputs[:1]
        case "StatelessRandomNormalV2" if inputs[1].op.type == "StatelessRandomGetKeyCounter":
            seed = inputs[1].op.inputs[0]
            return lambda seed: np.random.default_rng(seed.view(np.uint32)).standard_normal(shape, dtype), [seed]
    raise _UnsuitedError


def _known(tensor: tf.Tensor) -> Any:
    if (value := tf.get_static_value(tensor)) is None:
        raise _UnsuitedError
    return value.tolist()


def _is_channels_first(op: tf.Operation) -> bool:
    return "data_format" in op.node_def.attr and op.get_attr("data_format") != b"NHWC"


def _only_reshapes(strided_slice: tf.Operation) -> bool:
    whole, part = strided_slice.inputs[0].shape, strided_slice.outputs[0].shape
    return whole.num_elements() == part.num_elements() and set(_known(strided_slice.inputs[3])) == {1}


def _convolution(op: tf.Operation) -> _Kernel:
    """As one product of the image's patches with the kernel."""
    (_, *sides, _), (*sizes, channels, filters) = (each.shape for each in op.inputs)
    shape, strides = tuple(op.outputs[0].shape), op.get_attr("strides")[1:3]
    lacking = np.maximum(0, (np.array(shape[1:3]) - 1) * strides + sizes - sides)
    padding = [(0, 0), *((each // 2, each - each // 2) for each in lacking), (0, 0)]

    def convolve(images: np.ndarray, kernel: np.ndarray) -> np.ndarray:
        images = np.pad(images, padding) if lacking.any() else np.ascontiguousarray(images)
        image, row, column, channel = images.strides
        steps = (image, row * strides[0], column * strides[1], row, column, channel)
        patches = np.ndarray((*shape[:3], *sizes, channels), images.dtype, images, strides=steps)
        return np.dot(patches.reshape(-1, kernel.size // filters), kernel.reshape(-1, filters)).reshape(shape)

    return convolve
