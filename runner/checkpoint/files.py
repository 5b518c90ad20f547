"""Writes state into the files of one checkpoint folder, and reads it back."""

import contextlib
import dataclasses
import hashlib
import json
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import zstandard

from runner import disk, machine
from runner.checkpoint.manifest import MANIFEST, FileEntry, Manifest, Record, read_manifest, read_regular_file
from runner.checkpoint.migration import migrate_state
from runner.errors import DamageError, require
from runner.state import Blob, Packed, State, pack, raw_bytes, unpack
from runner.units import format_bytes

POLICY = "policy.safetensors"
_ARRAYS = "state.safetensors"
_SKELETON = "state.json"
_STATISTICS_PREFIX = "wrappers/"
_BLOB_PREFIX, _BLOB_SUFFIX = "blob-", ".safetensors.zst"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A checkpoint folder whose manifest is intact. Each other file is verified when it is read."""

    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        return cls(path, read_manifest(path))

    @property
    def record(self) -> Record:
        return self.manifest.record

    @property
    def is_whole(self) -> bool:
        """False for the best policy and for milestones, which hold the policy alone."""
        return _SKELETON in self.manifest.files

    def read_policy(self) -> dict[str, np.ndarray]:
        return self.read_policy_and_statistics()[0]

    def read_policy_and_statistics(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """The policy's variables, and the statistics of the normalizing wrappers under which it was trained."""
        arrays = self._read_arrays(POLICY)
        names = [name for name in arrays if name.startswith(_STATISTICS_PREFIX)]
        return arrays, {name.removeprefix(_STATISTICS_PREFIX): arrays.pop(name) for name in names}

    def read_state(self) -> State:
        self._require_memory(sum(entry.unpacked_bytes for entry in self.manifest.files.values()))
        blobs = {}
        for name in self.manifest.files:
            if name.startswith(_BLOB_PREFIX):
                blob = Blob(self._read_arrays(name))
                # The file's checksum vouches for the digest in its name.
                blob.digest = name.removeprefix(_BLOB_PREFIX).removesuffix(_BLOB_SUFFIX)
                blobs[blob.digest] = blob
        arrays = self._read_arrays(_ARRAYS)
        with self._decoding(_SKELETON):
            state = unpack(Packed(json.loads(self._read(_SKELETON)), arrays, blobs))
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

    def _read(self, name: str) -> bytes:
        if name not in self.manifest.files:
            raise DamageError(f"{self.path / MANIFEST} does not list {name}.")
        entry = self.manifest.files[name]
        with contextlib.suppress(OSError):
            self._require_memory((self.path / name).stat().st_size)
        data = read_regular_file(self.path / name, entry.bytes, exact=True)
        if hashlib.sha256(data).hexdigest() != entry.sha256:
            raise DamageError(f"{self.path / name} does not match its checksum.")
        return data

    def _read_arrays(self, name: str) -> dict[str, np.ndarray]:
        data = self._read(name)
        with self._decoding(name):
            if name.endswith(".zst"):
                if zstandard.frame_content_size(data) != self.manifest.files[name].unpacked_bytes:
                    raise ValueError("its unpacked size is not the manifest's")
                data = zstandard.decompress(data)
            return dict(sorted(safetensors.numpy.load(data).items()))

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
            raise DamageError(f"{self.path / name} cannot be decoded: {error}.") from None

    def _require_memory(self, needed: int) -> None:
        memory = machine.memory_bytes()
        require(
            needed <= memory,
            f"{self.path} needs {format_bytes(needed)} of memory, but this process may use "
            f"{format_bytes(memory)}. Open it where there is more, or take its weights with fork --weights_only.",
        )


def with_statistics(variables: Mapping[str, Any], statistics: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """What the policy's file holds. Without its wrappers' statistics, a policy would see other observations."""
    return {**variables, **{f"{_STATISTICS_PREFIX}{name}": array for name, array in statistics.items()}}


def write_checkpoint(
    folder: Path, record: Record, policy: Mapping[str, Any], state: State | None, donor: Checkpoint | None
) -> Manifest:
    """Fills and syncs an empty folder. Blobs that `donor` holds are linked from it and not written again."""
    files = {POLICY: _write(folder / POLICY, _safetensors(pack(dict(policy)).arrays))}
    # The bytes of an uncompressed file follow from its arrays alone, so its checksum spares hashing them again.
    digested = [files[POLICY].sha256]
    if state is not None:
        packed = pack(state)
        files[_ARRAYS] = _write(folder / _ARRAYS, _safetensors(packed.arrays))
        digested += [files[_ARRAYS].sha256, json.dumps(packed.skeleton, sort_keys=True)]
        files[_SKELETON] = _write(folder / _SKELETON, [json.dumps(packed.skeleton, indent=1).encode()])
        for digest, blob in packed.blobs.items():
            path = folder / f"{_BLOB_PREFIX}{digest}{_BLOB_SUFFIX}"
            files[path.name] = _link(donor, path) or _write_blob(path, blob)
    manifest = Manifest(record, hashlib.sha256("".join(digested).encode()).hexdigest(), files)
    disk.write_file(folder / MANIFEST, [manifest.encode()])
    disk.sync_path(folder)
    return manifest


def _link(donor: Checkpoint | None, path: Path) -> FileEntry | None:
    if donor is not None and (entry := donor.manifest.files.get(path.name)):
        # Without hard links, or with the donor's file gone or cut, the blob is written from memory.
        with contextlib.suppress(OSError):
            if (donor.path / path.name).stat().st_size == entry.bytes:
                os.link(donor.path / path.name, path)
                return entry
    return None


def _write_blob(path: Path, blob: Blob) -> FileEntry:
    unpacked = b"".join(_safetensors(blob.arrays))
    entry = _write(path, [zstandard.compress(unpacked, level=3)])
    return dataclasses.replace(entry, unpacked_bytes=len(unpacked))


def _write(path: Path, parts: Sequence[bytes | memoryview]) -> FileEntry:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part)
    disk.write_file(path, parts)
    size = sum(map(len, parts))
    return FileEntry(size, hasher.hexdigest(), size)


def _safetensors(arrays: Mapping[str, np.ndarray]) -> list[bytes | memoryview]:
    """The parts of a safetensors file. The library's writer would copy them all while holding the GIL."""
    header, parts, offset = {}, [], 0
    # Widest first, so that every array is aligned.
    for name, array in sorted(arrays.items(), key=lambda item: (-item[1].itemsize, item[0])):
        dtype = "BOOL" if array.dtype == bool else f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": (offset, offset + array.nbytes)}
        parts.append(raw_bytes(array))
        offset += array.nbytes
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    return [struct.pack("<Q", len(encoded)) + encoded, *parts]
