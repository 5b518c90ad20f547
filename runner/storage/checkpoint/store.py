"""Adds checkpoints to a run atomically, and removes those no longer wanted."""

import contextlib
import errno
import math
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from runner.interface.state import State
from runner.storage import witnesses
from runner.storage.checkpoint import catalog
from runner.storage.checkpoint.files import POLICY, Checkpoint, write_checkpoint
from runner.storage.checkpoint.manifest import MANIFEST, Manifest, Record
from runner.system import disk

_SCRATCH = ".tmp-"

WitnessSource: TypeAlias = Callable[[], Mapping[str, Any]]


class Store:
    """Writes and removes a run's checkpoints. Only the process that holds the run's lock has a store.

    Args:
        keep: How many whole checkpoints to keep.
        check_writer: Raises if another process has taken over the run.
        latest: The whole checkpoint that this process last wrote or verified.
    """

    def __init__(self, run: Path, keep: int, check_writer: Callable[[], None], latest: Checkpoint | None) -> None:
        self.latest = latest
        self._run = run
        self._folder = run / catalog.CHECKPOINTS
        self._keep = keep
        self._check_writer = check_writer
        self._witnessed: tuple[Manifest, int] | None = None

    def commit(
        self,
        kind: catalog.Kind,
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
        if witness["rows"] and self._witnessed != (manifest, len(witness["rows"])):
            self._check_writer()
            witnesses.write(self._run, manifest, witness, self._keep)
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

    def _commit(self, kind: catalog.Kind, step: int, write: Callable[[Path], Manifest]) -> None:
        staging = self._scratch_path()
        try:
            with disk.writing(self._folder), self._detecting_takeover():
                disk.make_folder(self._folder)
                os.mkdir(staging)
                manifest = write(staging)
                self._check_writer()
                path = catalog.next_path(self._run, kind, step)
                disk.rename(staging, path)
                disk.sync_path(self._folder)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        if kind == "step":
            self.latest = Checkpoint.just_written(path, manifest)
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
        best, score = catalog.best(self._run), record.bookkeeping["score"]
        if not math.isnan(score) and (best is None or score > best.record.bookkeeping["score"]):
            self.commit("best", record, policy, None)

    def set_aside(self, paths: Iterable[Path], label: str) -> None:
        """Renames checkpoints so that the run ignores them. They are never deleted."""
        with disk.writing(self._folder):
            for path in paths:
                disk.rename(path, disk.unused_name(path.with_name(f"{label}-{path.name}")))

    def prune(self) -> None:
        """Removes unwanted checkpoints and the leftovers of killed saves.

        Errors are ignored: removal can fail, as on NFS while a reader has a file open.
        """
        with contextlib.suppress(OSError):
            # Listed before the check, so that a writer that is suspended after it cannot delete its successor's files.
            leftovers = list(self._folder.glob(f"{_SCRATCH}*"))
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
        best = [each.path for flag in (True, False) if (each := catalog.best(self._run, with_final=flag))]
        unwanted = [each.path for each in catalog.readable(self._run, "best") if best and each.path not in best]
        limits: dict[catalog.Kind, int | None] = {"step": self._keep, "milestone": None}
        for kind, limit in limits.items():
            found = catalog.entries(self._run, kind)
            last_of_step = {entry.step: entry.path for entry in reversed(found)}
            kept = [last_of_step[step] for step in sorted(last_of_step, reverse=True)[:limit]]
            unwanted += [entry.path for entry in found if entry.path not in kept]
        return unwanted

    def _scratch_path(self) -> Path:
        return self._folder / f"{_SCRATCH}{uuid.uuid4().hex}"
