"""The part of `RunFolder` that adds checkpoints, atomically and in the background, and removes unwanted ones."""

import contextlib
import errno
import hashlib
import json
import math
import os
import shutil
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeAlias

from runner.interface.state import State
from runner.storage.checkpoint import Checkpoint, write_checkpoint
from runner.storage.layout import CHECKPOINTS, MANIFEST, POLICY, SCRATCH, WITNESSES, Kind
from runner.storage.manifest import Manifest
from runner.storage.record import Record
from runner.storage.saved_run import SavedRun
from runner.system import disk

# A save is renamed once its witness is whole, so that a kill leaves hardly any checkpoint that cannot be verified.
_SECONDS_FOR_THE_WITNESS = 2.0

WitnessSource: TypeAlias = Callable[[], Mapping[str, Any]]


class Store:
    """Writes and removes a run's checkpoints. Only the process that holds the run's lock has a store.

    Args:
        keep: How many whole checkpoints to keep.
        check_writer: Raises if another process has taken over the run.
        latest: The whole checkpoint that this process last wrote or verified.
    """

    def __init__(self, run: SavedRun, keep: int, check_writer: Callable[[], None], latest: Checkpoint | None) -> None:
        self.latest = latest
        self._run = run
        self._folder = run.path / CHECKPOINTS
        self._keep = keep
        self._check_writer = check_writer
        self._witnessed: tuple[Manifest, int] | None = None

    def commit(
        self,
        kind: Kind,
        record: Record,
        policy: Mapping[str, Any],
        state: State | None,
        witness: WitnessSource | None = None,
    ) -> None:
        def write(staging: Path) -> Manifest:
            manifest = write_checkpoint(staging, record, policy, state, self.latest)
            if witness and self.latest:  # Until then the folder is no run, and must stay empty.
                self._write_witness(manifest, witness())
            return manifest

        self._commit(kind, record.step, write)

    def add_witness(self, witness: Mapping[str, Any]) -> None:
        if self.latest and self.latest.record.step == witness["step"]:  # Otherwise its save has failed.
            self._write_witness(self.latest.manifest, witness)

    def _write_witness(self, manifest: Manifest, witness: Mapping[str, Any]) -> None:
        """A failure is ignored, as it costs only the comparison."""
        if witness["rows"] and self._witnessed != (manifest, len(witness["rows"])):
            self._check_writer()
            key, text = manifest.key(), json.dumps(witness)
            others = [line for other, line in self._run.witness_lines().items() if other != key]
            line = f'["{key}", "{hashlib.sha256(text.encode()).hexdigest()}", {text}]\n'.encode()
            with contextlib.suppress(OSError):
                disk.replace_file(self._run.path / WITNESSES, [*others[-self._keep :], line])
            self._witnessed = manifest, len(witness["rows"])

    def commit_policy_of(self, whole: Checkpoint, record: Record) -> None:
        """Replaces a whole checkpoint by its policy alone. The digest is kept, so that runs can still be compared."""

        def write(staging: Path) -> Manifest:
            manifest = Manifest(record, whole.manifest.digest, {POLICY: whole.manifest.files[POLICY]})
            # A disk that needs pruning may have no room for a copy.
            disk.link_or_copy(whole.path / POLICY, staging / POLICY)
            disk.write_file(staging / MANIFEST, [manifest.encode()])
            disk.sync_path(staging)
            return manifest

        self._commit("step", record.step, write)

    def _commit(self, kind: Kind, step: int, write: Callable[[Path], Manifest]) -> None:
        staging = self._scratch_path()
        try:
            with disk.writing(self._folder), self._detecting_takeover():
                disk.make_folder(self._folder)
                os.mkdir(staging)
                manifest = write(staging)
                self._check_writer()
                path = next_path(self._run, kind, step)
                disk.rename(staging, path)
                disk.sync_path(self._folder)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        if kind == "step":
            self.latest = Checkpoint.just_written(self._run.location.at(path), manifest)
        self.prune()

    @contextlib.contextmanager
    def _detecting_takeover(self) -> Iterator[None]:
        """Checks whether another process has taken over the run, if files go missing during a save.

        A new writer deletes the unfinished save of a suspended one, which then gets ENOENT or, on NFS, ESTALE.
        """
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):
                self._check_writer()
            raise

    def commit_if_best(self, record: Record, policy: Mapping[str, Any]) -> None:
        best, score = self._run.best(), record.bookkeeping["score"]
        if not math.isnan(score) and (best is None or score > best.record.bookkeeping["score"]):
            self.commit("best", record, policy, None)

    def prune(self) -> None:
        """Removes unwanted checkpoints and the leftovers of killed saves.

        Errors are ignored: removal can fail, as on NFS while a reader has a file open.
        """
        with contextlib.suppress(OSError):
            # Listed before the check, so that a writer that is suspended after it cannot delete its successor's files.
            leftovers = list(self._folder.glob(f"{SCRATCH}*"))
            scratch_names = {path: self._scratch_path() for path in self._unwanted()}
            self._check_writer()
            if scratch_names:
                # Renamed first, so that a half-deleted folder never looks like a checkpoint.
                for path, scratch in scratch_names.items():
                    disk.rename(path, scratch)
                disk.sync_path(self._folder)
            for path in (*leftovers, *scratch_names.values()):
                shutil.rmtree(path, ignore_errors=True)

    def _unwanted(self) -> list[Path]:
        best = [each.path for flag in (True, False) if (each := self._run.best(with_final=flag))]
        unwanted = [each.path for each in self._run.checkpoints("best") if best and each.path not in best]
        limits: dict[Kind, int | None] = {"step": self._keep, "milestone": None}
        for kind, limit in limits.items():
            found = self._run.entries(kind)
            last_of_step = {entry.step: entry.path for entry in reversed(found)}
            kept = [last_of_step[step] for step in sorted(last_of_step, reverse=True)[:limit]]
            unwanted += [entry.path for entry in found if entry.path not in kept]
        return unwanted

    def _scratch_path(self) -> Path:
        return self._folder / f"{SCRATCH}{uuid.uuid4().hex}"


def next_path(run: SavedRun, kind: Kind, step: int) -> Path:
    repeats = [entry.repeat for entry in run.entries(kind) if entry.step == step]
    return run.path / CHECKPOINTS / (f"{kind}-{step:010}" + (f".{max(repeats) + 1}" if repeats else ""))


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
