"""Ensures that only one process writes to a run.

`flock` does that on one machine, and is released when its process dies. Shared file systems may confine it to one
node or lose it, so the writer also keeps a token file: it touches the file as a heartbeat, and reads it back
before every commit and prune.
"""

import contextlib
import datetime
import errno
import fcntl
import json
import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from runner.storage.layout import LOCK, TOKEN
from runner.system import disk
from runner.system.console import say
from runner.system.errors import BusyError

_HEARTBEAT_SECONDS = 1.0
_WATCH_SECONDS = 5.0
# A reader has no time to watch each run, so it uses the heartbeat's age, with a margin for clock skew.
_PRESUMED_DEAD_SECONDS = 30.0


class RunLock:
    def __init__(self, run: Path) -> None:
        self.is_lost = False
        self._run = run
        self._descriptor: int | None = None
        self._made_lock_file = False
        self._token: str | None = None
        self._released = threading.Event()

    def __enter__(self) -> "RunLock":
        try:
            self.acquire()
        except BaseException:
            self.release()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def acquire(self) -> None:
        """Raises BusyError if a live process holds the run. Changes no file that exists."""
        if self._descriptor is not None:
            return
        with disk.writing(self._run):
            flock_works = self._flock()
        holder, heartbeat = _read_token(self._run)
        if holder and (holder.get("host") != socket.gethostname() or not flock_works):
            say(f"Checking whether {describe_holder(holder)} is still writing this run.")
            # Watch for a change in the heartbeat and ignore its age, since the other machine's clock may be off.
            deadline = time.monotonic() + _WATCH_SECONDS
            while time.monotonic() < deadline:
                time.sleep(_HEARTBEAT_SECONDS / 4)
                holder, latest = _read_token(self._run)
                if holder and latest != heartbeat:
                    raise self._busy(holder)

    def claim(self) -> None:
        """Becomes the writer. Any earlier one that wakes up finds its token gone and stops."""
        holder = new_holder()
        with disk.writing(self._run):
            disk.replace_file(self._run / TOKEN, json.dumps(holder).encode())
        self._token = holder["token"]
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    def check(self) -> None:
        holder, _ = _read_token(self._run)
        self.is_lost = holder.get("token") != self._token
        if self.is_lost:
            cause = f"{describe_holder(holder)} has taken it over" if holder else f"its {TOKEN} file is gone"
            raise BusyError(f"Stopped writing {self._run} without saving: {cause}.")

    def remove_token(self) -> None:
        """Removes the token. One that is left behind tells `status` that the writer died."""
        with contextlib.suppress(OSError, BusyError):
            self.check()
            os.unlink(self._run / TOKEN)

    def release(self) -> None:
        self._released.set()
        if self._token is not None:
            self.remove_token()
        elif self._made_lock_file and self._descriptor is not None:
            with contextlib.suppress(OSError):
                if self._is_lock_file(self._descriptor):
                    os.unlink(self._run / LOCK)
        if self._descriptor is not None:
            os.close(self._descriptor)

    def _flock(self) -> bool:
        """Takes the flock, or raises BusyError. Returns False if the file system has no locks."""
        path = self._run / LOCK
        while True:
            is_new = not path.exists()
            # NFS grants an exclusive lock only on a file that is open for writing.
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            works = True
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):
                    os.close(descriptor)
                    if isinstance(error, BlockingIOError):
                        raise self._busy(self._starting_holder()) from None
                    raise
                works = False
            # The last holder may have removed or moved the file between our open and our lock.
            if self._is_lock_file(descriptor):
                self._descriptor, self._made_lock_file = descriptor, is_new
                os.register_at_fork(after_in_child=self._drop_inherited)
                return works
            os.close(descriptor)

    def _is_lock_file(self, descriptor: int) -> bool:
        path = self._run / LOCK
        return path.exists() and os.path.samestat(os.fstat(descriptor), path.stat())

    def _drop_inherited(self) -> None:
        """Closes the lock in a forked child, which would otherwise keep the run locked after the runner died."""
        if self._descriptor is not None and not self._released.is_set():
            os.close(self._descriptor)
            self._descriptor = None

    def _starting_holder(self) -> dict[str, Any]:
        """The process that holds the flock. One that is still starting has no token yet, but Linux knows its pid."""
        holder, _ = _read_token(self._run)
        return _flock_holder(self._run, holder, local_flocks()) or holder

    def _beat(self) -> None:
        while not self._released.wait(_HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError, BusyError):
                self.check()
                os.utime(self._run / TOKEN)

    def _busy(self, holder: dict[str, Any]) -> BusyError:
        return BusyError(
            f"{self._run} is held by {describe_holder(holder)}. Wait for it, stop it, or use another --base_dir."
        )


class Writer(NamedTuple):
    description: str
    is_alive: bool


def writer_of(run: Path, flocks: Mapping[str, int]) -> Writer | None:
    holder, heartbeat = _read_token(run)
    if local := _flock_holder(run, holder, flocks):
        return Writer(describe_holder(local), True)
    if not holder:
        return None
    is_gone = holder.get("host") == socket.gethostname() and not process_exists(holder.get("pid"))
    return Writer(describe_holder(holder), not is_gone and time.time() - heartbeat / 1e9 < _PRESUMED_DEAD_SECONDS)


def local_flocks() -> dict[str, int]:
    """The process that holds each lock on this machine, by device and inode. Empty except on Linux."""
    with contextlib.suppress(OSError):
        held = re.findall(r"^\d+: FLOCK +\w+ +\w+ +(\d+) (\S+)", Path("/proc/locks").read_text(), re.MULTILINE)
        return {inode: int(pid) for pid, inode in held}
    return {}


def _flock_holder(run: Path, token: dict[str, Any], flocks: Mapping[str, int]) -> dict[str, Any] | None:
    with contextlib.suppress(OSError, KeyError):
        found = os.stat(run / LOCK)
        pid = flocks[f"{os.major(found.st_dev):02x}:{os.minor(found.st_dev):02x}:{found.st_ino}"]
        return token if pid == token.get("pid") else {"host": socket.gethostname(), "pid": pid}
    return None


def process_exists(pid: Any) -> bool:
    try:
        os.kill(pid, 0)
    except (OSError, TypeError, OverflowError) as error:
        return isinstance(error, PermissionError)
    return True


def _read_token(run: Path) -> tuple[dict[str, Any], int]:
    """The holder and the time of its last heartbeat. Opening the file bypasses NFS's attribute cache."""
    with contextlib.suppress(OSError, ValueError, TypeError), (run / TOKEN).open("rb") as file:
        return dict(json.loads(file.read(4096))), os.fstat(file.fileno()).st_mtime_ns
    return {}, 0


def new_holder() -> dict[str, Any]:
    """How this process names itself to others that want its run."""
    return {
        "token": uuid.uuid4().hex,
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "job": os.environ.get("SLURM_JOB_ID"),
        "since": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
    }


def describe_holder(holder: dict[str, Any]) -> str:
    if not holder:
        return "another process that is just starting"
    job = f", Slurm job {holder['job']}" if holder.get("job") else ""
    since = f", since {holder['since']}" if holder.get("since") else ""
    return f"process {holder.get('pid')} on {holder.get('host')}{job}{since}"
