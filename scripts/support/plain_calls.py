"""Importing this makes `runner.compiled` call its traced functions through TensorFlow's public API."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from runner.backends.tensorflow import compilation


def _public_call(traced: Any, xla: bool) -> Callable[[tuple], Any]:
    def run(arguments: tuple) -> Any:
        results = traced(*arguments)
        return None if results is None else tf.nest.map_structure(lambda tensor: tensor.numpy(), results)

    return run


compilation._direct_call = _public_call
