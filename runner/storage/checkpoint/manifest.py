"""The manifest: what a checkpoint is, and the size and checksum of each of its files."""

import dataclasses
import datetime
import hashlib
import json
import os
import re
import stat
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.storage.checkpoint.migration import migrate_record
from runner.system.errors import DamageError, RefusedError, UsageError

FORMAT = 4
MANIFEST = "manifest.json"
MAX_MANIFEST_BYTES = 2**26
MAX_FILE_BYTES = 2**40

_PLAIN_NAME = re.compile(r"[a-z0-9][a-z0-9.-]*")


@dataclasses.dataclass(frozen=True)
class Record:
    """The metadata of a checkpoint. None of it is part of the state's digest.

    Attributes:
        run: Identifies the run through moves and copies.
        config: The gin text that resumes it.
        customized: The fingerprint's config keys that differ from their default.
        harmless: The fingerprint's keys that were declared harmless.
        bookkeeping: How far logging and evaluation have come.
    """

    step: int
    run: str
    config: str
    fingerprint: dict[str, Any]
    customized: list[str]
    harmless: list[str]
    history: list[dict[str, Any]]
    bookkeeping: dict[str, Any]


def event_at(step: int, machine: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that every history entry has. `machine` has the keys of a fingerprint."""
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    return {"step": step, "time": now, **{key: machine[key] for key in ("host", "cpu", "device")}}


def name_of_run(record: Record) -> str:
    """`Run.name`, or else the name of the config files with which it was last started, or else its agent's."""
    names = (event.get("name") for event in reversed(record.history))
    return str(record.fingerprint.get("config.Run.name") or next(filter(None, names), record.fingerprint.get("agent")))


def inexact_from(history: Sequence[Mapping[str, Any]]) -> int | None:
    """The first step from which a run may differ from one that never stopped."""
    return next((each["step"] for each in history if each.get("accepted") or "bits_may_differ_from_step" in each), None)


def last_resume(history: Sequence[Mapping[str, Any]]) -> str | None:
    """The outcome of playing the witness at the run's last resume, if it has had one."""
    resumes = [each for each in history if each["event"] == "resume"]
    return str(resumes[-1].get("witness", {}).get("outcome", "not compared")) if resumes else None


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


def _sealed(body: dict[str, Any]) -> bytes:
    checksum = hashlib.sha256(json.dumps(body, indent=1).encode()).hexdigest()
    return json.dumps({**body, "sha256": checksum}, indent=1).encode()


def read_manifest(folder: Path) -> Manifest:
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
            if not all(0 <= size <= MAX_FILE_BYTES for size in (entry.bytes, entry.unpacked_bytes)):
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


def read_regular_file(path: Path, limit: int, *, exact: bool = False) -> bytes:
    """Reads a file, but refuses links, pipes, devices and wrong sizes, since the manifest may be untrusted."""
    try:
        found = os.lstat(path)
        if not stat.S_ISREG(found.st_mode):
            raise DamageError(f"{path} is not a regular file. Copy runs with their links resolved (cp -rL).")
        if found.st_size > limit or (exact and found.st_size != limit):
            raise DamageError(f"{path} has {found.st_size:,} bytes, not {'' if exact else 'up to '}{limit:,}.")
        return path.read_bytes()
    except FileNotFoundError:
        raise DamageError(f"{path} is missing.") from None
    except PermissionError:
        raise UsageError(f"Cannot read {path}: permission denied. Ask its owner for access.") from None
    except OSError as error:
        raise DamageError(f"{path} cannot be read: {error.strerror}.") from None
