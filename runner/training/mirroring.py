"""Fetches a run from its mirror, and takes the mirror's lease only once the resume is allowed."""

import contextlib
import shutil
import tempfile
from pathlib import Path

from runner.mirror import lease
from runner.mirror.bucket import Bucket
from runner.mirror.fetching import SCRATCH, Fetch
from runner.mirror.link import Link
from runner.mirror.manifest import FILES
from runner.mirror.view import View
from runner.storage.checkpoint.files import Checkpoint
from runner.storage.lock import RunLock
from runner.system import disk, stopping
from runner.system.console import say
from runner.system.errors import MirrorError, RefusedError, require
from runner.system.stopping import Stop
from runner.training.request import Request


class Mirroring:
    """`fetch` is None if the mirror holds no run yet. Otherwise `lock` has been acquired, except in a dry run."""

    def __init__(self, run: Path, shown: Path, request: Request, lock: RunLock, cleanup: contextlib.ExitStack) -> None:
        assert request.mirror
        self._run, self._cleanup = run, cleanup
        self._bucket = Bucket(request.mirror)
        try:
            with stopping.slow_part(f"the wait for the mirror {request.mirror}", "Check that the mirror answers."):
                self.fetch = self._find_run(shown, request, lock)
        except MirrorError as error:
            raise MirrorError(
                f"{error.message}\nNothing was started, since the mirror may hold a newer state than {shown}. "
                "Check the URL, the network and your credentials. To train without it, leave out --mirror.",
                summary=error.message,
            ) from None

    def check_objects(self) -> None:
        """Reads the newest of the mirror, so that what is damaged goes up again while the folder still has it."""
        if self.fetch and not self.fetch.is_fetched:
            self._view.check_newest()

    def claim(self, keep: int, stop: Stop) -> Link:
        link = Link(self._run, lease.Lease.take(self._bucket, self._last_writer), keep, self._view.damaged, stop)
        self._cleanup.callback(link.close)
        return link

    def adopt(self) -> Checkpoint | None:
        return self.fetch.adopt() if self.fetch else None

    def _find_run(self, shown: Path, request: Request, lock: RunLock) -> Fetch | None:
        bucket = self._bucket
        require(
            not bucket.overlaps(self._run),
            f"--mirror {bucket.url} and the run folder {shown} overlap. Put the mirror on another disk.",
        )
        scratch = Path(tempfile.mkdtemp(prefix="mirror-")) if request.dry_run else self._run / SCRATCH
        if request.dry_run:
            self._cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        bucket.require_reachable()
        self._last_writer = lease.holder_of(bucket) if request.dry_run else lease.require_free(bucket)
        self._view = View(bucket, scratch)
        self._view.require_ours()
        # Objects without a manifest are those of a first upload that was killed, if its writer says so.
        had_run = self._last_writer.facts.get("step") or (not self._last_writer.turn and bucket.sizes(FILES))
        if not self._view.manifests and not had_run:
            say(f"The mirror {bucket.url} is new.")
            bucket.warn_if_deleted_objects_are_billed()
            return None
        if request.fresh:
            raise RefusedError(
                f"The mirror {bucket.url} holds a run, which --fresh leaves alone. Delete it, or use another --mirror."
            )
        if not request.dry_run:
            self._make_room(scratch, lock)
        return Fetch(self._run, shown, self._view)

    def _make_room(self, scratch: Path, lock: RunLock) -> None:
        with disk.writing(self._run):
            disk.make_folder(self._run.resolve())
        lock.acquire()
        self._cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
