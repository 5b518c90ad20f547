"""Mirrors metrics.jsonl in a TensorBoard event file.

Each start writes the whole log into one new event file and removes the old ones. TensorBoard's two loaders
have different rules for discarding points after a restart, and this way neither has any to discard.
"""

import itertools
import os
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import google_crc32c
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from runner.system import disk
from runner.system.console import say

_PREFIX, _SUFFIX = "events.out.tfevents.", ".runner"


class EventFile:
    """A new event file that replaces the old ones.

    `keeps_earlier` is for a log that has lost lines: the old files may still have them, so they are moved to a folder.
    """

    def __init__(self, run: Path, lines: Iterable[dict[str, Any]], *, keeps_earlier: bool) -> None:
        earlier = list(run.glob(f"{_PREFIX}{'[0-9]' * 10}{_SUFFIX}"))
        # Numbered, not dated: a TensorBoard that is watching reads files in name order, and clocks differ.
        number = 1 + max((int(path.suffixes[-2][1:]) for path in earlier), default=0)
        self._path = run / f"{_PREFIX}{number:010}{_SUFFIX}"
        staged = run / ".tmp-events"
        # The START makes a watching TensorBoard forget what it read from the earlier file.
        opening = [
            Event(file_version="brain.Event:2"),
            Event(session_log=SessionLog(status=SessionLog.START)),
        ]
        disk.write_file(staged, disk.in_batches(itertools.chain(map(_framed, opening), map(_encode, lines))))
        disk.rename(staged, self._path)
        for path in earlier:
            if keeps_earlier:
                folder = run / f"events-before-gap-{number}"
                disk.make_folder(folder)
                disk.rename(path, folder / path.name)
                say(f"Kept the earlier curves for TensorBoard in {folder}.")
            else:
                os.unlink(path)
        self._descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND)

    def add(self, line: dict[str, Any]) -> None:
        disk.write_all(self._descriptor, _encode(line))

    def sync(self) -> None:
        disk.sync(self._descriptor)

    def close(self) -> None:
        os.close(self._descriptor)


def _encode(line: dict[str, Any]) -> bytes:
    event = Event(wall_time=line.get("time"), step=line["step"])
    for name, value in line.items():
        is_of_clock = name == "time" or (line["kind"] == "train" and name.startswith("time"))
        if name != "step" and not is_of_clock and type(value) is not bool and isinstance(value, int | float):
            event.summary.value.add(tag=f"{line['kind']}/{name}", simple_value=value)
    return _framed(event) if event.summary.value else b""


def _framed(event: Event) -> bytes:
    """A TFRecord. TensorBoard's own writer computes its CRCs in Python, too slowly for a whole log."""
    payload = event.SerializeToString()
    length = struct.pack("<Q", len(payload))
    return length + _masked_crc(length) + payload + _masked_crc(payload)


def _masked_crc(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
