"""Saves in the background. The loop pauses only to take a snapshot."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from runner.interface.state import State
from runner.storage.checkpoint.catalog import Kind
from runner.storage.checkpoint.manifest import Record
from runner.storage.checkpoint.store import Store, WitnessSource

# A save is renamed once its witness is whole, so that a kill leaves hardly any checkpoint that cannot be verified.
_SECONDS_FOR_THE_WITNESS = 2.0


class Saver:
    """One save runs at a time, so they reach the disk in order. What it is given must not change afterwards."""

    def __init__(
        self, store: Store, before_commit: Callable[[Record], None], require_finite: Callable[[State], None]
    ) -> None:
        self._store = store
        self._before_commit = before_commit
        self._require_finite = require_finite
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="saver")
        self._running: list[Future[None]] = []
        self._may_commit = threading.Event()

    def save(
        self,
        kind: Kind,
        record: Record,
        policy: Mapping[str, Any],
        state: State | None = None,
        witness: WitnessSource | None = None,
    ) -> None:
        def when_whole() -> Mapping[str, Any]:
            assert witness
            self._may_commit.wait(_SECONDS_FOR_THE_WITNESS)
            return witness()

        self.wait()
        self._may_commit.clear()
        self._running.append(self._thread.submit(self._write, kind, record, policy, state, witness and when_whole))

    def add_witness(self, witness: Mapping[str, Any]) -> None:
        """For the last whole save. It does not wait for that."""
        self._may_commit.set()
        self._running.append(self._thread.submit(self._store.add_witness, witness))

    @property
    def is_idle(self) -> bool:
        return all(each.done() for each in self._running)

    def poll(self) -> None:
        """Raises the error of a save that has failed."""
        if self._running and self.is_idle:
            self.wait()

    def wait(self) -> None:
        self._may_commit.set()
        for each in self._running:
            each.result()
        self._running = []

    def close(self) -> None:
        self._may_commit.set()
        self._thread.shutdown()

    def _write(
        self, kind: Kind, record: Record, policy: Mapping[str, Any], state: State | None, witness: WitnessSource | None
    ) -> None:
        self._require_finite({"policy": policy, **(state or {})})
        self._before_commit(record)
        if kind == "best":
            self._store.commit_if_best(record, policy)
        else:
            self._store.commit(kind, record, policy, state, witness)
