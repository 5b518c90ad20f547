"""Compiled TensorFlow functions that take and return NumPy arrays."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from runner import modes


def compiled(function: Callable[..., Any], *, xla: bool = True) -> Callable[..., Any]:
    """Traces `function` on its first call. Later calls must pass the same structure, shapes and types.

    Every argument is an array or a nest of arrays.
    """
    if modes.is_debugging:
        return functools.partial(_call_eagerly, function)
    run, xla = None, xla and modes.may_use_xla

    def call(*arguments: Any) -> Any:
        nonlocal run
        run = run or _direct_call(trace(function, arguments, xla=xla), xla)
        return run(arguments)

    return call


def trace(function: Callable[..., Any], example: tuple, *, xla: bool) -> Any:
    """The concrete function for arguments like those in `example`."""
    # Imported late, since the run's config decides how TensorFlow starts.
    import tensorflow as tf

    specs = tf.nest.map_structure(lambda array: tf.TensorSpec.from_tensor(tf.constant(array)), example)
    return tf.function(function, jit_compile=xla, autograph=False).get_concrete_function(*specs)


def _call_eagerly(function: Callable[..., Any], *arguments: Any) -> Any:
    import tensorflow as tf

    results = function(*tf.nest.map_structure(tf.constant, arguments))
    return None if results is None else tf.nest.map_structure(lambda each: tf.convert_to_tensor(each).numpy(), results)


def _direct_call(traced: Any, xla: bool) -> Callable[[tuple], Any]:
    """The Python around a call of a `tf.function` costs more than a small network does, so this goes below it."""
    import tensorflow as tf
    from tensorflow.python import pywrap_tfe
    from tensorflow.python.eager import context, core
    from tensorflow.python.framework.ops import EagerTensor

    eager, name, captured = context.context(), traced.name.decode(), traced.captured_inputs
    outputs = len(traced.outputs)
    # Parsed anew at each call, and they concern only the graph rewriter, which XLA's functions do not pass.
    options = () if xla else tuple(itertools.chain(*eager.function_call_options.as_attrs().items()))

    def run(arguments: tuple) -> Any:
        inputs = [EagerTensor(array, "") for array in tf.nest.flatten(arguments)]
        try:
            results = pywrap_tfe.TFE_Py_Execute(eager._handle, "", name, inputs + captured, options, outputs)
        except core._NotOkStatusException as error:
            raise core._status_to_exception(error) from None
        arrays = [tensor.numpy() for tensor in results]
        return tf.nest.pack_sequence_as(traced.structured_outputs, arrays) if arrays else None

    return run
