"""Keras 3, on whichever framework it is set to compute with."""

import contextlib
from typing import Any

import keras
import numpy as np
from keras.src.random.seed_generator import global_seed_generator

from runner.backends.base import Backend, GlobalGenerator, Setup
from runner.backends.lookup import ENGINES
from runner.system.errors import require

# Keras changes these on any layer or model as it is used.
_BOOKKEEPING = ("_", "built", "compiled", "stop_")


def engine_module() -> str:
    module = keras.backend.backend()
    require(module in ENGINES, f"Keras is set to {module}. Set KERAS_BACKEND to one of {', '.join(ENGINES)}.")
    return module


def is_on_tensorflow() -> bool:
    return keras.backend.backend() == "tensorflow"


def _set_generator(state: Any) -> None:
    variable = global_seed_generator().state
    variable.assign(np.array(state, variable.dtype))


GLOBAL_GENERATOR = GlobalGenerator(
    lambda seed: _set_generator([seed, 0]), lambda: global_seed_generator().state.numpy().copy(), _set_generator
)


class Keras(Backend):
    """`engine` is the backend of the framework that Keras computes with."""

    name = "keras"

    def __init__(self, engine: Backend) -> None:
        self._engine = engine
        self.packages = ("keras", *engine.packages)
        self.environment_variables = engine.environment_variables
        self.gpu_variables = engine.gpu_variables

    def start(self, setup: Setup) -> str:
        return self._engine.start(setup)

    def as_guest(self, tensor_float_32: bool) -> contextlib.AbstractContextManager[None]:
        return self._engine.as_guest(tensor_float_32)

    def settings(self) -> dict[str, str]:
        return {
            "keras_backend": keras.backend.backend(),
            "keras_floatx": keras.config.floatx(),
        } | self._engine.settings()

    def global_generators(self) -> dict[str, GlobalGenerator]:
        return self._engine.global_generators() | {"keras": GLOBAL_GENERATOR}

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, keras.Variable)

    def copy(self, tensor: Any) -> Any:
        return np.asarray(self._engine.copy(tensor.value)).copy()

    def assign(self, variable: Any, array: np.ndarray) -> None:
        variable.assign(np.array(array))

    def fields_of(self, value: Any) -> dict[str, Any] | None:
        if isinstance(value, keras.random.SeedGenerator):
            return {"state": value.state}
        if not hasattr(value, "variables"):
            return None
        fields = {"variables": list(value.variables)}
        for index, layer in enumerate(value._flatten_layers() if isinstance(value, keras.Layer) else ()):
            prefix = f"layer{index}." if index else ""
            fields |= {prefix + name: field for name, field in _users_attributes(layer).items()}
        return fields

    def to_tensor(self, array: np.ndarray) -> Any:
        return keras.ops.convert_to_tensor(array)

    def to_seed(self, seed: np.ndarray) -> keras.random.SeedGenerator:
        return keras.random.SeedGenerator(int(seed[0]))

    def to_array(self, value: Any) -> np.ndarray:
        return np.array(keras.ops.convert_to_numpy(value))


def _users_attributes(layer: keras.Layer) -> dict[str, Any]:
    """The plain values on a subclass of the user's own."""
    if type(layer).__module__.partition(".")[0] == "keras":
        return {}
    kinds = (int, float, str, list, dict, np.ndarray, np.generic, np.random.Generator)
    return {
        name: field
        for name, field in vars(layer).items()
        if isinstance(field, kinds) and not name.startswith(_BOOKKEEPING)
    }
