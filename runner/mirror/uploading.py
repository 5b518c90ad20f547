"""The process that keeps a mirror up to its run's newest checkpoint. `link.py` is the run's side.

It renews the lease only while the run's commands arrive, so that a frozen run loses its mirror as a dead one does.
"""

import contextlib
import dataclasses
import functools
import hashlib
import os
import resource
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NoReturn

from runner.mirror.bucket import Bucket
from runner.mirror.lease import Lease
from runner.mirror.manifest import (
    FILES,
    FOLDERS,
    LOOSE_FILES,
    MANIFEST_NAME,
    MANIFESTS,
    Copy,
    MirrorManifest,
    Part,
    in_force,
    read_manifests,
    uses_of,
)
from runner.storage.checkpoint import Checkpoint
from runner.storage.layout import MANIFEST, METRICS, WITNESSES, MirrorNote
from runner.storage.run_folder import RunFolder
from runner.storage.saved_run import SavedRun
from runner.system.audit import stamp_of
from runner.system.console import say
from runner.system.errors import BusyError, DamageError, MirrorError
from runner.system.helper_process import Orders

# The log only grows, so all but its last part go up once.
_LOG_PART_BYTES = 2**18
_POLL_SECONDS = 0.2
_RETRY_SECONDS = (0.5, 1, 2, 5, 10)


class Uploader:
    """`damaged` names objects that are to be replaced, and `keep` is `Checkpoints.keep`."""

    def __init__(self, run: Path, lease: Lease, keep: int, damaged: Iterable[str]) -> None:
        self._run, self._lease, self._bucket, self._keep = run, lease, lease.bucket, keep
        found = read_manifests(self._bucket)
        self._manifests = in_force(found)
        # An earlier writer may be frozen just before it deletes its drops.
        self._unusable = {*damaged, *(name for each in found.values() if each for name in each.drops)}
        self._number = max((int(name[11:21]) for name in found if int(name[:10]) == lease.turn), default=0)

    def upload(self) -> MirrorManifest:
        """Raises DamageError if a local file is damaged, or was pruned before it could be opened."""
        stored = self._bucket.sizes(FILES)
        with contextlib.ExitStack() as files:
            snapshot = _Snapshot(self._run, self._usable(stored), files)
            for copy, read in snapshot.missing.items():
                name, data = f"{copy.sha256}.{copy.use}.{self._lease.turn}", read()
                self._bucket.write(f"{FILES}/{name}", data)
                stored[name] = len(data)
                self._unusable.discard(name)
        return self._commit(snapshot.manifest, stored, self._keep if snapshot.is_whole else 1)

    def _usable(self, stored: dict[str, int]) -> dict[tuple[Copy, int], str]:
        """The objects by content and size, so that one that was cut off does not count."""
        named = ((Copy.named(name), size, name) for name, size in sorted(stored.items()) if name not in self._unusable)
        return {(copy, size): name for copy, size, name in named if copy}

    def _commit(self, manifest: MirrorManifest, stored: dict[str, int], keep: int) -> MirrorManifest:
        self._number += 1
        name = f"{self._lease.turn:010}-{self._number:010}.json"
        kept = dict(list(in_force({name: manifest, **self._manifests}).items())[:keep])
        usable = self._usable(stored)
        needed = {usable.get((copy, part.bytes)) for each in kept.values() for copy, part in each.copies()}
        manifest = dataclasses.replace(manifest, drops=sorted(filter(Copy.named, stored.keys() - needed)))
        old = [each for each in self._bucket.sizes(MANIFESTS) if MANIFEST_NAME.fullmatch(each) and each not in kept]

        self._lease.check()
        self._bucket.write(f"{MANIFESTS}/{name}", manifest.encode())
        self._manifests, self._lease.facts["step"] = kept, manifest.step
        self._unusable.update(manifest.drops)
        # Either this finds the next writer, or that one finds the drops in the manifest and does without them.
        self._lease.check()
        self._bucket.delete([f"{FILES}/{each}" for each in manifest.drops])
        self._bucket.delete([f"{MANIFESTS}/{each}" for each in old])
        self._unusable.difference_update(manifest.drops)
        return manifest


class _Snapshot:
    """The run as it is now. The files that the mirror lacks are held open, so that the run may prune them meanwhile.

    Attributes:
        missing: A reader for each of those.
    """

    def __init__(self, run: Path, usable: dict[tuple[Copy, int], str], files: contextlib.ExitStack) -> None:
        self._run, self._usable, self._open_files = run, usable, files
        self._files: dict[str, list[Part]] = {}
        self.missing: dict[Copy, Callable[[], bytes]] = {}
        entries = SavedRun(run).entries()
        newest = next((entry.path for entry in entries if entry.kind == "step"), None)
        if newest is None:
            raise DamageError(f"{run} has no checkpoint.")
        checkpoint = self._add_checkpoint(newest)
        for path in (entry.path for entry in entries if entry.kind != "step"):
            self._add_policy(path)
        # After the checkpoint, so that the log has all of its lines.
        for name in LOOSE_FILES:
            with contextlib.suppress(FileNotFoundError):
                self._add_data(name, (run / name).read_bytes())
        record, self.is_whole = checkpoint.record, checkpoint.is_whole
        self.manifest = MirrorManifest(record.run, record.step, str(newest.relative_to(run)), self._files, [])

    def _add_policy(self, folder: Path) -> None:
        """A damaged policy is left out, so that it does not hold up the run's checkpoints."""
        before = dict(self._files), dict(self.missing)
        try:
            self._add_checkpoint(folder)
            for copy in self.missing.keys() - before[1].keys():
                self.missing[copy]()
        except DamageError:
            if not os.path.lexists(folder):
                raise
            self._files, self.missing = before

    def _add_checkpoint(self, folder: Path) -> Checkpoint:
        checkpoint, place = Checkpoint.open(folder), folder.relative_to(self._run)
        try:
            self._add_data(f"{place}/{MANIFEST}", (folder / MANIFEST).read_bytes())
            for name, entry in checkpoint.manifest.files.items():
                part = Part(entry.sha256, entry.bytes)
                if lacking := self._add_part(f"{place}/{name}", part):
                    descriptor = os.open(folder / name, os.O_RDONLY)
                    self._open_files.callback(os.close, descriptor)
                    self.missing |= dict.fromkeys(lacking, functools.partial(_read, descriptor, folder / name, part))
        except FileNotFoundError as error:
            raise DamageError(f"{error.filename} is missing.") from None
        return checkpoint

    def _add_data(self, path: str, data: bytes) -> None:
        for piece in _pieces_of_log(data) if path == METRICS else [data]:
            lacking = self._add_part(path, Part(hashlib.sha256(piece).hexdigest(), len(piece)))
            self.missing |= dict.fromkeys(lacking, functools.partial(bytes, piece))

    def _add_part(self, path: str, part: Part) -> list[Copy]:
        """Returns the copies of it that the mirror lacks."""
        self._files.setdefault(path, []).append(part)
        copies = (Copy(part.sha256, use) for use in uses_of(path))
        return [copy for copy in copies if (copy, part.bytes) not in self._usable]


def _read(descriptor: int, path: Path, part: Part) -> bytes:
    with open(descriptor, "rb", closefd=False) as file:
        file.seek(0)
        data = file.read()
    if not part.matches(data):
        raise DamageError(f"{path} does not match its checksum.")
    return data


def _pieces_of_log(data: bytes) -> list[bytes]:
    """Each ends with a line, so that losing one spoils no other."""
    pieces, start = [], 0
    while end := data.find(b"\n", start + _LOG_PART_BYTES) + 1:
        pieces.append(data[start:end])
        start = end
    return [*pieces, data[start:]]


def _beat(lease: Lease, orders: Orders) -> None:
    while orders.arrived.wait():
        orders.arrived.clear()
        try:
            with contextlib.suppress(MirrorError):
                lease.beat()
        except BusyError as error:
            _leave(error)
        time.sleep(lease.facts["heartbeat_seconds"])


def _saves_of(run: Path) -> tuple[object, ...]:
    """A run that stops writes the witness after its checkpoint."""
    return SavedRun(run).entries(), stamp_of(run / WITNESSES)


def _upload(lease: Lease, orders: Orders) -> None:
    """The commands are "wait", "upload" and "finish". After the last, it returns once the mirror has the last save."""
    task = orders.task
    folder, uploader, uploaded, failures = RunFolder(Path(task["run"])), None, None, 0
    run = folder.path
    note = MirrorNote(lease.bucket.url, lease.facts["step"])
    folder.note_mirror(note)
    while True:
        command, entries = orders.latest, _saves_of(run)
        if command == "finish" and entries == uploaded:
            return
        if command in (None, "wait") or entries == uploaded:
            time.sleep(_POLL_SECONDS)
            continue
        try:
            if failures and lease.bucket.is_folder:  # It may have been deleted.
                lease.bucket.require_reachable()
                lease.bucket.make_folders(FOLDERS)
            uploader = uploader or Uploader(run, lease, task["keep"], task["damaged"])
            manifest = uploader.upload()
        except (MirrorError, DamageError) as error:
            if isinstance(error, DamageError) and _saves_of(run) != entries:
                continue
            if isinstance(error, DamageError) and command == "finish":
                _leave(error)
            if not failures:
                say(f"{error.message}\nThe mirror is behind for now, and the upload will be tried again.")
            # The save may have arrived, if only the deleting of older ones failed.
            folder.note_mirror(note._replace(step=lease.facts["step"], problem=error.summary))
            time.sleep(_RETRY_SECONDS[min(failures, len(_RETRY_SECONDS) - 1)])
            failures += 1
            continue
        if failures:
            say(f"The mirror has caught up to step {manifest.step:,}.")
        note = MirrorNote(lease.bucket.url, manifest.step, Path(manifest.checkpoint).name)
        uploaded, failures = entries, 0
        folder.note_mirror(note)


def _leave(error: BusyError | DamageError) -> NoReturn:
    print(error.message, flush=True)
    os._exit(error.exit_status)


def main() -> NoReturn:
    orders = Orders()
    task = orders.task
    with contextlib.suppress(ValueError, OSError):  # A first upload holds every chunk open.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    lease = Lease(Bucket(task["url"]), task["turn"], task["facts"])
    threading.Thread(target=_beat, args=(lease, orders), daemon=True).start()
    try:
        _upload(lease, orders)
    except BusyError as error:
        _leave(error)
    with contextlib.suppress(MirrorError, BusyError):
        lease.release()
    os._exit(0)


if __name__ == "__main__":
    main()
