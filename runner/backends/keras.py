"""Keras 3, on whichever framework it is set to compute with."""

from typing import Any

import keras
import numpy as np
from keras.src.random.seed_generator import global_seed_generator

from runner.backends.base import Backend, GlobalGenerator, Setup
from runner.system.errors import require

_ENGINES = ("tensorflow", "torch", "jax")


def engine_module() -> str:
    module = keras.backend.backend()
    require(module in _ENGINES, f"Keras is set to {module}. Set KERAS_BACKEND to one of {', '.join(_ENGINES)}.")
    return module


class Keras(Backend):
    """`engine` is the backend of the framework that Keras computes with."""

    name = "keras"

    def __init__(self, engine: Backend) -> None:
        self._engine = engine
        self.packages = ("keras", *engine.packages)
        self.environment_variables = engine.environment_variables

    def start(self, setup: Setup) -> str:
        return self._engine.start(setup)

    def settings(self) -> dict[str, str]:
        return {
            "keras_backend": keras.backend.backend(),
            "keras_floatx": keras.config.floatx(),
        } | self._engine.settings()

    def global_generators(self) -> dict[str, GlobalGenerator]:
        def assign(state: Any) -> None:
            variable = global_seed_generator().state
            variable.assign(np.array(state, variable.dtype))

        own = GlobalGenerator(lambda seed: assign([seed, 0]), lambda: self.copy(global_seed_generator().state), assign)
        return self._engine.global_generators() | {"keras": own}

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, keras.Variable)

    def copy(self, tensor: Any) -> Any:
        return np.asarray(self._engine.copy(tensor.value)).copy()

    def assign(self, variable: Any, array: np.ndarray) -> None:
        variable.assign(np.array(array))

    def fields_of(self, value: Any) -> dict[str, Any] | None:
        if isinstance(value, keras.random.SeedGenerator):
            return {"state": value.state}
        return {"variables": list(value.variables)} if hasattr(value, "variables") else None

    def to_tensor(self, array: np.ndarray) -> Any:
        return keras.ops.convert_to_tensor(array)

    def to_seed(self, seed: np.ndarray) -> keras.random.SeedGenerator:
        return keras.random.SeedGenerator(int(seed[0]))

    def to_array(self, value: Any) -> np.ndarray:
        return np.array(keras.ops.convert_to_numpy(value))
