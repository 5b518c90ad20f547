"""The manifest: what a checkpoint is, and the size and checksum of each of its files."""

import dataclasses
import hashlib
import json
import os
import re
import stat
import typing
from typing import Any

from runner.storage.layout import MANIFEST, Location
from runner.storage.migration import migrate_record
from runner.storage.record import Record
from runner.system.errors import DamageError, RefusedError, UsageError

FORMAT = 5
MAX_MANIFEST_BYTES = 2**26
_MAX_FILE_BYTES = 2**40

_PLAIN_NAME = re.compile(r"[a-z0-9][a-z0-9.-]*")


@dataclasses.dataclass(frozen=True)
class FileEntry:
    bytes: int
    sha256: str
    unpacked_bytes: int


@dataclasses.dataclass(frozen=True)
class Manifest:
    """A checkpoint's manifest. `format` is the format on disk, while `record` has been migrated to the current one."""

    record: Record
    digest: str
    files: dict[str, FileEntry]
    format: int = FORMAT

    def encode(self) -> bytes:
        return _sealed({"format": self.format, **dataclasses.asdict(self)})

    def key(self) -> str:
        """Finds its witness."""
        return hashlib.sha256(self.encode()).hexdigest()


def _sealed(body: dict[str, Any]) -> bytes:
    checksum = hashlib.sha256(json.dumps(body, indent=1).encode()).hexdigest()
    return json.dumps({**body, "sha256": checksum}, indent=1).encode()


def read_manifest(folder: Location) -> Manifest:
    path = folder / MANIFEST
    data = read_regular_file(path, MAX_MANIFEST_BYTES)
    try:
        body = json.loads(data)
        # Checked first, since a newer format may checksum itself in another way.
        if body["format"] > FORMAT:
            raise RefusedError(
                f"{folder} has checkpoint format {body['format']}, and this version reads up to format {FORMAT}. "
                "Upgrade rl-runner to open it.\n"
                "If no newer version wrote it, its manifest is damaged: move that folder out of the run."
            )
        files = {name: _typed(FileEntry, entry) for name, entry in body["files"].items()}
        for name, entry in files.items():
            if not _PLAIN_NAME.fullmatch(name):
                raise DamageError(f"{path} lists {name!r}, which is not a file in its own folder.")
            if not all(0 <= size <= _MAX_FILE_BYTES for size in (entry.bytes, entry.unpacked_bytes)):
                raise DamageError(f"{path} claims an absurd size for {name}; the limit is 1 TiB.")
        del body["sha256"]
        if _sealed(body) != data:
            raise DamageError(f"{path} does not match its checksum.")
        record = migrate_record(_typed(Record, body["record"]), body["format"])
        return Manifest(record, str(body["digest"]), files, body["format"])
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise DamageError(f"{path} is cut short or is not a manifest.") from None


def _typed(kind: Any, fields: dict[str, Any]) -> Any:
    for field in dataclasses.fields(kind):
        if not isinstance(fields[field.name], typing.cast(type, typing.get_origin(field.type) or field.type)):
            raise TypeError(field.name)
    return kind(**fields)


def read_regular_file(file: Location, limit: int, *, exact: bool = False) -> bytes:
    """Reads a file, but refuses links, pipes, devices and wrong sizes, since the manifest may be untrusted."""
    try:
        found = os.lstat(file.path)
        if not stat.S_ISREG(found.st_mode):
            raise DamageError(f"{file} is not a regular file. Copy runs with their links resolved (cp -rL).")
        if found.st_size > limit or (exact and found.st_size != limit):
            raise DamageError(f"{file} has {found.st_size:,} bytes, not {'' if exact else 'up to '}{limit:,}.")
        return file.path.read_bytes()
    except FileNotFoundError:
        raise DamageError(f"{file} is missing.") from None
    except PermissionError:
        raise UsageError(f"Cannot read {file}: permission denied. Ask its owner for access.") from None
    except OSError as error:
        raise DamageError(f"{file} cannot be read: {error.strerror}.") from None
