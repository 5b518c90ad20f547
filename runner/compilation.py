"""Compiled TensorFlow functions that take and return NumPy arrays."""

from collections.abc import Callable
from typing import Any


def compiled(function: Callable[..., Any], *, xla: bool = True) -> Callable[..., Any]:
    """Traces `function` on its first call. Later calls must pass the same structure, shapes and types.

    Every argument is an array or a nest of arrays. Matching arguments to traces, as `tf.function` does on
    each call, costs more than a small network's forward pass, so this skips it.
    """
    # Imported late, since the run's config decides how TensorFlow starts.
    import tensorflow as tf

    traced = None

    def call(*arguments: Any) -> Any:
        nonlocal traced
        tensors = [tf.constant(array) for array in tf.nest.flatten(arguments)]
        if traced is None:
            specs = tf.nest.pack_sequence_as(arguments, [tf.TensorSpec.from_tensor(t) for t in tensors])
            traced = tf.function(function, jit_compile=xla, autograph=False).get_concrete_function(*specs)
        results = traced._call_flat(tensors, traced.captured_inputs)
        return tf.nest.map_structure(lambda tensor: tensor.numpy(), results) if traced.outputs else None

    return call
