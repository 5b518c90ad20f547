"""A mirror's layout.

files/SHA256.USE.TURN        some content, which never changes
manifests/TURN-NUMBER.json   the whole run at one save: which content each of its files has. It is written last
writers/TURN.json            who may write: see `lease`

Each writer has a turn of its own, and writes only names that have its turn in them.
"""

import builtins
import dataclasses
import hashlib
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from runner.mirror.bucket import Bucket
from runner.storage.layout import CHECKPOINT_NAME, CHECKPOINTS, CODE, CONFIG, METRICS, WITNESSES
from runner.system.errors import RefusedError

FILES, MANIFESTS, WRITERS = FOLDERS = ("files", "manifests", "writers")
FORMAT = 2
OBJECT_NAME = re.compile(r"([0-9a-f]{64})\.(\w+)\.(\d+)")
MANIFEST_NAME = re.compile(r"(\d{10})-(\d{10})\.json")
LOOSE_FILES = (METRICS, CONFIG, CODE, WITNESSES)

_IN_CHECKPOINT = re.compile(rf"{CHECKPOINTS}/{CHECKPOINT_NAME.pattern}/(?P<file>[a-z0-9][a-z0-9.-]*)")


class Part(NamedTuple):
    sha256: str
    bytes: int

    def matches(self, data: builtins.bytes) -> bool:
        return hashlib.sha256(data).hexdigest() == self.sha256


class Copy(NamedTuple):
    """An object that a manifest needs. Content is stored once for each `use`, in whichever writer's turn."""

    sha256: str
    use: str

    @classmethod
    def named(cls, name: str) -> "Copy | None":
        found = OBJECT_NAME.fullmatch(name)
        return cls(found[1], found[2]) if found else None


def uses_of(path: str) -> tuple[str, ...]:
    """No single damaged object may cost a run.

    So checkpoints share only their chunks, for which each has a parity file, and the log is stored twice.
    """
    if found := _IN_CHECKPOINT.fullmatch(path):
        return ("chunk",) if found["file"].startswith("blob-") else (f"{found[1]}{int(found[2])}",)
    return ("log", "logcopy") if path == METRICS else ("file",)


@dataclasses.dataclass(frozen=True)
class MirrorManifest:
    """One whole checkpoint, with the policies and logs that its run had then.

    Attributes:
        checkpoint: The path of the whole checkpoint in the run.
        files: By path in the run. Only the log has more than one part.
        drops: The objects that its writer is about to delete, and that no later writer may count on.
    """

    run: str
    step: int
    checkpoint: str
    files: dict[str, list[Part]]
    drops: list[str]

    def copies(self) -> Iterator[tuple[Copy, Part]]:
        for path, parts in self.files.items():
            yield from ((Copy(part.sha256, use), part) for part in parts for use in uses_of(path))

    def encode(self) -> bytes:
        body = {"format": FORMAT, **vars(self)}
        return json.dumps(body | {"sha256": _checksum(body)}).encode()


def read_manifests(bucket: Bucket) -> dict[str, MirrorManifest | None]:
    """By name, newest first. A damaged one is None."""
    names = sorted(filter(MANIFEST_NAME.fullmatch, bucket.sizes(MANIFESTS)), reverse=True)
    found = {name: bucket.read(f"{MANIFESTS}/{name}") for name in names}
    if found and None in found.values() and not any(found.values()):  # A live run has replaced them all meanwhile.
        return read_manifests(bucket)
    return {name: _decoded(data, bucket.url) for name, data in found.items() if data is not None}


def in_force(manifests: dict[str, MirrorManifest | None]) -> dict[str, MirrorManifest]:
    """The newest one of each step, unless the run has since gone back to an earlier step."""
    kept: dict[str, MirrorManifest] = {}
    for name, manifest in manifests.items():
        if manifest and all(manifest.step < each.step and manifest.run == each.run for each in kept.values()):
            kept[name] = manifest
    return kept


def _decoded(data: bytes, url: str) -> MirrorManifest | None:
    try:
        body = json.loads(data)
        if body["format"] > FORMAT:
            raise RefusedError(f"The mirror {url} was written by a newer version. Upgrade rl-runner to open it.")
        if body.pop("sha256") != _checksum(body):
            return None
        files = {path: [Part(str(sha), int(size)) for sha, size in parts] for path, parts in body["files"].items()}
        # A manifest may be a stranger's, and its paths are written to.
        if not all(
            path in LOOSE_FILES or _IN_CHECKPOINT.fullmatch(path) for path in (*files, f"{body['checkpoint']}/x")
        ):
            return None
        return MirrorManifest(str(body["run"]), int(body["step"]), body["checkpoint"], files, list(body["drops"]))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None


def _checksum(body: dict[str, object]) -> str:
    return hashlib.sha256(json.dumps(body).encode()).hexdigest()
