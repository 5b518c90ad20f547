"""metrics.jsonl, the record of a run from which the event file is derived."""

import json
import math
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from runner.storage.checkpoint.bookkeeping import Bookkeeping
from runner.storage.metrics_reader import read_lines
from runner.storage.run_folder import METRICS
from runner.storage.tensorboard_events import EventFile
from runner.system import disk
from runner.system.console import say


class MetricsLog:
    """Appends to the log, but touches no file until `open`. `lines` is its length at the checkpoint being resumed."""

    _descriptor: int
    _events: EventFile

    def __init__(self, run: Path, lines: int) -> None:
        self.lines = lines
        self._run = run
        self._path = run / METRICS
        self._is_open = False

    def open(self, step: int, bookkeeping: Bookkeeping) -> None:
        """Cuts the log back to `step`, and to the evaluations that `bookkeeping` counts."""
        kept = 0

        def encoded_lines() -> Iterator[bytes]:
            nonlocal kept
            for line in read_lines(self._run) if self._path.exists() else ():
                is_logged = bookkeeping.has_final_evaluation if line.get("final") else not bookkeeping.evaluation_due
                if (line["step"], line["kind"] == "eval") <= (step, is_logged):
                    kept += 1
                    yield _encode(line)

        with disk.writing(self._path):
            # A new file, so that a writer that was wrongly presumed dead can append only to the old one.
            disk.replace_file(self._path, disk.in_batches(encoded_lines()))
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND)
            self._events = EventFile(self._run, read_lines(self._run), keeps_earlier=kept < self.lines)
            disk.sync_path(self._run)
        if kept < self.lines:
            say(f"{self._path} has {kept:,} of its {self.lines:,} lines, so the curves have a gap.")
        self.lines, self._is_open = kept, True

    def add(self, step: int, kind: str, values: Mapping[str, float]) -> dict[str, Any]:
        line: dict[str, Any] = {"step": step, "kind": kind, "time": round(time.time(), 3)}
        for name, value in values.items():
            line.setdefault(name, value if math.isfinite(value) else None)  # JSON has no NaN.
        with disk.writing(self._path):
            disk.write_all(self._descriptor, _encode(line))
            self._events.add(line)
        self.lines += 1
        return line

    def sync(self) -> None:
        """May be called from another thread."""
        if self._is_open:
            with disk.writing(self._path):
                disk.sync(self._descriptor)
                self._events.sync()

    def close(self) -> None:
        if self._is_open:
            self._events.close()
            os.close(self._descriptor)


def _encode(line: Mapping[str, Any]) -> bytes:
    return json.dumps(line).encode() + b"\n"
