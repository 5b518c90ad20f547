"""Configures each framework at the moment it is imported.

The agent's class names its backend, but that class is known only once its module has run, and the module may
already have made a tensor. After that, TensorFlow and JAX no longer let their threads or devices be chosen.
"""

import contextlib
import dataclasses
import functools
import gc
import os
import random
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np

from runner.backends import lookup
from runner.backends.base import Backend, Setup
from runner.backends.tensorflow import loading
from runner.system import portable
from runner.system.import_hook import spec_with_loading


@functools.cache
def prepare(setup: Setup) -> "Startup":
    """Call it before any of the user's code is imported."""
    return Startup(setup)


def setup_in_force() -> Setup | None:
    """None in a process that is not ours."""
    return next((finder._setup for finder in sys.meta_path if isinstance(finder, Startup)), None)


class Startup:
    def __init__(self, setup: Setup) -> None:
        if setup.portable:
            portable.pin(setup.device)
            setup = dataclasses.replace(setup, device="cpu")
        self._setup = setup
        # Backends add to the variables, and the fingerprint records only what the user set.
        self.given_variables = dict(os.environ)
        loading.set_variables(setup)
        sys.meta_path[:] = [self, *(finder for finder in sys.meta_path if not isinstance(finder, Startup))]
        for module in _loaded_engines():
            self._load(module, lambda: None)

    def reseed(self, seed: int) -> None:
        """For the frameworks that are loaded, and for those that will be."""
        self._setup = dataclasses.replace(self._setup, seed=seed)
        for module in _loaded_engines():
            lookup.of_module(module).seed(seed)

    def start(self, backend: Backend) -> str:
        """Returns the device in words."""
        # Each full collection would walk all of the framework's objects, and stall the loop.
        gc.freeze()
        return backend.start(self._setup)

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Python's import system calls this for every module."""
        if name not in lookup.ENGINES:
            return None
        return spec_with_loading(self, name, path, target, lambda _, execute: self._load(name, execute))

    def _load(self, module: str, execute: Callable[[], None]) -> None:
        # Frameworks draw as they load, which must not shift what the user's modules draw after them.
        python_state, numpy_state = random.getstate(), np.random.get_state()
        if module == "tensorflow":
            loading.before_import(self._setup)
        with loading.quietly() if module == "tensorflow" else contextlib.nullcontext():
            execute()
            backend = lookup.of_module(module)
            backend.configure(self._setup)
        backend.seed(self._setup.seed)  # For what modules draw as they are imported.
        backend.configured = backend.switches()
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _loaded_engines() -> list[str]:
    return [module for module in lookup.ENGINES if sys.modules.get(module)]
