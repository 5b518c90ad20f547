"""Finds a backend by its name, or by an object of its framework. No framework is imported until it is asked for."""

import functools
import importlib
import sys
from typing import Any, cast

from runner.backends.base import Backend
from runner.system.errors import UsageError, pip_install

# The module that each backend's framework is imported as, which is also its name for pip.
MODULES = {"tensorflow": "tensorflow", "keras": "keras", "pytorch": "torch", "jax": "jax", "numpy": "numpy"}
NAMES_BY_MODULE = {module: name for name, module in MODULES.items()}
# The modules that compute by themselves. Keras computes through one of them.
ENGINES = ("tensorflow", "torch", "jax")


@functools.cache
def named(name: str) -> Backend:
    try:
        importlib.import_module(MODULES[name])
    except ModuleNotFoundError as error:
        raise UsageError(
            f"The backend {name} needs the module {error.name}. Install it:  {pip_install(MODULES[name])}"
        ) from None
    match name:
        case "tensorflow":
            from runner.backends.tensorflow.backend import TensorFlow

            return TensorFlow()
        case "keras":
            from runner.backends.keras import Keras, engine_module

            return Keras(of_module(engine_module()))
        case "pytorch":
            from runner.backends.pytorch import PyTorch

            return PyTorch()
        case "jax":
            from runner.backends.jax import Jax

            return Jax()
    return Backend()


def of_module(module: str) -> Backend:
    return named(NAMES_BY_MODULE[module])


def of_object(value: object) -> Backend | None:
    """The backend of the framework that defines its class, or else the nearest base of that."""
    return of_class(cast(Any, type(value)))


@functools.cache
def of_class(kind: type) -> Backend | None:
    packages = (each.__module__.partition(".")[0].replace("jaxlib", "jax") for each in kind.__mro__)
    name = next((NAMES_BY_MODULE[each] for each in packages if each in NAMES_BY_MODULE), None)
    return named(name) if name else None


def of_tensor(value: Any) -> Backend | None:
    """None if it is no framework's tensor or variable. A NumPy array is none."""
    backend = of_object(value)
    return backend if backend and backend.is_tensor(value) else None


def of_container(node: Any) -> Backend | None:
    """Only JAX has containers of its own, and any library can register one."""
    return named("jax") if "jax" in sys.modules and named("jax").children_of(node) is not None else None
