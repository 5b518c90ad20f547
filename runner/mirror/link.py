"""A run's link to its mirror: it fetches the run, takes the lease, starts the uploader, and waits for it at the end.

The uploader is a process, not a thread. The stores' clients draw from the global generators when they retry, which
would change the run's bits, and they would compete with the loop for the interpreter.
"""

import shutil
import subprocess
import tempfile
import threading
import time
from pathlib import Path

from runner.mirror import lease
from runner.mirror.bucket import Bucket
from runner.mirror.fetching import Fetch
from runner.mirror.manifest import FILES
from runner.mirror.view import View
from runner.storage.layout import SCRATCH
from runner.storage.run_folder import RunFolder
from runner.storage.saved_run import Recovered
from runner.system import stopping
from runner.system.console import say
from runner.system.errors import BusyError, DamageError, MirrorError, RefusedError, require
from runner.system.helper_process import Helper
from runner.system.stopping import Stop

# Within the 30 seconds that Slurm and Google's spot machines give between their signal and the kill.
SECONDS_AFTER_A_STOP = 20.0
_TICK_SECONDS = 1.0
_QUIET_SECONDS = 3.0


class Mirror:
    """Nothing is written to it before `claim`. If another machine then takes it over, it asks `stop` to end the run."""

    def __init__(self, url: str, folder: RunFolder, stop: Stop, *, dry_run: bool) -> None:
        self._bucket, self._folder, self._stop, self._is_dry_run = Bucket(url), folder, stop, dry_run
        self.url = self._bucket.url
        self._scratch: Path | None = None
        self._fetch: Fetch | None = None
        self._uploader: _Uploader | None = None

    def newest_intact(self, *, fresh: bool) -> Recovered | None:
        """Of the folder and the mirror together. None if the mirror is new, and otherwise the folder is now locked."""
        try:
            with stopping.slow_part(f"the wait for the mirror {self.url}", "Check that the mirror answers."):
                self._fetch = self._find_run(fresh)
        except MirrorError as error:
            raise MirrorError(
                f"{error.message}\nNothing was started, since the mirror may hold a newer state than {self._folder}. "
                "Check the URL, the network and your credentials. To train without it, leave out --mirror.",
                summary=error.message,
            ) from None
        return self._fetch.recovered if self._fetch else None

    def check_objects(self) -> None:
        """Reads the newest of the mirror, so that what is damaged goes up again while the folder still has it."""
        if self._fetch and not self._fetch.is_fetched:
            self._view.check_newest()

    def claim(self, keep: int) -> None:
        taken = lease.Lease.take(self._bucket, self._last_writer)
        task = {"run": self._folder.path, "url": self.url, "turn": taken.turn, "facts": taken.facts, "keep": keep}
        tick_seconds = min(_TICK_SECONDS, taken.facts["heartbeat_seconds"] / 2)
        self._uploader = _Uploader(task | {"damaged": sorted(self._view.damaged)}, tick_seconds, self._stop)

    def adopt(self) -> None:
        """Moves what was fetched into the folder, which must have been claimed."""
        if self._fetch:
            self._fetch.recovered.checkpoint = self._fetch.adopt(self._folder)

    @property
    def has_last_save(self) -> bool:
        return self._folder.saved.is_mirrored_to(self.url)

    def begin_uploads(self) -> None:
        assert self._uploader
        self._uploader.send("upload")

    def finish(self, *, until_uploaded: bool) -> bool:
        """Waits for the last upload, and returns whether it is done. With `until_uploaded`, it has no time limit."""
        assert self._uploader
        self._uploader.send("finish")
        began, deadline, has_said = time.monotonic(), None, False
        while self._uploader.is_alive() and (deadline is None or time.monotonic() < deadline):
            if deadline is None and (self._stop.reason or not until_uploaded):
                deadline = time.monotonic() + SECONDS_AFTER_A_STOP
            if not has_said and time.monotonic() - began > _QUIET_SECONDS:
                say(f"Waiting for the mirror {self.url} to get the last save.")
                has_said = True
            self._uploader.join(0.1)
        if self._uploader.failure:
            raise self._uploader.failure
        return self.has_last_save

    def close(self) -> None:
        if self._uploader:
            self._uploader.close()
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _find_run(self, fresh: bool) -> Fetch | None:
        bucket, folder = self._bucket, self._folder
        require(
            not bucket.overlaps(folder.path),
            f"--mirror {self.url} and the run folder {folder} overlap. Put the mirror on another disk.",
        )
        bucket.require_reachable()
        if self._is_dry_run:
            self._last_writer, self._scratch = lease.holder_of(bucket), Path(tempfile.mkdtemp(prefix="mirror-"))
        else:
            self._last_writer = lease.require_free(bucket)
        self._view = View(bucket, self._scratch or folder.path / f"{SCRATCH}mirror")
        self._view.require_ours()
        # Objects without a manifest are those of a first upload that was killed, if its writer says so.
        had_run = self._last_writer.facts.get("step") or (not self._last_writer.turn and bucket.sizes(FILES))
        if not self._view.manifests and not had_run:
            say(f"The mirror {self.url} is new.")
            bucket.warn_if_deleted_objects_are_billed()
            return None
        if fresh:
            raise RefusedError(
                f"The mirror {self.url} holds a run, which --fresh leaves alone. Delete it, or use another --mirror."
            )
        if not self._is_dry_run:
            folder.make()
            self._scratch = self._view.folder
        return Fetch(folder.saved, self._view)


class _Uploader(threading.Thread):
    """Keeps the uploader's process alive, and repeats the latest command to it, which shows that the run lives too."""

    def __init__(self, task: object, tick_seconds: float, stop: Stop) -> None:
        super().__init__(name="mirror", daemon=True)
        self.failure: BusyError | DamageError | None = None
        self._task, self._tick_seconds, self._stop_of_run = task, tick_seconds, stop
        self._command, self._wake, self._is_closed = "wait", threading.Event(), False
        self._process = self._new_process()
        self.start()

    def send(self, command: str) -> None:
        self._command = command
        self._wake.set()

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()
        self.join()
        self._process.end()

    def run(self) -> None:
        while not self._is_closed and (status := self._process.status()) != 0:
            for kind in (BusyError, DamageError):
                if status == kind.exit_status:
                    self.failure = kind(self._process.end())
                    self._stop_of_run.reason = self._stop_of_run.reason or "its mirror"
                    return
            if status is not None:  # As when memory runs out.
                say(f"The mirror's uploader ended with status {status}. Starting it again.")
                self._wake.wait(_QUIET_SECONDS)
                self._process = self._new_process()
            self._process.send(self._command)
            self._wake.wait(0.05 if self._command == "finish" else self._tick_seconds)
            self._wake.clear()

    def _new_process(self) -> Helper:
        return Helper("runner.mirror.uploading", self._task, stdout=subprocess.PIPE)
