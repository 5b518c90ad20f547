"""File operations that survive a power cut."""

import contextlib
import errno
import fcntl
import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from runner.system.errors import DiskError

_MOUNTS = Path("/proc/self/mounts")
_KNOWN_DRIVES = Path("/etc/fstab")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns an OSError into a DiskError that tells the user what to do."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.ENOTSUP, errno.EXDEV):
            raise _unfit(path, f"lacks an operation ({error.strerror})") from None
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        raise DiskError(
            f"Cannot write to {path}: {error.strerror or error}. Earlier checkpoints are intact. "
            f"{'Free some space' if full else 'Check the disk and its permissions'}, then start the run again."
        ) from None


def require_supported_file_system(path: Path) -> None:
    """Refuses s3fs, whose renames succeed but are not atomic. Other unsuitable mounts fail later, in `writing`."""
    with contextlib.suppress(OSError):
        mounts = (line.split()[1:3] for line in os.fsdecode(_MOUNTS.read_bytes()).splitlines())
        kinds = {Path(point.replace(r"\040", " ")): kind for point, kind in mounts}
        kind = next((kinds[each] for each in (path.resolve(), *path.resolve().parents) if each in kinds), None)
        if kind == "fuse.s3fs":
            raise _unfit(path, "is s3fs, which renames by copying")


def unmounted_drive(path: Path) -> Path | None:
    """A folder at or above `path` on which the system's table of drives expects one that is not there."""
    with contextlib.suppress(OSError):
        rows = (line.partition("#")[0].split() for line in os.fsdecode(_KNOWN_DRIVES.read_bytes()).splitlines())
        for point in (Path(row[1].replace(r"\040", " ")) for row in rows if len(row) > 1):
            if path.resolve().is_relative_to(point) and not os.path.ismount(point) and not any(point.glob("*")):
                return point
    return None


def _unfit(path: Path, fault: str) -> DiskError:
    return DiskError(
        f"Cannot keep a run in {path}: its file system {fault}. A run needs to append to files, and to rename "
        "files and folders in one step. Train on a local disk, NFS or Lustre, and keep a copy here with --mirror."
    )


def write_all(descriptor: int, data: bytes | memoryview) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(descriptor, view) :]


def write_file(path: Path, parts: Iterable[bytes | memoryview]) -> None:
    """Writes and syncs a file. Its directory entry is durable only once its folder is synced too."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
    try:
        for part in parts:
            write_all(descriptor, part)
        sync(descriptor)
    finally:
        os.close(descriptor)


def in_batches(parts: Iterable[bytes]) -> Iterator[bytes]:
    """Joins small parts, so that writing them takes few system calls and little memory."""
    remaining = iter(parts)
    while batch := list(itertools.islice(remaining, 1000)):
        yield b"".join(batch)


def link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        write_file(target, [source.read_bytes()])


def replace_file(path: Path, data: bytes | Iterable[bytes]) -> None:
    staged = path.with_name(f".tmp-{path.name.lstrip('.')}")
    write_file(staged, [data] if isinstance(data, bytes) else data)
    os.rename(staged, path)


def sync(descriptor: int) -> None:
    """Flushes a file to disk. Never retry a failure: the kernel may have dropped the data, yet a retry succeeds."""
    if sys.platform == "darwin":
        # Plain fsync stops at the drive's cache there. Some mounts lack this stronger call.
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # This kind of file cannot be synced.
            raise


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(path: Path) -> None:
    if not path.is_dir():
        make_folder(path.parent)
        with contextlib.suppress(FileExistsError):
            os.mkdir(path)
        sync_path(path.parent)


def rename(source: Path, target: Path) -> None:
    try:
        os.rename(source, target)
    except FileNotFoundError:
        # NFS can send the request twice and return the second one's failure.
        if not target.exists():
            raise


def unused_name(path: Path) -> Path:
    """`path`, or else the first free one of `path.1`, `path.2` and so on."""
    candidate, number = path, 0
    while os.path.lexists(candidate):
        number += 1
        candidate = path.with_name(f"{path.name}.{number}")
    return candidate
