"""The part of `RunFolder` that writes metrics.jsonl, and the two files that are derived from it.

The event file is for TensorBoard. Each start gives it a new name and removes the old ones, so a TensorBoard that is
watching reads it from the beginning: its two loaders differ in which points they discard after a restart.

The index spares a start from parsing the whole log, and losing it costs only that time. It is JSON under zlib, whose
checksum finds any damage.
"""

import contextlib
import itertools
import json
import math
import os
import struct
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from runner import __version__
from runner.interface.callback import LABELS, SPEED
from runner.storage.layout import METRICS, SCRATCH
from runner.storage.record import Bookkeeping
from runner.storage.saved_run import SavedRun
from runner.system import disk
from runner.system.console import say

_EVENTS_PREFIX, _EVENTS_SUFFIX = "events.out.tfevents.", ".runner"
_INDEX = ".log-index"
_BYTES_BETWEEN_MARKS, _MAX_MARKS = 2**16, 512
_LINES_AT_ONCE, _BYTES_AT_ONCE = 1000, 2**18


class _Prefix(NamedTuple):
    """The first bytes of a file."""

    size: int = 0
    checksum: int = 0

    def plus(self, data: bytes) -> "_Prefix":
        return _Prefix(self.size + len(data), google_crc32c.extend(self.checksum, data))

    def read_from(self, path: Path) -> Iterator[bytes]:
        """Raises ValueError at the end if the file began otherwise."""
        found = _Prefix()
        with path.open("rb") as file:
            while data := file.read(min(_BYTES_AT_ONCE, self.size - found.size)):
                found = found.plus(data)
                yield data
        if found != self:
            raise ValueError(f"{path} has changed.")


class _Mark(NamedTuple):
    """A place after some `lines` of the log, and the same place in the event file. `step` is the highest up to it."""

    step: int = -1
    lines: int = 0
    log: _Prefix = _Prefix()
    events: _Prefix = _Prefix()


class _Index(NamedTuple):
    """The last marks, in order. Once its writer has closed the two files, it also has their stamps."""

    marks: Sequence[_Mark] = ()
    stamps: Sequence[Any] = ()

    @classmethod
    def read(cls, run: Path) -> "_Index":
        with contextlib.suppress(OSError, zlib.error, ValueError, TypeError):
            version, marks, stamps = json.loads(zlib.decompress((run / _INDEX).read_bytes()))
            if version == __version__:  # Another may make other events of the same lines.
                return cls([_Mark(step, n, _Prefix(*log), _Prefix(*events)) for step, n, log, events in marks], stamps)
        return cls()

    def write(self, run: Path) -> None:
        with contextlib.suppress(OSError):
            disk.replace_file(run / _INDEX, zlib.compress(json.dumps([__version__, *self]).encode()))


def _stamp_of(found: os.stat_result) -> list[int]:
    """It changes when the file is written, replaced, copied or linked."""
    return [found.st_ino, found.st_size, found.st_ctime_ns]


class MetricsLog:
    """Appends to the log, but touches no file until `open`. `lines` is its length at the checkpoint being resumed."""

    def __init__(self, run: Path, lines: int) -> None:
        self.lines = lines
        self._run = run
        self._path = run / METRICS
        self._descriptors: list[int] = []  # Of the log and the event file.
        self._go_back_to([_Mark()])
        self._is_open = False

    def open(self, step: int, bookkeeping: Bookkeeping) -> None:
        """Cuts the log back to `step`, and to the evaluations that `bookkeeping` counts.

        It parses only the lines after the last mark before that step.
        """

        def kept_lines() -> Iterator[dict[str, Any]]:
            """From the end as it is when the first is asked for."""
            for line in SavedRun(self._run).lines(self._end.log.size) if self._path.exists() else ():
                is_logged = bookkeeping.has_final_evaluation if line.get("final") else not bookkeeping.evaluation_due
                if (line["step"], line["kind"] == "eval") <= (step, is_logged):
                    yield line

        with disk.writing(self._path):
            index, earlier = _Index.read(self._run), _event_files(self._run)
            paths = [self._path, *earlier[-1:]]
            marks = [each for each in index.marks if each.step < step] or [_Mark()]
            self._go_back_to(marks)
            is_untouched = index.stamps and index.stamps == [_stamp_of(path.lstat()) for path in paths if path.exists()]
            if is_untouched and self._cut_in_place(paths, kept_lines()):
                events = earlier[-1]
            else:
                self._go_back_to(marks)
                events = self._copy(paths, kept_lines())
            has_gap = self._end.lines < self.lines
            _replace_events(earlier, events, keeps_earlier=has_gap)
            disk.sync_path(self._run)
        _Index(self._marks).write(self._run)
        if has_gap:
            say(f"{self._path} has {self._end.lines:,} of its {self.lines:,} lines, so the curves have a gap.")
        self.lines, self._is_open = self._end.lines, True

    def add(self, kind: str, given: Iterable[tuple[int, Mapping[str, Any]]]) -> list[dict[str, Any]]:
        """Takes each line's step and values. Pass the user's names through `logged_name` first."""
        now, lines = round(time.time(), 3), []
        for step, values in given:
            line: dict[str, Any] = {"step": step, "kind": kind, "time": now}
            for name, value in values.items():
                line[name] = (
                    None if isinstance(value, float) and not math.isfinite(value) else value
                )  # JSON has no NaN.
            lines.append(line)
        with disk.writing(self._path):
            self._append(iter(lines))
        self.lines += len(lines)
        return lines

    def sync(self) -> None:
        """May be called from another thread."""
        if self._is_open:
            with disk.writing(self._path):
                self._sync_files()
            if (marks := self._marks)[-1].lines:
                _Index(marks).write(self._run)

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            with contextlib.suppress(OSError):
                found = list(map(os.fstat, self._descriptors))
                if [each.st_size for each in found] == [self._end.log.size, self._end.events.size]:
                    _Index(self._marks, list(map(_stamp_of, found))).write(self._run)
        self._close_files()

    def _go_back_to(self, marks: list[_Mark]) -> None:
        self._marks, self._end = marks, marks[-1]

    def _cut_in_place(self, paths: Sequence[Path], lines: Iterator[dict[str, Any]]) -> bool:
        """For files that their last writer has closed. Returns False if they do not go on with just these lines."""
        self._descriptors = [os.open(path, os.O_RDWR | os.O_APPEND) for path in paths]
        for descriptor, place, data in self._advance(lines):
            if os.pread(descriptor, len(data), place) != data:
                self._close_files()
                return False
        for descriptor, prefix in zip(self._descriptors, (self._end.log, self._end.events), strict=True):
            os.ftruncate(descriptor, prefix.size)
        return True

    def _copy(self, paths: Sequence[Path], lines: Iterator[dict[str, Any]]) -> Path:
        """Makes new files, so that a writer that was wrongly presumed dead can append only to the old ones."""
        staged = [self._run / f"{SCRATCH}{name}" for name in (METRICS, "events")]
        self._descriptors = [os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666) for path in staged]
        try:
            for path, target, prefix in zip(paths, staged, (self._end.log, self._end.events), strict=True):
                disk.write_file(target, prefix.read_from(path))
        except (FileNotFoundError, ValueError):  # One is missing or damaged, so all lines have to be parsed.
            self._go_back_to([_Mark()])
            for target in staged:
                os.truncate(target, 0)
        self._append(lines)
        self._sync_files()
        os.rename(staged[0], self._path)
        return staged[1]

    def _append(self, lines: Iterator[dict[str, Any]]) -> None:
        for descriptor, _, data in self._advance(lines):
            disk.write_all(descriptor, data)

    def _advance(self, lines: Iterator[dict[str, Any]]) -> Iterator[tuple[int, int, bytes]]:
        """Moves the end past these lines. On the way it yields each file, with a place and the bytes for it."""
        while (batch := list(itertools.islice(lines, _LINES_AT_ONCE))) or not self._end.events.size:
            step, count, log, events = self._end
            text = "".join(f"{json.dumps(line)}\n" for line in batch).encode()
            records = _as_events(batch, is_first=not events.size)
            yield from zip(self._descriptors, (log.size, events.size), (text, records), strict=True)
            step = max([step, *(line["step"] for line in batch)])
            self._end = _Mark(step, count + len(batch), log.plus(text), events.plus(records))
            if self._end.log.size >= self._marks[-1].log.size + _BYTES_BETWEEN_MARKS:
                self._marks = [*self._marks[-_MAX_MARKS:], self._end]

    def _sync_files(self) -> None:
        for descriptor in self._descriptors:
            disk.sync(descriptor)

    def _close_files(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())


def _event_files(run: Path) -> list[Path]:
    """Oldest first."""
    return sorted(run.glob(f"{_EVENTS_PREFIX}{'[0-9]' * 10}{_EVENTS_SUFFIX}"))


def _replace_events(earlier: Sequence[Path], new: Path, *, keeps_earlier: bool) -> None:
    """Makes `new` the run's only event file. It may be one of the `earlier` ones.

    `keeps_earlier` is for a log that has lost lines: the old files may still have them, so they are moved to a folder.
    """
    # Numbered, not dated: a TensorBoard that is watching reads files in name order, and clocks differ.
    number = 1 + max((int(path.suffixes[-2][1:]) for path in earlier), default=0)
    disk.rename(new, new.with_name(f"{_EVENTS_PREFIX}{number:010}{_EVENTS_SUFFIX}"))
    for path in (each for each in earlier if each != new):
        if keeps_earlier:
            folder = path.with_name(f"events-before-gap-{number}")
            disk.make_folder(folder)
            disk.rename(path, folder / path.name)
            say(f"Kept the earlier curves for TensorBoard in {folder}.")
        else:
            os.unlink(path)


def _as_events(lines: Iterable[dict[str, Any]], *, is_first: bool) -> bytes:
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
