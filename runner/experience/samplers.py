"""Which rows of a log are replayed, and with what weight."""

import dataclasses

import gin
import numpy as np

from runner.experience.row_log import RowLog
from runner.interface.state import State
from runner.system.errors import require_fraction, require_positive

# Keeps a row with no error within reach.
_MIN_ERROR = 1e-10


@dataclasses.dataclass(eq=False)
class Uniform:
    rows: RowLog

    def draw(self, fractions: np.ndarray) -> np.ndarray:
        """Maps numbers in [0, 1) to row ids."""
        return self.rows.oldest + (fractions * (self.rows.end - self.rows.oldest)).astype(np.int64)

    def spread(self, fractions: np.ndarray) -> np.ndarray:
        """Adjusts the uniform numbers from which batches, along the last axis, are first drawn."""
        return fractions

    def weights(self, ids: np.ndarray, step: int) -> np.ndarray:
        return np.ones(ids.shape, np.float32)

    def update_priorities(self, ids: np.ndarray, errors: np.ndarray) -> None:
        pass

    def load_errors(self, errors: np.ndarray, highest: float) -> None:
        pass

    def get_state(self) -> State:
        return {}

    def set_state(self, state: State) -> None:
        pass


@gin.configurable(module="agents", denylist=["rows"])
@dataclasses.dataclass(eq=False)
class Priorities(Uniform):
    """Proportional prioritization (Schaul et al., 2016). A new row gets the highest priority seen so far.

    A row's priority is its error to the power `alpha`. The importance exponent goes linearly from
    `beta_start` to `beta_end` over `beta_steps` agent steps.
    """

    alpha: float = 0.5
    beta_start: float = 0.4
    beta_end: float = 1.0
    beta_steps: int = 50_000_000

    def __post_init__(self) -> None:
        require_fraction(self, "alpha", "beta_start", "beta_end")
        require_positive(self, "beta_steps")
        self._tree = SumTree(self.rows.capacity)
        self._highest = 1.0
        self._admitted = 0

    def draw(self, fractions: np.ndarray) -> np.ndarray:
        self._admit()
        slots = self._tree.find(fractions * self._tree.total)
        return self.rows.oldest + (slots - self.rows.oldest) % self.rows.capacity

    def spread(self, fractions: np.ndarray) -> np.ndarray:
        """One draw from each of equal slices of the total priority."""
        return (np.arange(fractions.shape[-1]) + fractions) / fractions.shape[-1]

    def weights(self, ids: np.ndarray, step: int) -> np.ndarray:
        beta = self.beta_start + min(1.0, step / self.beta_steps) * (self.beta_end - self.beta_start)
        weights = self._tree.get(ids % self.rows.capacity) ** -beta
        return (weights / weights.max(axis=-1, keepdims=True)).astype(np.float32)

    def update_priorities(self, ids: np.ndarray, errors: np.ndarray) -> None:
        self._admit()
        still_here = ids >= self.rows.oldest
        priorities = ((errors[still_here].astype(np.float64) + _MIN_ERROR) ** self.alpha).astype(np.float32)
        self._tree.set(ids[still_here] % self.rows.capacity, priorities)
        self._highest = float(priorities.max(initial=self._highest))

    def load_errors(self, errors: np.ndarray, highest: float) -> None:
        self.set_state({"priorities": errors**self.alpha, "highest": highest**self.alpha})

    def get_state(self) -> State:
        self._admit()
        ring, count = self._tree.leaves[: self.rows.capacity], self.rows.end - self.rows.oldest
        older = ring[self.rows.oldest % self.rows.capacity :][:count]
        oldest_first = np.concatenate([older, ring[: count - len(older)]], dtype=np.float32)
        return {"priorities": oldest_first, "highest": self._highest}

    def set_state(self, state: State) -> None:
        """Rows without a saved priority, as after a fork of a uniform run, count as new."""
        self._tree, self._highest, self._admitted = SumTree(self.rows.capacity), state["highest"], 0
        ids = np.arange(max(self.rows.oldest, self.rows.end - len(state["priorities"])), self.rows.end)
        if len(ids):
            self._tree.set(ids % self.rows.capacity, state["priorities"][-len(ids) :])
            self._admitted = self.rows.end

    def _admit(self) -> None:
        """Enters all new rows in one go. When that happens changes nothing, as `_highest` changes only after."""
        ids = np.arange(max(self._admitted, self.rows.oldest), self.rows.end)
        if len(ids):
            closes = self.rows.read("terminated", ids) | self.rows.read("truncated", ids)
            self._tree.set(ids % self.rows.capacity, np.where(closes, 0.0, self._highest))
            self._admitted = self.rows.end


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
