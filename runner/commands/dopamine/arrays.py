"""Gzipped .npy files, read a little at a time: an Atari replay unpacks to 7 GB."""

import gzip
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from runner.commands.dopamine.files import reading

_BYTES_AT_ONCE = 2**22


class PackedArray:
    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path), gzip.open(path) as file:
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            shape, is_fortran, self._dtype = read_header(file)
            if is_fortran or self._dtype.kind not in "biuf" or min(shape, default=1) < 1:
                raise ValueError("it holds no plain array of numbers")
            self._first_byte = file.tell()
        self.length, self.row_size = shape[0] if shape else 1, math.prod(shape[1:])

    def rows(self, spans: list[range]) -> Iterator[np.ndarray]:
        """Yields the rows of each span in turn, flattened."""
        row_bytes = self.row_size * self._dtype.itemsize
        at_once = max(1, _BYTES_AT_ONCE // row_bytes)
        with reading(self.path), gzip.open(self.path) as file:
            for span in spans:
                file.seek(self._first_byte + span.start * row_bytes)
                for start in span[::at_once]:
                    wanted = min(at_once, span.stop - start) * row_bytes
                    data = file.read(wanted)
                    if len(data) < wanted:
                        raise EOFError
                    yield from np.frombuffer(data, self._dtype).reshape(-1, self.row_size)
                # Only at its end does gzip compare its checksum.
                while span is spans[0] and file.read(_BYTES_AT_ONCE):
                    pass
