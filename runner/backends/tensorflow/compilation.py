"""Compiled TensorFlow functions that take and return NumPy arrays."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from runner.system.errors import naming_missing_packages

# XLA compiles for the processor at hand, so portable numerics do without it.
may_use_xla = True
# Built once, as `_signature` runs at every call.
_ARRAYS, _SEQUENCES = (np.ndarray, np.generic), (tuple, list)


@naming_missing_packages("runner.compiled")
def compiled(function: Callable[..., Any], *, xla: bool = True) -> Callable[..., Any]:
    """Compiles a TensorFlow function into one that takes and returns nests of NumPy arrays.

    Each new shape, type or `tf.device` compiles it again.
    """
    # Imported late, so that naming `runner.compiled` loads no framework.
    import tensorflow as tf

    if tf.config.functions_run_eagerly():
        return functools.partial(_call_eagerly, function)
    xla = xla and may_use_xla
    runs: dict[tuple, Callable[[tuple], Any]] = {}

    def call(*arguments: Any) -> Any:
        key = (_eager_context().device_name, _signature(arguments))
        if key not in runs:
            traced = trace(function, arguments, xla=xla)
            # XLA would put all of it on one device, whatever a `tf.device` inside says.
            is_placed = xla and any(op.device for op in traced.graph.get_operations())
            runs[key] = _direct_call(
                trace(function, arguments, xla=False) if is_placed else traced, xla and not is_placed
            )
        return runs[key](arguments)

    return call


@functools.cache
def _eager_context() -> Any:
    from tensorflow.python.eager import context

    return context.context()


def _signature(node: Any) -> Any:
    if isinstance(node, _ARRAYS):
        return node.shape, node.dtype
    if isinstance(node, _SEQUENCES):
        return (type(node), *map(_signature, node))
    if isinstance(node, Mapping):
        return tuple((key, _signature(child)) for key, child in node.items())
    return (tuple(node.shape), node.dtype) if hasattr(node, "shape") else type(node)


def trace(function: Callable[..., Any], example: tuple, *, xla: bool) -> Any:
    """The concrete function for arguments like those in `example`."""
    import tensorflow as tf

    specs = tf.nest.map_structure(lambda array: tf.TensorSpec.from_tensor(tf.constant(array)), example)
    return tf.function(function, jit_compile=xla, autograph=False).get_concrete_function(*specs)


def _call_eagerly(function: Callable[..., Any], *arguments: Any) -> Any:
    import tensorflow as tf

    results = function(*tf.nest.map_structure(tf.constant, arguments))
    return None if results is None else tf.nest.map_structure(lambda each: tf.convert_to_tensor(each).numpy(), results)


def _direct_call(traced: Any, xla: bool) -> Callable[[tuple], Any]:
    """The Python around a call of a `tf.function` costs more than a small network does, so this goes below it.

    scripts/bench_shortcuts.py measures what that gains.
    """
    import tensorflow as tf
    from tensorflow.python import pywrap_tfe
    from tensorflow.python.eager import core
    from tensorflow.python.framework.ops import EagerTensor

    eager, name, captured = _eager_context(), traced.name.decode(), traced.captured_inputs
    outputs, device = len(traced.outputs), eager.device_name
    # Parsed anew at each call, and they concern only the graph rewriter, which XLA's functions do not pass.
    options = () if xla else tuple(itertools.chain(*eager.function_call_options.as_attrs().items()))

    def run(arguments: tuple) -> Any:
        inputs = [EagerTensor(array, device) for array in tf.nest.flatten(arguments)]
        try:
            results = pywrap_tfe.TFE_Py_Execute(eager._handle, device, name, inputs + captured, options, outputs)
        except core._NotOkStatusException as error:
            raise core._status_to_exception(error) from None
        arrays = [tensor.numpy() for tensor in results]
        return tf.nest.pack_sequence_as(traced.structured_outputs, arrays) if arrays else None

    return run
