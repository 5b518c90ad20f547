"""metrics.jsonl, the record of a run from which the event file is derived."""

import json
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner import disk
from runner.console import say
from runner.folder import METRICS
from runner.metrics.events import EventFile


class MetricsLog:
    """Touches no file until `open`. `lines` is how many the log had at the checkpoint being resumed."""

    _descriptor: int
    _events: EventFile

    def __init__(self, run: Path, lines: int) -> None:
        self.lines = lines
        self._run = run
        self._path = run / METRICS
        self._is_open = False

    def open(self, step: int, evaluation_due: bool) -> None:
        """Cuts the log back to `step`. An evaluation that is still due there will be logged again."""
        with disk.writing(self._path):
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
            kept, size = _lines_through(self._path, step, evaluation_due)
            os.ftruncate(self._descriptor, size)
            self._events = EventFile(self._run, kept)
            disk.sync_path(self._run)
        if len(kept) < self.lines:
            say(f"{self._path} has {len(kept):,} of its {self.lines:,} lines, so the curves have a gap.")
        self.lines, self._is_open = len(kept), True

    def add(self, step: int, kind: str, values: Mapping[str, float]) -> None:
        line: dict[str, Any] = {"step": step, "kind": kind, "time": round(time.time(), 3)}
        for name, value in values.items():
            line.setdefault(name, value if math.isfinite(value) else None)  # JSON has no NaN.
        with disk.writing(self._path):
            disk.write_all(self._descriptor, json.dumps(line).encode() + b"\n")
            self._events.add(line)
        self.lines += 1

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


def _lines_through(path: Path, step: int, evaluation_due: bool) -> tuple[list[dict[str, Any]], int]:
    """The lines to keep, and the byte at which the last of them ends."""
    kept, size = [], 0
    with path.open("rb") as file:
        for text in iter(file.readline, b""):
            try:
                line = json.loads(text)
                is_later = (line["step"], line["kind"] == "eval") > (step, not evaluation_due)
            except (ValueError, KeyError, TypeError):
                continue  # Torn by a kill or a power cut.
            if is_later or not text.endswith(b"\n"):
                break
            kept.append(line)
            size = file.tell()
    return kept, size
