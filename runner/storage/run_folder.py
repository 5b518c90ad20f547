"""The one writer of a run."""

import contextlib
import dataclasses
import io
import json
import os
import shutil
import socket
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.storage import layout
from runner.storage.checkpoint import Checkpoint
from runner.storage.finding import holds_run
from runner.storage.layout import CHECKPOINTS, METRICS, Failure, Location, MirrorNote
from runner.storage.lock import RunLock
from runner.storage.record import Bookkeeping, Goal, event_at
from runner.storage.saved_run import SavedRun
from runner.storage.store import Store, next_path
from runner.system import disk
from runner.system.console import say
from runner.system.errors import BusyError, DiskError, require

if TYPE_CHECKING:
    from runner.storage.metrics_log import MetricsLog


class RunFolder:
    """Use it as a context manager. Acquire its `lock` before reading what will be resumed, and claim it before writing.

    Only the notes of a failure, which lie beside the run, and that of the mirror's uploader need neither.
    A folder that `is_shared` may also hold a script's own files.
    """

    def __init__(self, folder: Location | Path, *, is_shared: bool = False) -> None:
        self._is_shared = is_shared
        self.saved = SavedRun(folder)
        self.path = self.saved.path
        self.lock = RunLock(self.path)

    def __str__(self) -> str:
        return str(self.saved)

    def __enter__(self) -> "RunFolder":
        self._existed = os.path.lexists(self.path)
        return self

    def __exit__(self, *_: object) -> None:
        self.lock.release()
        if not self._existed:
            with contextlib.suppress(OSError):
                self.path.rmdir()  # Unless a run has come of it.

    def holds_run(self) -> bool:
        return holds_run(self.saved, is_shared=self._is_shared)

    def make(self) -> None:
        """Creates the folder if need be, and locks it."""
        with disk.writing(self.path):
            disk.make_folder(self.path.resolve())
        self.lock.acquire()

    def make_for_a_new_run(self, *, replaces_a_run: bool) -> None:
        if replaces_a_run:
            say(f"Moved the old run to {self._move_aside()}.")
            self.lock.release()
            self.lock = RunLock(self.path)
        self.make()
        if self.holds_run():
            raise BusyError(f"Another process has started a run in {self} meanwhile. Start again to resume it.")

    # The checkpoints.

    def store(self, keep: int, latest: Checkpoint | None) -> Store:
        return Store(self.saved, keep, self.lock.check, latest)

    def set_aside(self, checkpoints: Iterable[Path], label: str) -> None:
        """Renames them so that the run ignores them. They are never deleted."""
        with disk.writing(self.path / CHECKPOINTS):
            for path in checkpoints:
                disk.rename(path, disk.unused_name(path.with_name(f"{label}-{path.name}")))

    def take_checkpoints(self, scratch: SavedRun, folders: Sequence[Path]) -> None:
        """For a folder that has none: moves these in with one rename, which makes it a run."""
        with disk.writing(self.path):
            for entry in scratch.entries():
                if entry.path not in folders:
                    shutil.rmtree(entry.path)
            for path in (*folders, scratch.path / CHECKPOINTS):
                disk.sync_path(path)
            disk.rename(scratch.path / CHECKPOINTS, self.path / CHECKPOINTS)
            disk.sync_path(self.path)

    def take_checkpoint(self, checkpoint: Checkpoint) -> Path:
        """Moves a whole one in, as the newest of its step. Returns where it now is."""
        target = next_path(self.saved, "step", checkpoint.record.step)
        self.take(checkpoint.path, target)
        return target

    def take(self, source: Path, target: Path) -> None:
        """Moves a file or folder in, from a scratch folder on the same disk."""
        with disk.writing(self.path):
            disk.sync_path(source)
            disk.rename(source, target)
            disk.sync_path(target.parent)

    def prune(self) -> None:
        """Replaces all whole checkpoints of a finished run by its final policy. It locks and claims the folder."""
        self.lock.acquire()
        checkpoint = self.saved.open(self.saved.entries("step")[0])
        record = checkpoint.record
        if not Bookkeeping.read(record.bookkeeping).is_finished(record.step, Goal.of(record.fingerprint)):
            raise BusyError("The run has been extended, so it is no longer finished.")
        checkpoint.read_policy()  # Verified before anything is deleted.
        try:
            self._keep_only_the_policy(checkpoint)
        except DiskError:
            # A full disk has no room even for a manifest, so delete first. An interrupted prune can be redone.
            with disk.writing(self.path):
                for path in self.saved.spare_files():
                    path.unlink()
            self._keep_only_the_policy(checkpoint)

    # The log, the config and the code.

    def log(self, lines: int) -> "MetricsLog":
        from runner.storage.metrics_log import MetricsLog  # It loads TensorBoard, which a sweep can do without.

        return MetricsLog(self.path, lines)

    def replace_log(self, lines: Iterable[Mapping[str, Any]]) -> None:
        with disk.writing(self.path):
            disk.replace_file(self.path / METRICS, disk.in_batches(json.dumps(line).encode() + b"\n" for line in lines))

    def write_config(self, text: str) -> None:
        with disk.writing(self.path):
            disk.replace_file(self.path / layout.CONFIG, text.encode())

    def add_code(self, texts: Mapping[str, bytes]) -> None:
        known = self.saved.code()
        if texts.keys() <= known.keys():
            return
        data = io.BytesIO()
        with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, text in ({**texts} | known).items():
                archive.writestr(name, text)
        with disk.writing(self.path / layout.CODE):
            disk.replace_file(self.path / layout.CODE, data.getvalue())

    # The notes. They only inform `status` and `sweep`, so a failure to write one is ignored.

    def note_stop(self, reason: str | None) -> None:
        """None removes the note."""
        with contextlib.suppress(OSError):
            if reason:
                (self.path / layout.STOP_NOTE).write_text(reason)
            else:
                (self.path / layout.STOP_NOTE).unlink()

    def note_failure(self, failure: Failure | None) -> None:
        """None removes the note."""
        note = layout.failure_note(self.path)
        with contextlib.suppress(OSError):
            if failure:
                note.parent.mkdir(exist_ok=True)
                noted = {**failure._asdict(), "checkpoint": self.saved.newest_name()}
                disk.replace_file(note, json.dumps(noted).encode())
            else:
                note.unlink()
                note.parent.rmdir()

    def note_mirror(self, note: MirrorNote) -> None:
        with contextlib.suppress(OSError):
            disk.replace_file(self.path / layout.MIRROR_NOTE, json.dumps(note._asdict()).encode())

    def _move_aside(self) -> Path:
        folder = self.path.resolve()
        require(
            not Path.cwd().is_relative_to(folder) and not os.path.ismount(folder),
            f"--fresh cannot move {folder}: it is the working folder or a mount point. Use another --base_dir.",
        )
        target = disk.unused_name(folder.with_name(f"{folder.name}.old"))
        with disk.writing(folder.parent):
            disk.rename(folder, target)
        return target

    def _keep_only_the_policy(self, checkpoint: Checkpoint) -> None:
        self.lock.claim()
        store, record = self.store(1, checkpoint), checkpoint.record
        if checkpoint.is_whole:
            event = event_at(record.step, record.fingerprint) | {"host": socket.gethostname(), "event": "prune"}
            store.commit_policy_of(checkpoint, dataclasses.replace(record, history=[*record.history, event]))
        store.prune()
        with disk.writing(self.path):
            (self.path / layout.WITNESSES).unlink(missing_ok=True)
