"""Keras 3, on whichever framework it is set to compute with."""

import contextlib
from typing import Any

import keras
import numpy as np
from keras.src.random.seed_generator import global_seed_generator

from runner.backends.base import ENGINES, Backend, GlobalGenerator, Setup
from runner.system.errors import require

# Keras changes these on any layer or model as it is used.
_BOOKKEEPING = ("_", "built", "compiled", "stop_", "history")
_BUILT_FOR, _STANDS_FOR = "built for", "_stands_for"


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

    def is_tensor_class(self, cls: type) -> bool:
        return issubclass(cls, keras.Variable)

    def copy(self, tensor: Any) -> Any:
        return np.asarray(self._engine.copy(tensor.value)).copy()

    def assign(self, variable: Any, array: np.ndarray) -> None:
        variable.assign(np.array(array))

    def is_parameter(self, tensor: Any) -> bool:
        return True

    def make(self, array: np.ndarray, form: str) -> keras.Variable:
        return keras.Variable(array, dtype=array.dtype.name)

    def is_machinery(self, cls: type) -> bool:
        return cls.__module__.startswith("keras.")

    def looks_inside(self, cls: type) -> bool:
        return issubclass(cls, (keras.Layer, keras.Optimizer, keras.Metric, keras.random.SeedGenerator))

    def contents_of(self, value: Any) -> tuple[dict[str, Any], list[Any] | None]:
        """Keras makes many variables only at the first call, so what an object was built for counts as its state."""
        if isinstance(value, keras.random.SeedGenerator):
            return {"state": value.state}, None
        if isinstance(value, keras.Variable):
            return {}, None
        attributes = _users_attributes(value)
        if isinstance(value, keras.Optimizer):
            attributes[_BUILT_FOR] = value._trainable_variables if value.built else None
        elif isinstance(value, keras.Layer):
            attributes[_BUILT_FOR] = value._build_shapes_dict
            attributes |= {name: vars(value)[name] for name in ("optimizer", "_loss_tracker") if name in vars(value)}
            inner = enumerate(value._flatten_layers(include_self=False))
            attributes |= {f"layer{index}": layer for index, layer in inner if _users_attributes(layer)}
        return attributes, _variables_of(value)

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        if name != _BUILT_FOR:
            setattr(owner, name, value)
        elif value and not owner.built:
            if isinstance(owner, keras.Optimizer):
                owner.build([getattr(each, _STANDS_FOR, each) for each in value])
            else:
                (first, *others) = value.values()
                owner.build_from_config({"shapes_dict": value} if others else {"input_shape": first})

    def set_items(self, owner: Any, items: list[Any]) -> None:
        for variable, saved in zip(_variables_of(owner), items, strict=True):
            if saved is not variable:
                variable.assign(saved)
                setattr(saved, _STANDS_FOR, variable)

    def unwrapped(self, value: Any) -> Any:
        is_tracked = type(value).__module__ == "keras.src.utils.tracking" and isinstance(value, list | dict)
        return (list(value) if isinstance(value, list) else dict(value)) if is_tracked else value

    def is_restored_last(self, value: Any) -> bool:
        """It is built for the variables of a layer, which must be built first."""
        return isinstance(value, keras.Optimizer)

    def to_tensor(self, array: np.ndarray) -> Any:
        return keras.ops.convert_to_tensor(array)

    def to_seed(self, seed: np.ndarray) -> keras.random.SeedGenerator:
        return keras.random.SeedGenerator(int(seed[0]))

    def to_array(self, value: Any) -> np.ndarray:
        return np.array(keras.ops.convert_to_numpy(value))


def _variables_of(owner: Any) -> list[Any]:
    """Without those of a layer's metrics, most of which cannot be made before a first call."""
    of_metrics = set(map(id, owner.metrics_variables)) if isinstance(owner, keras.Layer) else ()
    return [each for each in owner.variables if id(each) not in of_metrics]


def _users_attributes(owner: Any) -> dict[str, Any]:
    """Those of a subclass of the user's own."""
    if type(owner).__module__.partition(".")[0] == "keras":
        return {}
    return {
        name: each
        for name, each in vars(owner).items()
        if not name.startswith(_BOOKKEEPING) and not name.endswith("_function")
    }
