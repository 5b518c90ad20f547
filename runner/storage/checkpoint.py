"""Writes state into the files of one checkpoint folder, and reads it back."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import struct
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import zstandard

from runner.backends.base import NUMPY_NAMES, SAFETENSORS_NAMES, dtype_named
from runner.interface.packing import Packed, pack, unpack
from runner.interface.state import FOUND, Blob, State, raw_bytes
from runner.storage.layout import MANIFEST, POLICY, Location
from runner.storage.manifest import FileEntry, Manifest, read_manifest, read_regular_file
from runner.storage.migration import migrate_state
from runner.storage.record import Record
from runner.system import disk, machine
from runner.system.console import say
from runner.system.errors import DamageError, require
from runner.system.interpreter import uncollected
from runner.system.text import format_bytes

_ARRAYS = "state.safetensors"
_SKELETON = "state.json"
_PARITY = "blobs.parity"
_STATISTICS_PREFIX, _FOUND_PREFIX = "wrappers/", f"{FOUND}/"
_NOTES = "$notes"
_BLOB_PREFIX, _BLOB_SUFFIX = "blob-", ".safetensors.zst"
_SMALL_BYTES = 2**14

# Many small blobs share a few files. In such a bundle, each array is named DIGEST/NAME.
_BUNDLE_PREFIX = "bundle-"
_MAX_LOOSE = 64
_LARGE_BYTES, _BUNDLE_BYTES = 2**20, 2**22
_BYTES_FOR_A_NAME = 150


class SavedPolicy(NamedTuple):
    """What the policy's file holds.

    Attributes:
        statistics: Those of the normalizing wrappers, without which it would see other observations.
        found: What it reads beside its weights. Like all found state, that is no part of the digest.
    """

    weights: dict[str, Any]
    statistics: dict[str, np.ndarray]
    found: dict[str, np.ndarray]

    def arrays(self) -> dict[str, Any]:
        parts = {"": self.weights, _STATISTICS_PREFIX: self.statistics, _FOUND_PREFIX: self.found}
        return {f"{prefix}{name}": array for prefix, part in parts.items() for name, array in part.items()}


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A checkpoint folder whose manifest is intact. Each other file is verified when it is read.

    Attributes:
        known_good: The blobs that this process has written or verified, each with its modification time then.
    """

    location: Location
    manifest: Manifest
    known_good: dict[str, int] = dataclasses.field(default_factory=dict, compare=False)

    @classmethod
    def just_written(cls, location: Location, manifest: Manifest) -> "Checkpoint":
        return cls(location, manifest, {name: _modified(location.path / name) for name in _blob_names(manifest)})

    @classmethod
    def open(cls, folder: Location | Path) -> "Checkpoint":
        return cls(Location.of(folder), read_manifest(Location.of(folder)))

    def __str__(self) -> str:
        return str(self.location)

    @property
    def path(self) -> Path:
        return self.location.path

    @property
    def record(self) -> Record:
        return self.manifest.record

    @property
    def is_whole(self) -> bool:
        """False for the best policy, milestones and a pruned run's checkpoint, which hold the policy alone."""
        return _SKELETON in self.manifest.files

    def read_policy(self) -> dict[str, np.ndarray]:
        return self.read_saved_policy().weights

    def read_saved_policy(self) -> SavedPolicy:
        arrays = self._read_arrays(POLICY)
        statistics, found = (
            {name.removeprefix(prefix): arrays.pop(name) for name in list(arrays) if name.startswith(prefix)}
            for prefix in (_STATISTICS_PREFIX, _FOUND_PREFIX)
        )
        return SavedPolicy(arrays, statistics, found)

    @uncollected()
    def read_state(self) -> State:
        self._require_memory(sum(entry.unpacked_bytes for entry in self.manifest.files.values()))
        blobs: dict[str, Blob] = {}
        for name in _blob_names(self.manifest):
            label = name.removeprefix(_BLOB_PREFIX).removesuffix(_BLOB_SUFFIX)
            blobs |= _blobs_in(label, self._decode(name, self._read_blob(name)))
        arrays = self._read_arrays(_ARRAYS)
        with self._decoding(_SKELETON):
            skeleton = dict(json.loads(self._read(_SKELETON)))
            state = unpack(Packed(skeleton, arrays, blobs, dict(skeleton.pop(_NOTES, {}))))
            return migrate_state(state, self.manifest.format)

    def damage(self) -> list[str]:
        """Reads every byte, and names each file that is not what was written."""
        problems = []
        for name in self.manifest.files:
            try:
                self._read(name)
            except DamageError as error:
                problems.append(error.message)
        return problems

    def repair(self) -> None:
        """Writes a damaged blob anew from the parity, or a damaged parity from the blobs. For a scratch copy."""
        for name in _blob_names(self.manifest):
            data = self._read_blob(name)
            if name not in self.known_good:
                disk.replace_file(self.path / name, data)
        try:
            if _PARITY in self.manifest.files:
                self._read(_PARITY)
        except DamageError:
            parity = _Parity()
            for name in _blob_names(self.manifest):
                parity.add(self._read(name))
            disk.replace_file(self.path / _PARITY, parity.first(self.manifest.files[_PARITY].bytes))

    def parity_of(self, kept: Collection[str]) -> "_Parity":
        """Of these blobs alone. It reads only the others, which are few when the next save asks."""
        parity = _Parity()
        for name in (_PARITY, *(name for name in _blob_names(self.manifest) if name not in kept)):
            parity.add(self._read(name))
        return parity

    def _read_blob(self, name: str) -> bytes:
        """Checkpoints share their blobs, so an older one is no help against a damaged blob. The parity is."""
        try:
            modified, data = _modified(self.path / name), self._read(name)
        except DamageError as error:
            entry = self.manifest.files[name]
            with contextlib.suppress(DamageError):
                data = self.parity_of([name]).first(entry.bytes)
                if hashlib.sha256(data).hexdigest() == entry.sha256:
                    say(f"Damaged: {error.message} It was rebuilt from the parity, and nothing is lost.")
                    return data
            raise
        self.known_good[name] = modified
        return data

    def _read(self, name: str) -> bytes:
        if name not in self.manifest.files:
            raise DamageError(f"{self.location / MANIFEST} does not list {name}.")
        entry = self.manifest.files[name]
        if self.location.stand_in:
            self.location.stand_in.fetch(self.path / name)
        with contextlib.suppress(OSError):
            self._require_memory((self.path / name).stat().st_size)
        data = read_regular_file(self.location / name, entry.bytes, exact=True)
        if hashlib.sha256(data).hexdigest() != entry.sha256:
            raise DamageError(f"{self.location / name} does not match its checksum.")
        return data

    def _read_arrays(self, name: str) -> dict[str, np.ndarray]:
        return self._decode(name, self._read(name))

    def _decode(self, name: str, data: bytes) -> dict[str, np.ndarray]:
        with self._decoding(name):
            if name.endswith(".zst"):
                if zstandard.frame_content_size(data) != self.manifest.files[name].unpacked_bytes:
                    raise ValueError("its unpacked size is not the manifest's")
                data = zstandard.decompress(data)
            # The library's own loader for NumPy lacks bfloat16.
            return {
                key: np.ndarray(view["shape"], dtype_named(NUMPY_NAMES[view["dtype"]]), view["data"])
                for key, view in sorted(safetensors.deserialize(data), key=lambda pair: pair[0])
            }

    @contextlib.contextmanager
    def _decoding(self, name: str) -> Iterator[None]:
        try:
            yield
        except (
            ValueError,
            KeyError,
            TypeError,
            RecursionError,
            zstandard.ZstdError,
            safetensors.SafetensorError,
        ) as error:
            raise DamageError(f"{self.location / name} cannot be decoded: {error}.") from None

    def _require_memory(self, needed: int) -> None:
        memory = machine.memory_bytes()
        require(
            needed <= memory,
            f"{self.location} needs {format_bytes(needed)} of memory, but this process may use "
            f"{format_bytes(memory)}. Open it where there is more, or take its weights with fork --weights_only.",
        )


def damage_of(folder: Location | Path) -> list[str]:
    try:
        return Checkpoint.open(folder).damage()
    except DamageError as error:
        return [error.message]


def write_checkpoint(
    folder: Path, record: Record, policy: Mapping[str, Any], state: State | None, donor: Checkpoint | None
) -> Manifest:
    """Fills and syncs an empty folder. Blobs that `donor` holds are linked from it and not written again."""
    arrays = pack(dict(policy)).arrays
    files = {POLICY: _write(folder / POLICY, _safetensors(arrays))}
    # The bytes of an uncompressed file follow from its arrays alone, so its checksum spares hashing them again.
    digested = [files[POLICY].sha256]
    if len(given := {name: each for name, each in arrays.items() if _FOUND_PREFIX not in name}) < len(arrays):
        digested = [_sha256(_safetensors(given))]
    if state is not None:
        packed = pack(state)
        files[_ARRAYS] = _write(folder / _ARRAYS, _safetensors(packed.arrays))
        digested += [files[_ARRAYS].sha256, packed.text_without_found()]
        skeleton = packed.skeleton | {_NOTES: packed.notes} if packed.notes else packed.skeleton
        files[_SKELETON] = _write(folder / _SKELETON, [json.dumps(skeleton, check_circular=False).encode()])
        if packed.blobs:
            files |= _write_blobs(folder, packed.blobs, donor)
    manifest = Manifest(record, hashlib.sha256("".join(digested).encode()).hexdigest(), files)
    disk.write_file(folder / MANIFEST, [manifest.encode()])
    disk.sync_path(folder)
    return manifest


def _write_blobs(folder: Path, blobs: Mapping[str, Blob], donor: Checkpoint | None) -> dict[str, FileEntry]:
    groups = _bundled(blobs)
    labels = {f"{_BLOB_PREFIX}{label}{_BLOB_SUFFIX}": label for label in groups}
    files, parity = _link_blobs(folder, labels, donor) if donor else ({}, _Parity())
    for name in [name for name in labels if name not in files]:
        unpacked = b"".join(_safetensors(_arrays_of(labels[name], groups[labels[name]])))
        data = zstandard.compress(unpacked, level=3)
        files[name] = dataclasses.replace(_write(folder / name, [data]), unpacked_bytes=len(unpacked))
        parity.add(data)
    longest = max(entry.bytes for entry in files.values())
    return {name: files[name] for name in labels} | {_PARITY: _write(folder / _PARITY, [parity.first(longest)])}


def _link_blobs(folder: Path, names: Collection[str], donor: Checkpoint) -> tuple[dict[str, FileEntry], "_Parity"]:
    """Returns those that were linked, and their parity. Without hard links, or after any damage, that is none."""
    linked = {}
    for name in names:
        with contextlib.suppress(OSError):
            if donor.known_good.get(name) == _modified(donor.path / name):
                os.link(donor.path / name, folder / name)
                linked[name] = donor.manifest.files[name]
    try:
        return linked, donor.parity_of(linked) if linked else _Parity()
    except DamageError:
        for name in linked:
            os.unlink(folder / name)
        return {}, _Parity()


def _blob_names(manifest: Manifest) -> list[str]:
    return [name for name in manifest.files if name.startswith(_BLOB_PREFIX)]


def _modified(path: Path) -> int:
    """-1 if there is no such file."""
    with contextlib.suppress(OSError):
        return path.stat().st_mtime_ns
    return -1


def _write(path: Path, parts: Sequence[bytes | memoryview]) -> FileEntry:
    disk.write_file(path, parts)
    size = sum(map(len, parts))
    return FileEntry(size, _sha256(parts), size)


def _sha256(parts: Sequence[bytes | memoryview]) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part)
    return hasher.hexdigest()


@uncollected()
def _safetensors(arrays: Mapping[str, np.ndarray]) -> list[bytes | memoryview]:
    """The parts of a safetensors file. The library's writer would copy them all while holding the GIL."""
    entries, parts, offset = [], [], 0
    # Widest first, so that every array is aligned.
    for name in sorted(sorted(arrays), key=lambda name: -arrays[name].itemsize):
        array, start = arrays[name], offset
        offset += array.nbytes
        fields = f'{_type_and_shape(array.dtype, array.shape)}, "data_offsets": [{start}, {offset}]'
        entries.append(f"{json.dumps(name)}: {{{fields}}}")
        parts.append(raw_bytes(array))
    encoded = f"{{{', '.join(entries)}}}".encode()
    encoded += b" " * (-len(encoded) % 8)
    is_small = offset < _SMALL_BYTES * len(parts)  # Then a system call for each array costs more than a copy.
    return [struct.pack("<Q", len(encoded)) + encoded, *([b"".join(parts)] if is_small else parts)]


@functools.lru_cache(4096)
def _type_and_shape(dtype: np.dtype, shape: tuple[int, ...]) -> str:
    return json.dumps({"dtype": SAFETENSORS_NAMES[dtype.name], "shape": shape})[1:-1]


def _bundled(blobs: Mapping[str, Blob]) -> dict[str, dict[str, Blob]]:
    """The blobs of each file, by its label.

    A blob's own digest decides whether it ends a bundle. So when some are added or dropped, most bundles stay the same.
    """
    sizes = {
        digest: sum(array.nbytes + _BYTES_FOR_A_NAME for array in blob.arrays.values())
        for digest, blob in blobs.items()
    }
    small = [digest for digest, size in sizes.items() if 0 < size < _LARGE_BYTES]
    groups: list[dict[str, Blob]] = [{}]
    for digest in small if len(small) > _MAX_LOOSE else ():
        groups[-1][digest] = blobs[digest]
        if int(digest[:8], 16) % _BUNDLE_BYTES < sizes.pop(digest):
            groups.append({})
    labels = {_BUNDLE_PREFIX + hashlib.sha256("".join(group).encode()).hexdigest(): group for group in groups if group}
    return {digest: {digest: blobs[digest]} for digest in sizes} | labels


def _arrays_of(label: str, blobs: Mapping[str, Blob]) -> Mapping[str, np.ndarray]:
    if label in blobs:
        return blobs[label].arrays
    return {f"{digest}/{name}": array for digest, blob in blobs.items() for name, array in blob.arrays.items()}


def _blobs_in(label: str, arrays: Mapping[str, np.ndarray]) -> dict[str, Blob]:
    """By digest, for which the file's checksum vouches."""
    if not label.startswith(_BUNDLE_PREFIX):
        return {label: Blob.known(label, arrays)}
    members: dict[str, dict[str, np.ndarray]] = collections.defaultdict(dict)
    for key, array in arrays.items():
        digest, _, name = key.partition("/")
        members[digest][name] = array
    return {digest: Blob.known(digest, each) for digest, each in members.items()}


class _Parity:
    """A running XOR of files, with shorter ones padded with zeros. Adding a file a second time removes it."""

    def __init__(self) -> None:
        self._bytes = np.zeros(0, np.uint8)

    def add(self, data: bytes) -> None:
        if len(data) > len(self._bytes):
            self._bytes = np.pad(self._bytes, (0, len(data) - len(self._bytes)))
        self._bytes[: len(data)] ^= np.frombuffer(data, np.uint8)

    def first(self, size: int) -> bytes:
        return self._bytes[:size].tobytes()
