"""Cuts a finished run down to its policies and logs."""

import dataclasses
import os
import socket
from pathlib import Path

from runner.storage.checkpoint import catalog
from runner.storage.checkpoint.bookkeeping import Bookkeeping, Goal
from runner.storage.checkpoint.files import POLICY, Checkpoint
from runner.storage.checkpoint.manifest import MANIFEST, Record, event_at
from runner.storage.checkpoint.store import Store
from runner.storage.lock import RunLock
from runner.storage.witnesses import WITNESSES
from runner.system import disk
from runner.system.errors import BusyError, DiskError


def spare_bytes(run: Path) -> int:
    """What `prune` would free. A file that checkpoints share counts once."""
    return sum({found.st_ino: found.st_size for found in map(os.lstat, _spare_files(run))}.values())


def _spare_files(run: Path) -> list[Path]:
    return [
        path
        for age, entry in enumerate(catalog.entries(run, "step"))
        for path in entry.path.iterdir()
        if age or path.name not in (POLICY, MANIFEST)
    ]


def prune(run: Path) -> None:
    """Replaces all of the run's whole checkpoints by its final policy."""
    with RunLock(run) as lock:
        checkpoint = Checkpoint.open(catalog.entries(run, "step")[0].path)
        record = checkpoint.record
        if not Bookkeeping.read(record.bookkeeping).is_finished(record.step, Goal.of(record.fingerprint)):
            raise BusyError("The run has been extended, so it is no longer finished.")
        checkpoint.read_policy()  # Verified before anything is deleted.
        try:
            _commit_policy(run, checkpoint, lock)
        except DiskError:
            # A full disk has no room even for a manifest, so delete first. An interrupted prune can be redone.
            with disk.writing(run):
                for path in _spare_files(run):
                    path.unlink()
            _commit_policy(run, checkpoint, lock)


def _commit_policy(run: Path, checkpoint: Checkpoint, lock: RunLock) -> None:
    lock.claim()
    store = Store(run, 1, lock.check, checkpoint)
    if checkpoint.is_whole:
        store.commit_policy_of(checkpoint, _with_prune_event(checkpoint.record))
    store.prune()
    with disk.writing(run):
        (run / WITNESSES).unlink(missing_ok=True)


def _with_prune_event(record: Record) -> Record:
    event = event_at(record.step, record.fingerprint) | {"host": socket.gethostname(), "event": "prune"}
    return dataclasses.replace(record, history=[*record.history, event])
