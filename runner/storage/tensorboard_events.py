"""Mirrors metrics.jsonl in a TensorBoard event file.

Each start gives the event file a new name and removes the old ones, so a TensorBoard that is watching reads it from
the beginning. Its two loaders have different rules for discarding points after a restart, and both then drop them all.
"""

import os
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import google_crc32c
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from runner.interface.callback import LABELS, SPEED
from runner.system import disk
from runner.system.console import say

_PREFIX, _SUFFIX = "events.out.tfevents.", ".runner"


def files_in(run: Path) -> list[Path]:
    """Oldest first."""
    return sorted(run.glob(f"{_PREFIX}{'[0-9]' * 10}{_SUFFIX}"))


def replace(earlier: Sequence[Path], new: Path, *, keeps_earlier: bool) -> None:
    """Makes `new` the run's only event file. It may be one of the `earlier` ones.

    `keeps_earlier` is for a log that has lost lines: the old files may still have them, so they are moved to a folder.
    """
    # Numbered, not dated: a TensorBoard that is watching reads files in name order, and clocks differ.
    number = 1 + max((int(path.suffixes[-2][1:]) for path in earlier), default=0)
    disk.rename(new, new.with_name(f"{_PREFIX}{number:010}{_SUFFIX}"))
    for path in (each for each in earlier if each != new):
        if keeps_earlier:
            folder = path.with_name(f"events-before-gap-{number}")
            disk.make_folder(folder)
            disk.rename(path, folder / path.name)
            say(f"Kept the earlier curves for TensorBoard in {folder}.")
        else:
            os.unlink(path)


def encode(lines: Iterable[dict[str, Any]], *, is_first: bool) -> bytes:
    # The START makes a watching TensorBoard forget what it read from the earlier file.
    start = SessionLog.START
    events = [Event(file_version="brain.Event:2"), Event(session_log=SessionLog(status=start))] if is_first else []
    for line in lines:
        events.append(event := Event(wall_time=line.get("time"), step=line["step"]))
        for name, value in line.items():
            is_ours = name in LABELS or (name == SPEED and line["kind"] == "train")
            if not is_ours and type(value) is not bool and isinstance(value, int | float):
                event.summary.value.add(tag=f"{line['kind']}/{name}", simple_value=value)
    return b"".join(map(_framed, events))


def _framed(event: Event) -> bytes:
    """A TFRecord. TensorBoard's own writer computes its CRCs in Python, too slowly for a whole log."""
    payload = event.SerializeToString()
    length = struct.pack("<Q", len(payload))
    return length + _masked_crc(length) + payload + _masked_crc(payload)


def _masked_crc(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
