"""The actions since a journal's restore point. Full chunks are stored as blobs, so a save writes only what is new."""

import numpy as np

from runner.interface.specs import Actions
from runner.interface.state import FOUND, Blob, State

_CHUNK_BYTES = 2**17


class ActionLog:
    def __init__(self, spec: Actions) -> None:
        self.steps = 0
        self._spec = spec
        self._full: list[Blob] = []
        self._open = bytearray()

    def append(self, actions: np.ndarray, steps: int = 1) -> None:
        """One action, or those of several `steps`."""
        self.steps += steps
        self._open += actions.tobytes()
        while len(self._open) >= _CHUNK_BYTES:
            size = _CHUNK_BYTES + -_CHUNK_BYTES % (actions.nbytes // steps)  # Whole actions.
            self._full.append(Blob({"actions": self._as_actions(self._open[:size])}))
            del self._open[:size]

    def get_state(self) -> State:
        return {"earlier_actions": list(self._full), "actions": self._as_actions(self._open)}

    def _as_actions(self, data: bytearray) -> np.ndarray:
        return np.frombuffer(bytes(data), self._spec.dtype).reshape(-1, *self._spec.shape)


def _chunks(state: State) -> list[np.ndarray]:
    return [*(blob.arrays["actions"] for blob in state["earlier_actions"]), state["actions"]]


def saved_actions(state: State) -> np.ndarray:
    return np.concatenate(_chunks(state))


def saved_steps(state: State) -> int:
    """Those that a resume replays: without the ones before the journal's shortcut."""
    return sum(map(len, _chunks(state))) - (int(state[FOUND]["steps"]) if FOUND in state else 0)
