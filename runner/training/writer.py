"""Where a loop's lines, saves and messages go. It holds them back until the run's folder may be changed."""

import collections
import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from runner.callbacks.calling import Callbacks
from runner.fingerprint.usage import USAGE, WRITTEN
from runner.interface.state import Blob, State, TensorCopy, snapshot, walk
from runner.storage.checkpoint.catalog import Kind
from runner.storage.checkpoint.manifest import Record
from runner.storage.checkpoint.saver import Saver
from runner.storage.lock import RunLock
from runner.storage.metrics_log import MetricsLog
from runner.system.console import say
from runner.training.witnessing import Recorder

_MAX_HELD_BYTES = 2**29


class Writer:
    """`keep` is `Checkpoints.keep`."""

    _record: Record
    _log: MetricsLog
    _saver: Saver
    _lock: RunLock

    def __init__(self, callbacks: Callbacks, keep: int) -> None:
        self._callbacks, self._keep = callbacks, keep
        self._held_saves: dict[Callable[[], object], Callable[[], int]] = {}  # Each can tell its size.
        self._held: list[Callable[[], object]] | None = []

    @property
    def is_idle(self) -> bool:
        return self._held is not None or self._saver.is_idle

    def open(self, record: Record, log: MetricsLog, saver: Saver, lock: RunLock) -> None:
        """Commits the first save alone, which makes the folder a run or adds the resume to its history."""
        assert self._held
        self._record, self._log, self._saver, self._lock = record, log, saver, lock
        self._held.pop(0)()
        saver.wait()

    def release(self) -> None:
        """Writes all else that was held back. The log must be open."""
        held, self._held, self._held_saves = collections.deque(self._held or ()), None, {}
        while held:
            held.popleft()()

    def add_line(self, step: int, kind: str, values: Mapping[str, float]) -> str | None:
        """Returns the name of a callback that asks to stop."""
        if self._held is not None:
            self._held.append(functools.partial(self.add_line, step, kind, values))
            return None
        return self._callbacks.show(self._log.add(step, kind, values))

    def say(self, message: str) -> None:
        self._do(functools.partial(say, message))

    def save(
        self,
        kind: Kind,
        step: int,
        bookkeeping: dict[str, Any],
        policy: Mapping[str, Any],
        state: State | None = None,
        recorder: Recorder | None = None,
    ) -> None:
        """Copies what it is given."""
        if self._held is None:
            self._saver.wait()  # So that only one copy of the state is held.
        copies = copy.deepcopy(bookkeeping), snapshot(policy), snapshot(state)
        write = functools.partial(self._save, kind, step, *copies, recorder)
        if self._held and kind == "step":
            self._held_saves[write] = functools.cache(lambda: sum(_bytes_in(leaf) for _, leaf in walk(copies[1:])))
            sizes = self._held_saves.values()
            while len(sizes) > self._keep and sum(size() for size in sizes) > _MAX_HELD_BYTES:
                self._held.remove(oldest := next(iter(self._held_saves)))  # It would soon be deleted anyway.
                del self._held_saves[oldest]
        self._do(write)

    def add_witness(self, recorder: Recorder) -> None:
        """For the last whole save. One that is held back takes its witness along."""
        if self._held is None:
            self._saver.add_witness(recorder.so_far())

    def poll(self) -> None:
        """Raises if a save has failed, or another process has taken over the run."""
        if self._held is None:
            self._saver.poll()
            if self._lock.is_lost:
                self._lock.check()

    @property
    def has_lost_lock(self) -> bool:
        return self._held is None and self._lock.is_lost

    def wait(self) -> None:
        if self._held is None:
            self._saver.wait()

    def _do(self, write: Callable[[], object]) -> None:
        if self._held is None:
            write()
        else:
            self._held.append(write)

    def _save(
        self, kind: Kind, step: int, bookkeeping: dict[str, Any], policy: Any, state: Any, recorder: Recorder | None
    ) -> None:
        # The first value of each key is kept, unless files have since turned out to be the run's own output.
        known = self._record.fingerprint
        fingerprint = known | {
            key: value
            for key, value in USAGE.found().items()
            if key not in known or value == WRITTEN or ("*" in key and known[key] != WRITTEN)
        }
        if kind == "step":
            bookkeeping["log_lines"] = self._log.lines
        record = dataclasses.replace(self._record, step=step, fingerprint=fingerprint, bookkeeping=bookkeeping)
        self._saver.save(kind, record, policy, state, recorder.so_far if recorder else None)


def _bytes_in(leaf: Any) -> int:
    arrays = leaf.arrays.values() if isinstance(leaf, Blob) else [leaf] * isinstance(leaf, np.ndarray | TensorCopy)
    return sum(np.asarray(each).nbytes for each in arrays)
