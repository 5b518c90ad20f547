"""metrics.jsonl, the record of a run from which the event file is derived."""

import contextlib
import itertools
import json
import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.storage import tensorboard_events
from runner.storage.checkpoint.bookkeeping import Bookkeeping
from runner.storage.log_index import Index, Mark, stamp_of
from runner.storage.metrics_reader import read_lines
from runner.storage.run_folder import METRICS
from runner.system import disk
from runner.system.console import say

_BYTES_BETWEEN_MARKS, _MAX_MARKS = 2**16, 512
_LINES_AT_ONCE = 1000


class MetricsLog:
    """Appends to the log, but touches no file until `open`. `lines` is its length at the checkpoint being resumed."""

    def __init__(self, run: Path, lines: int) -> None:
        self.lines = lines
        self._run = run
        self._path = run / METRICS
        self._descriptors: list[int] = []  # Of the log and the event file.
        self._go_back_to([Mark()])
        self._is_open = False

    def open(self, step: int, bookkeeping: Bookkeeping) -> None:
        """Cuts the log back to `step`, and to the evaluations that `bookkeeping` counts.

        It parses only the lines after the last mark before that step.
        """

        def kept_lines() -> Iterator[dict[str, Any]]:
            """From the end as it is when the first is asked for."""
            for line in read_lines(self._run, self._end.log.size) if self._path.exists() else ():
                is_logged = bookkeeping.has_final_evaluation if line.get("final") else not bookkeeping.evaluation_due
                if (line["step"], line["kind"] == "eval") <= (step, is_logged):
                    yield line

        with disk.writing(self._path):
            index, earlier = Index.read(self._run), tensorboard_events.files_in(self._run)
            paths = [self._path, *earlier[-1:]]
            marks = [each for each in index.marks if each.step < step] or [Mark()]
            self._go_back_to(marks)
            is_untouched = index.stamps and index.stamps == [stamp_of(path.lstat()) for path in paths if path.exists()]
            if is_untouched and self._cut_in_place(paths, kept_lines()):
                events = earlier[-1]
            else:
                self._go_back_to(marks)
                events = self._copy(paths, kept_lines())
            has_gap = self._end.lines < self.lines
            tensorboard_events.replace(earlier, events, keeps_earlier=has_gap)
            disk.sync_path(self._run)
        Index(self._marks).write(self._run)
        if has_gap:
            say(f"{self._path} has {self._end.lines:,} of its {self.lines:,} lines, so the curves have a gap.")
        self.lines, self._is_open = self._end.lines, True

    def add(self, step: int, kind: str, values: Mapping[str, Any]) -> dict[str, Any]:
        """Pass the user's names through `logged_name` first."""
        line: dict[str, Any] = {"step": step, "kind": kind, "time": round(time.time(), 3)}
        for name, value in values.items():
            line[name] = None if isinstance(value, float) and not math.isfinite(value) else value  # JSON has no NaN.
        with disk.writing(self._path):
            self._append(iter([line]))
        self.lines += 1
        return line

    def sync(self) -> None:
        """May be called from another thread."""
        if self._is_open:
            with disk.writing(self._path):
                self._sync_files()
            if (marks := self._marks)[-1].lines:
                Index(marks).write(self._run)

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            with contextlib.suppress(OSError):
                found = list(map(os.fstat, self._descriptors))
                if [each.st_size for each in found] == [self._end.log.size, self._end.events.size]:
                    Index(self._marks, list(map(stamp_of, found))).write(self._run)
        self._close_files()

    def _go_back_to(self, marks: list[Mark]) -> None:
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
        staged = [self._run / f".tmp-{name}" for name in (METRICS, "events")]
        self._descriptors = [os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666) for path in staged]
        try:
            for path, target, prefix in zip(paths, staged, (self._end.log, self._end.events), strict=True):
                disk.write_file(target, prefix.read_from(path))
        except (FileNotFoundError, ValueError):  # One is missing or damaged, so all lines have to be parsed.
            self._go_back_to([Mark()])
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
            records = tensorboard_events.encode(batch, is_first=not events.size)
            yield from zip(self._descriptors, (log.size, events.size), (text, records), strict=True)
            step = max([step, *(line["step"] for line in batch)])
            self._end = Mark(step, count + len(batch), log.plus(text), events.plus(records))
            if self._end.log.size >= self._marks[-1].log.size + _BYTES_BETWEEN_MARKS:
                self._marks = [*self._marks[-_MAX_MARKS:], self._end]

    def _sync_files(self) -> None:
        for descriptor in self._descriptors:
            disk.sync(descriptor)

    def _close_files(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())
