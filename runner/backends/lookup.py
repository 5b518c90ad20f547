"""Finds a backend by its name or by an object of its framework, and configures each framework as it is imported.

No framework is imported until it is asked for.
"""

import contextlib
import dataclasses
import functools
import gc
import importlib
import os
import random
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, cast

import numpy as np

from runner.backends.base import ENGINES, Backend, Setup
from runner.backends.tensorflow import loading
from runner.system import machine
from runner.system.errors import naming_missing_packages
from runner.system.interpreter import spec_with_loading
from runner.system.project import module_of

# The module that each backend's framework is imported as.
MODULES = {"tensorflow": "tensorflow", "keras": "keras", "pytorch": "torch", "jax": "jax", "numpy": "numpy"}
NAMES_BY_MODULE = {module: name for name, module in MODULES.items()}


@functools.cache
def named(name: str) -> Backend:
    with naming_missing_packages(f"The backend {name}"):
        importlib.import_module(MODULES[name])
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
    packages = (module_of(each).partition(".")[0].replace("jaxlib", "jax") for each in kind.__mro__)
    name = next((NAMES_BY_MODULE[each] for each in packages if each in NAMES_BY_MODULE), None)
    return named(name) if name else None


def of_tensor(value: Any) -> Backend | None:
    """None if it is no framework's tensor or variable. A NumPy array is none."""
    backend = of_object(value)
    return backend if backend and backend.is_tensor(value) else None


def of_container(node: Any) -> Backend | None:
    """Only JAX has containers of its own, and any library can register one."""
    return named("jax") if "jax" in sys.modules and named("jax").children_of(node) is not None else None


@functools.cache
def prepare(setup: Setup) -> "Startup":
    """Call it before any of the user's code is imported."""
    return Startup(setup)


def setup_in_force() -> Setup | None:
    """None in a process that is not ours."""
    return next((finder._setup for finder in sys.meta_path if isinstance(finder, Startup)), None)


class Startup:
    """Configures each framework at the moment it is imported.

    The agent's class names its backend, but that class is known only once its module has run, and the module may
    already have made a tensor. After that, TensorFlow and JAX no longer let their threads or devices be chosen.
    """

    def __init__(self, setup: Setup) -> None:
        if setup.portable:
            machine.pin_kernels(setup.device)
            setup = dataclasses.replace(setup, device="cpu")
        self._setup = setup
        # Backends add to the variables, and the fingerprint records only what the user set.
        self.given_variables = dict(os.environ)
        loading.set_variables(setup)
        sys.meta_path[:] = [self, *(finder for finder in sys.meta_path if not isinstance(finder, Startup))]
        for module in loaded_engines():
            self._load(module, lambda: None)

    def reseed(self, seed: int) -> None:
        """For the frameworks that are loaded, and for those that will be."""
        self._setup = dataclasses.replace(self._setup, seed=seed)
        for module in loaded_engines():
            of_module(module).seed(seed)

    def start(self, backend: Backend) -> str:
        """Returns the device in words."""
        # Each full collection would walk all of the framework's objects, and stall the loop.
        gc.freeze()
        return backend.start(self._setup)

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Python's import system calls this for every module."""
        if name not in ENGINES:
            return None
        return spec_with_loading(self, name, path, target, lambda _, execute: self._load(name, execute))

    def _load(self, module: str, execute: Callable[[], None]) -> None:
        # Frameworks draw as they load, which must not shift what the user's modules draw after them.
        python_state, numpy_state = random.getstate(), np.random.get_state()
        if module == "tensorflow":
            loading.before_import(self._setup)
        with loading.quietly() if module == "tensorflow" else contextlib.nullcontext():
            execute()
            backend = of_module(module)
            backend.configure(self._setup)
        backend.seed(self._setup.seed)  # For what modules draw as they are imported.
        backend.configured = backend.switches()
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def loaded_engines() -> list[str]:
    return [module for module in ENGINES if sys.modules.get(module)]
