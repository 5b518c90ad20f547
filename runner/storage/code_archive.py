"""code.zip, which holds the texts that a run's manifests name by their hashes: source files, and git diffs.

Nothing in it is needed to resume, so damage to it only makes messages less helpful.
"""

import contextlib
import io
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

from runner.system import disk

CODE = "code.zip"
_MAX_ENTRY_BYTES = 2**23


def source_name(module: str, digest: str) -> str:
    return f"source/{module}-{digest}.py"


def diff_name(digest: str) -> str:
    return f"diffs/{digest}.diff"


def read(run: Path) -> dict[str, bytes]:
    entries = {}
    with (
        contextlib.suppress(OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error),
        zipfile.ZipFile(run / CODE) as archive,
    ):
        for entry in archive.infolist():
            if entry.file_size <= _MAX_ENTRY_BYTES:
                entries[entry.filename] = archive.read(entry)
    return entries


def add(run: Path, entries: Mapping[str, bytes]) -> None:
    known = read(run)
    if entries.keys() <= known.keys():
        return
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in ({**entries} | known).items():
            archive.writestr(name, text)
    with disk.writing(run / CODE):
        disk.replace_file(run / CODE, data.getvalue())
