"""The XOR of some files, from which any one of them can be rebuilt with the others."""

import numpy as np


class Parity:
    """A running XOR of files, with shorter ones padded with zeros. Adding a file a second time removes it."""

    def __init__(self) -> None:
        self._bytes = np.zeros(0, np.uint8)

    def add(self, data: bytes) -> None:
        if len(data) > len(self._bytes):
            self._bytes = np.pad(self._bytes, (0, len(data) - len(self._bytes)))
        self._bytes[: len(data)] ^= np.frombuffer(data, np.uint8)

    def first(self, size: int) -> bytes:
        return self._bytes[:size].tobytes()
