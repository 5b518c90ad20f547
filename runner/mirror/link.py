"""A running run's link to its mirror: it starts the uploader, and waits for it at the end.

The uploader is a process, not a thread. The stores' clients draw from the global generators when they retry, which
would change the run's bits, and they would compete with the loop for the interpreter.
"""

import contextlib
import json
import subprocess
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from runner.mirror.lease import Lease
from runner.storage import mirror_note
from runner.system.console import say
from runner.system.errors import BusyError, DamageError
from runner.system.helper_process import start_helper
from runner.system.stopping import Stop

# Within the 30 seconds that Slurm and Google's spot machines give between their signal and the kill.
SECONDS_AFTER_A_STOP = 20.0
_TICK_SECONDS = 1.0
_QUIET_SECONDS = 3.0


class Link:
    """If another machine takes over the mirror, it asks `stop` to end the run."""

    def __init__(self, run: Path, lease: Lease, keep: int, damaged: Iterable[str], stop: Stop) -> None:
        self.url, self._run, self._stop = lease.bucket.url, run, stop
        self._task = {"run": str(run), "url": self.url, "turn": lease.turn, "facts": lease.facts}
        self._task |= {"keep": keep, "damaged": sorted(damaged)}
        self._tick_seconds = min(_TICK_SECONDS, lease.facts["heartbeat_seconds"] / 2)
        self._command, self._wake, self._is_closed = "wait", threading.Event(), False
        self._failure: BusyError | DamageError | None = None
        self._process = self._start()
        self._thread = threading.Thread(target=self._tend, name="mirror", daemon=True)
        self._thread.start()

    @property
    def has_last_save(self) -> bool:
        note = mirror_note.read(self._run)
        return note is not None and note.url == self.url and note.has_last_save(self._run)

    def begin_uploads(self) -> None:
        self._send("upload")

    def finish(self, *, until_uploaded: bool) -> bool:
        """Waits for the last upload, and returns whether it is done. With `until_uploaded`, it has no time limit."""
        self._send("finish")
        began, deadline, has_said = time.monotonic(), None, False
        while self._thread.is_alive() and (deadline is None or time.monotonic() < deadline):
            if deadline is None and (self._stop.reason or not until_uploaded):
                deadline = time.monotonic() + SECONDS_AFTER_A_STOP
            if not has_said and time.monotonic() - began > _QUIET_SECONDS:
                say(f"Waiting for the mirror {self.url} to get the last save.")
                has_said = True
            self._thread.join(0.1)
        if self._failure:
            raise self._failure
        return self.has_last_save

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()
        self._thread.join()
        self._process.kill()
        with contextlib.suppress(OSError, ValueError):
            self._process.communicate()

    def _send(self, command: str) -> None:
        self._command = command
        self._wake.set()

    def _start(self) -> subprocess.Popen[bytes]:
        process = start_helper("runner.mirror.uploader_main", stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        _write(process, json.dumps(self._task))
        return process

    def _tend(self) -> None:
        while not self._is_closed:
            status = self._process.poll()
            if status == 0:
                return
            for kind in (BusyError, DamageError):
                if status == kind.exit_status:
                    self._failure = kind(self._process.communicate()[0].decode().strip())
                    self._stop.reason = self._stop.reason or "its mirror"
                    return
            if status is not None:  # As when memory runs out.
                say(f"The mirror's uploader ended with status {status}. Starting it again.")
                self._wake.wait(_QUIET_SECONDS)
                self._process = self._start()
            _write(self._process, self._command)
            self._wake.wait(0.05 if self._command == "finish" else self._tick_seconds)
            self._wake.clear()


def _write(process: subprocess.Popen[bytes], line: str) -> None:
    assert process.stdin
    with contextlib.suppress(OSError):
        process.stdin.write(f"{line}\n".encode())
