"""The actions since a journal's restore point. Full chunks are stored as blobs, so a save writes only what is new."""

from collections.abc import Iterator

import numpy as np

from runner.interface.specs import Actions
from runner.interface.state import Blob, State

_CHUNK_BYTES = 2**17


class ActionLog:
    def __init__(self, spec: Actions) -> None:
        self.steps = 0
        self._spec = spec
        self._full: list[Blob] = []
        self._open = bytearray()

    def append(self, action: np.ndarray) -> None:
        self.steps += 1
        self._open += action.tobytes()
        if len(self._open) >= _CHUNK_BYTES:
            self._full.append(Blob({"actions": self._open_actions()}))
            self._open = bytearray()

    def get_state(self) -> State:
        return {"earlier_actions": list(self._full), "actions": self._open_actions()}

    def _open_actions(self) -> np.ndarray:
        return np.frombuffer(bytes(self._open), self._spec.dtype).reshape(-1, *self._spec.shape)


def _chunks(state: State) -> list[np.ndarray]:
    return [*(blob.arrays["actions"] for blob in state["earlier_actions"]), state["actions"]]


def saved_actions(state: State) -> Iterator[np.ndarray]:
    return (action for chunk in _chunks(state) for action in chunk)


def saved_steps(state: State) -> int:
    return sum(map(len, _chunks(state)))
