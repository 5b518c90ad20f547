"""Puts many small blobs into a few files. In such a bundle, each array is named DIGEST/NAME."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from runner.interface.state import Blob

_PREFIX = "bundle-"
_MAX_LOOSE = 64
_LARGE_BYTES, _BUNDLE_BYTES = 2**20, 2**22
_BYTES_FOR_A_NAME = 150


def bundled(blobs: Mapping[str, Blob]) -> dict[str, dict[str, Blob]]:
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
    labels = {_PREFIX + hashlib.sha256("".join(group).encode()).hexdigest(): group for group in groups if group}
    return {digest: {digest: blobs[digest]} for digest in sizes} | labels


def arrays_of(label: str, blobs: Mapping[str, Blob]) -> Mapping[str, np.ndarray]:
    if label in blobs:
        return blobs[label].arrays
    return {f"{digest}/{name}": array for digest, blob in blobs.items() for name, array in blob.arrays.items()}


def blobs_in(label: str, arrays: Mapping[str, np.ndarray]) -> dict[str, Blob]:
    """By digest, for which the file's checksum vouches."""
    if not label.startswith(_PREFIX):
        return {label: Blob.known(label, arrays)}
    members: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for key, array in arrays.items():
        digest, _, name = key.partition("/")
        members[digest][name] = array
    return {digest: Blob.known(digest, each) for digest, each in members.items()}
