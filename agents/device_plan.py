"""How the agents' work is laid out for the device.

On a CPU, images go through oneDNN, whose convolutions beat XLA's there, in pieces that use several cores and without
their repeated patches. A GPU has arithmetic to spare but pays for each op and each transfer, so it gets whole batches
in programs that XLA fuses, and their arguments in a few arrays.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from runner import compiled


def is_for_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def planned(function: Callable[..., Any], *, convolves: bool) -> Callable[..., Any]:
    """Like `compiled`, in the way that suits the device."""
    return _WithFewTransfers(function) if is_for_gpu() else compiled(function, xla=not convolves)


class _WithFewTransfers:
    """Moves the arguments as one array for each type, and the results too."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._programs: dict[str, Callable[..., Any]] = {}

    def __call__(self, *arguments: Any) -> Any:
        forms = tf.nest.map_structure(_Form, arguments)
        if (key := repr(forms)) not in self._programs:
            self._programs[key] = self._program(forms)
        return self._programs[key](_joined(arguments, np.concatenate, np.ravel))

    def _program(self, forms: Any) -> Callable[..., Any]:
        result_forms: list[Any] = []

        def on_device(arrays: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
            results = self._function(*_split(arrays, forms, tf.reshape))
            results = tf.nest.map_structure(tf.convert_to_tensor, () if results is None else results)
            result_forms[:] = [tf.nest.map_structure(_Form, results)]
            return _joined(results, lambda parts: tf.concat(parts, 0), lambda each: tf.reshape(each, [-1]))

        program = compiled(on_device)
        return lambda arrays: _split(program(arrays), result_forms[0], np.reshape)


class _Form:
    def __init__(self, array: Any) -> None:
        self.dtype, self.shape = tf.as_dtype(array.dtype).name, tuple(array.shape)

    def __repr__(self) -> str:
        return f"{self.dtype}{self.shape}"


def _joined(arrays: Any, concatenate: Callable[..., Any], flatten: Callable[..., Any]) -> dict[str, Any]:
    parts: dict[str, list[Any]] = {}
    for array in tf.nest.flatten(arrays):
        parts.setdefault(_Form(array).dtype, []).append(flatten(array))
    return {dtype: concatenate(each) for dtype, each in parts.items()}


def _split(joined: dict[str, Any], forms: Any, reshape: Callable[..., Any]) -> Any:
    ends = dict.fromkeys(joined or (), 0)

    def take(form: _Form) -> Any:
        start = ends[form.dtype]
        ends[form.dtype] += math.prod(form.shape)
        return reshape(joined[form.dtype][start : ends[form.dtype]], form.shape)

    return tf.nest.map_structure(take, forms)
