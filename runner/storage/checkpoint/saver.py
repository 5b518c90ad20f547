"""Saves in the background. The loop pauses only to take a snapshot."""

import copy
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from runner.interface.state import State, snapshot
from runner.storage.checkpoint.catalog import Kind
from runner.storage.checkpoint.manifest import Record
from runner.storage.checkpoint.store import Store


class Saver:
    """One save runs at a time, so they reach the disk in order and only one snapshot is held."""

    def __init__(
        self, store: Store, before_commit: Callable[[Record], None], require_finite: Callable[[State], None]
    ) -> None:
        self._store = store
        self._before_commit = before_commit
        self._require_finite = require_finite
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="saver")
        self._running: Future[None] | None = None

    def save(self, kind: Kind, record: Record, policy: Mapping[str, Any], state: State | None = None) -> None:
        self.wait()
        self._running = self._thread.submit(self._write, kind, copy.deepcopy(record), snapshot(policy), snapshot(state))

    @property
    def is_idle(self) -> bool:
        running = self._running
        return running is None or running.done()

    def poll(self) -> None:
        """Raises the error of a save that has failed."""
        if self.is_idle:
            self.wait()

    def wait(self) -> None:
        if self._running is not None:
            self._running.result()
            self._running = None

    def close(self) -> None:
        self._thread.shutdown()

    def _write(self, kind: Kind, record: Record, policy: Mapping[str, Any], state: State | None) -> None:
        self._require_finite({"policy": policy, **(state or {})})
        self._before_commit(record)
        if kind == "best":
            self._store.commit_if_best(record, policy)
        else:
            self._store.commit(kind, record, policy, state)
