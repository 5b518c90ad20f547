"""Sampling in proportion to priority, for whole arrays at once."""

import numpy as np


class SumTree:
    """A binary tree in one array: node i has the children 2i and 2i + 1, and holds their sum.

    Sums are recomputed from the children and never adjusted by differences. So no error builds up, and a tree
    rebuilt from its leaves has the same bits. Leaves are rounded to float32 as they enter, so a save loses nothing.
    """

    def __init__(self, size: int) -> None:
        self._depth = (size - 1).bit_length()
        self._first_leaf = 1 << self._depth
        self._nodes = np.zeros(2 * self._first_leaf, np.float64)

    @property
    def total(self) -> float:
        return float(self._nodes[1])

    @property
    def leaves(self) -> np.ndarray:
        return self._nodes[self._first_leaf :]

    def get(self, leaves: np.ndarray) -> np.ndarray:
        return self._nodes[self._first_leaf + leaves]

    def set(self, leaves: np.ndarray, values: np.ndarray) -> None:
        """Where a leaf is given twice, its last value holds."""
        nodes = self._first_leaf + leaves
        self._nodes[nodes] = values.astype(np.float32)
        for _ in range(self._depth):
            nodes = nodes >> 1
            self._nodes[nodes] = self._nodes[2 * nodes] + self._nodes[2 * nodes + 1]

    def find(self, masses: np.ndarray) -> np.ndarray:
        """The leaf at which the running sum passes each mass. Never an empty leaf, whatever the rounding."""
        nodes = np.ones(masses.shape, np.int64)
        for _ in range(self._depth):
            left, right = self._nodes[2 * nodes], self._nodes[2 * nodes + 1]
            goes_right = (masses >= left) & (right > 0)
            masses = np.where(goes_right, masses - left, masses)
            nodes = 2 * nodes + goes_right
        return nodes - self._first_leaf
