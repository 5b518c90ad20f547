"""Reads Dopamine's pickles without running anything that they name.

Even NumPy's own constructors are withheld, since they can be made to take bytes for pointers. Each name that
Dopamine's files use gets a substitute, which builds only arrays of numbers and plain values.
"""

import gzip
import pickle
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from runner.commands.dopamine.files import WITHOUT_IT, reading
from runner.system.errors import RefusedError


class _NotPlainError(Exception):
    """Its text says what the pickle asks for."""


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        if not re.fullmatch(r"[biuf][1248]", code):
            raise _NotPlainError(f"holds an array of the type {code!r}")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array(np.ndarray):
    def __setstate__(self, state: Any) -> None:
        _, shape, dtype, is_fortran, data = state
        array = _from_buffer(data, dtype, shape)
        state = (1, array.shape, array.dtype, bool(is_fortran), array.tobytes())
        super().__setstate__(state)


class _Attributes:
    """Replaces a SumTree."""


def _bytes(data: bytes | str = b"", _encoding: str = "") -> bytes:
    """Python 2 had no bytes, so its strings are read as Latin-1, which gives each byte back."""
    return data.encode("latin1") if isinstance(data, str) else bytes(memoryview(data))


def _from_buffer(data: bytes | str, dtype: _Dtype, shape: tuple[int, ...], order: Any = "C") -> np.ndarray:
    return np.frombuffer(_bytes(data), dtype.dtype).reshape(shape, order=order)


_STAND_INS: dict[str, Callable[..., Any] | None] = {
    r"numpy\.ndarray|(__builtin__|builtins)\.object": None,  # Only ever passed to one of the others.
    r"numpy\.dtype": _Dtype,
    r"numpy\._?core\.multiarray\._reconstruct": lambda *_: _Array((0,), np.uint8),
    r"numpy\._?core\.multiarray\.scalar": lambda dtype, data: _from_buffer(data, dtype, ()).item(),
    r"numpy\._?core\.numeric\._frombuffer": _from_buffer,
    r"(__builtin__|builtins)\.set": set,
    r"(__builtin__|builtins)\.bytes|_codecs\.encode": _bytes,
    r"copy_?reg\._reconstructor": lambda *_: _Attributes(),
    r"(\w+\.)*sum_tree\.SumTree": _Attributes,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{module}.{name}"
        for pattern, stand_in in _STAND_INS.items():
            if re.fullmatch(pattern, full_name):
                return stand_in
        raise _NotPlainError(f"names {full_name!r}")


def load(path: Path) -> Any:
    """A SumTree comes as the dictionary of its attributes."""
    with reading(path), (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
        try:
            value = _Unpickler(file, encoding="latin1").load()
        except _NotPlainError as error:
            raise RefusedError(
                f"Cannot import {path}: this pickle {error}, but Dopamine's hold only arrays of numbers and plain "
                f"values. Nothing in it was run.\n{WITHOUT_IT}"
            ) from None
        except (EOFError, OSError):
            raise
        except Exception as error:  # Unpickling damaged bytes can raise almost anything.
            raise ValueError(str(error) or type(error).__name__) from None
        file.read()  # Only at its end does gzip compare its checksum.
    return vars(value) if isinstance(value, _Attributes) else value
