"""Tells the user when a categorical head's support is too narrow for the task's returns."""

import numpy as np

from agents.dqn.heads import Categorical
from runner import Transitions, say

_ROUNDS_BETWEEN_LOOKS = 16
_LOOKS_IN_A_ROW = 5
_SHARE_OUTSIDE = 0.25


class SupportWatch:
    """It only reads, so it changes no bit and has no state to save."""

    def __init__(self, head: Categorical) -> None:
        self._head = head
        self._support = np.linspace(head.v_min, head.v_max, head.atoms)
        self._rounds = self._looks_in_a_row = 0

    def look(self, batches: Transitions, logits_tn: np.ndarray) -> None:
        """Speaks once, when much of the targets' probability has been cut off several times in a row."""
        self._rounds += 1
        if self._rounds % _ROUNDS_BETWEEN_LOOKS or self._looks_in_a_row == _LOOKS_IN_A_ROW:
            return
        share = self._share_outside(batches.reward[0], batches.discount[0], batches.mask_tn[0], logits_tn[0])
        self._looks_in_a_row = self._looks_in_a_row + 1 if share > _SHARE_OUTSIDE else 0
        if self._looks_in_a_row == _LOOKS_IN_A_ROW:
            say(
                f"{share:.0%} of the target returns fall outside the support, {self._head.v_min:g} to "
                f"{self._head.v_max:g}, where the agent cannot tell them apart. Start a run with Categorical.v_min "
                "and Categorical.v_max that span the discounted return."
            )

    def _share_outside(self, reward: np.ndarray, discount: np.ndarray, mask: np.ndarray, logits: np.ndarray) -> float:
        weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
        probabilities = weights / weights.sum(axis=-1, keepdims=True)
        best = np.where(mask, probabilities @ self._support, -np.inf).argmax(axis=1)
        moved = reward[:, None] + discount[:, None] * self._support
        excess = np.maximum(moved - self._head.v_max, self._head.v_min - moved)
        is_outside = excess > 1e-4 * (self._head.v_max - self._head.v_min)
        return float((probabilities[np.arange(len(best)), best] * is_outside).sum(axis=1).mean())
