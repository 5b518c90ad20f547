"""witnesses.jsonl, which has the witness of each whole checkpoint. A checkpoint resumes without one, too.

Each line is the SHA-256 of the checkpoint's manifest, that of the witness, and the witness, as one JSON list.
"""

import contextlib
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner.storage.checkpoint.files import Checkpoint
from runner.storage.checkpoint.manifest import MAX_MANIFEST_BYTES, Manifest, read_regular_file
from runner.system import disk
from runner.system.errors import RunnerError

WITNESSES = "witnesses.jsonl"


def read(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """None if it has none, or a damaged one."""
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        _, checksum, witness = json.loads(_lines(checkpoint.run_folder).get(_key_of(checkpoint.manifest), b""))
        return dict(witness) if checksum == _sha256(json.dumps(witness).encode()) else None
    return None


def write(run: Path, manifest: Manifest, witness: Mapping[str, Any], keep: int) -> None:
    """Keeps the last `keep` of the others. A failure is ignored, as it costs only the comparison."""
    key, text = _key_of(manifest), json.dumps(witness)
    others = [line for other, line in _lines(run).items() if other != key]
    line = f'["{key}", "{_sha256(text.encode())}", {text}]\n'.encode()
    with contextlib.suppress(OSError):
        disk.replace_file(run / WITNESSES, [*others[-keep:], line])


def _lines(run: Path) -> dict[str, bytes]:
    with contextlib.suppress(RunnerError):
        lines = read_regular_file(run / WITNESSES, 4 * MAX_MANIFEST_BYTES).splitlines(keepends=True)
        return {line[2:66].decode(errors="replace"): line for line in lines if line.endswith(b"\n")}
    return {}


def _key_of(manifest: Manifest) -> str:
    return _sha256(manifest.encode())


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
