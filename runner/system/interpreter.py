"""Changes how Python itself works in this process: its imports, its memory and its clocks."""

import contextlib
import ctypes
import gc
import platform
import sys
import time
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# No round number of any unit.
_SECONDS_AHEAD = 1_234_567
_OF_MALLOC = {-1: 2**28, -3: 2**25}  # M_TRIM_THRESHOLD and M_MMAP_THRESHOLD


def spec_with_loading(
    hook: object,
    name: str,
    path: Any,
    target: ModuleType | None,
    load: Callable[[ModuleType, Callable[[], None]], None],
    is_wanted: Callable[[ModuleSpec], bool] = lambda _: True,
) -> ModuleSpec | None:
    """The spec that the finders after `hook` give. `load` gets its module, and a function that runs that."""
    later = sys.meta_path[[*map(id, sys.meta_path)].index(id(hook)) + 1 :]
    spec = next(
        filter(None, (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))), None
    )
    # A mere folder has no location.
    if spec and spec.has_location and is_wanted(spec):
        loader: Any = spec.loader
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            # Some loaders serve many modules.
            load(module, lambda: execute(module)) if module.__name__ == name else execute(module)

        loader.exec_module = exec_module
    return spec


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """For code that makes many objects and keeps them. The collector would search them again and again in vain."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def keep_freed_memory() -> None:
    """For arrays of megabytes that come and go at each step. Glibc would return their pages, and fetch them again."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in _OF_MALLOC.items():
            ctypes.CDLL(None).mallopt(option, value)


def make_clocks_movable() -> Callable[[], None]:
    """Returns a function that puts them two weeks ahead, to show which values depend on them.

    Call it before the code in question is imported.
    """
    moved = [0]

    def move() -> None:
        moved[0] += _SECONDS_AHEAD

    def ahead(read: Callable[[], float], unit: int) -> Callable[[], float]:
        return lambda: read() + moved[0] * unit

    for name in ("time", "monotonic", "perf_counter", "process_time"):
        setattr(time, name, ahead(getattr(time, name), 1))
        setattr(time, f"{name}_ns", ahead(getattr(time, f"{name}_ns"), 10**9))
    return move
