"""The process that uploads a run while it trains. `link` is the run's side.

Its standard input brings the task, and then a command each second. If that closes, the run was killed, and so is this.
It renews the lease only while commands arrive, so that a frozen run loses its mirror as a dead one does.
"""

import contextlib
import json
import os
import resource
import sys
import threading
import time
from pathlib import Path
from typing import Any, NoReturn

from runner.mirror.bucket import Bucket
from runner.mirror.lease import Lease
from runner.mirror.manifest import FOLDERS
from runner.mirror.uploading import Uploader
from runner.storage import mirror_note
from runner.storage.checkpoint import catalog
from runner.storage.mirror_note import MirrorNote
from runner.storage.witnesses import WITNESSES
from runner.system import stopping
from runner.system.audit import stamp_of
from runner.system.console import say
from runner.system.errors import BusyError, DamageError, MirrorError

_POLL_SECONDS = 0.2
_RETRY_SECONDS = (0.5, 1, 2, 5, 10)


class _Commands:
    """`latest` is "wait", "upload" or "finish"."""

    def __init__(self) -> None:
        self.latest, self.arrived = "wait", threading.Event()

    def listen(self) -> NoReturn:
        for line in sys.stdin:
            self.latest = line.strip()
            self.arrived.set()
        os._exit(1)


def _beat(lease: Lease, commands: _Commands) -> None:
    while commands.arrived.wait():
        commands.arrived.clear()
        try:
            with contextlib.suppress(MirrorError):
                lease.beat()
        except BusyError as error:
            _leave(error)
        time.sleep(lease.facts["heartbeat_seconds"])


def _saves_of(run: Path) -> tuple[object, ...]:
    """A run that stops writes the witness after its checkpoint."""
    return catalog.entries(run), stamp_of(run / WITNESSES)


def _upload(task: dict[str, Any], lease: Lease, commands: _Commands) -> None:
    """Returns once it has been told to finish, and the mirror has the last save."""
    run, uploader, uploaded, failures = Path(task["run"]), None, None, 0
    note = MirrorNote(lease.bucket.url, lease.facts["step"])
    mirror_note.write(run, note)
    while True:
        command, entries = commands.latest, _saves_of(run)
        if command == "finish" and entries == uploaded:
            return
        if command == "wait" or entries == uploaded:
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
            mirror_note.write(run, note._replace(step=lease.facts["step"], problem=error.summary))
            time.sleep(_RETRY_SECONDS[min(failures, len(_RETRY_SECONDS) - 1)])
            failures += 1
            continue
        if failures:
            say(f"The mirror has caught up to step {manifest.step:,}.")
        note = MirrorNote(lease.bucket.url, manifest.step, Path(manifest.checkpoint).name)
        uploaded, failures = entries, 0
        mirror_note.write(run, note)


def _leave(error: BusyError | DamageError) -> NoReturn:
    print(error.message, flush=True)
    os._exit(error.exit_status)


def main() -> NoReturn:
    task, commands = json.loads(sys.stdin.readline()), _Commands()
    threading.Thread(target=commands.listen, daemon=True).start()
    with contextlib.suppress(ValueError, OSError):  # A first upload holds every chunk open.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    lease = Lease(Bucket(task["url"]), task["turn"], task["facts"])
    threading.Thread(target=_beat, args=(lease, commands), daemon=True).start()
    try:
        _upload(task, lease, commands)
    except BusyError as error:
        _leave(error)
    with contextlib.suppress(MirrorError, BusyError):
        lease.release()
    os._exit(0)


if __name__ == "__main__":
    stopping.ignore_signals()  # A scheduler signals every process of a job, but the last save has yet to go up.
    main()
