"""Reads metrics.jsonl, whose lines may be torn by a kill or still being written."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.storage.run_folder import METRICS

SUCCESS = "is_success"

_TAIL_BYTES = 2**16


def read_lines(run: Path, start: int = 0) -> Iterator[dict[str, Any]]:
    """The log's complete lines from the byte `start` on, parsed. Raises OSError."""
    with (run / METRICS).open("rb") as file:
        file.seek(start)
        for text in file:
            with contextlib.suppress(ValueError, KeyError, TypeError):
                line = json.loads(text)
                if isinstance(line["step"], int) and isinstance(line["kind"], str):
                    yield line


class Tail:
    """The end of the log, which is as quick to read for a long run as for a short one."""

    def __init__(self, run: Path) -> None:
        self._bytes = b""
        with contextlib.suppress(OSError), (run / METRICS).open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
            self._bytes = file.read(_TAIL_BYTES)

    def last_step(self) -> int:
        return max((step for kind in ("episode", "train") for step in self.latest(kind, "step", 1)), default=0)

    def latest(self, kind: str, key: str, count: int) -> list[Any]:
        """The numbers under `key` in the last `count` lines of one kind, newest first. No other line is parsed."""
        log, lines = self._bytes, list[bytes]()
        marker, end = f'"kind": "{kind}"'.encode(), log.rfind(b"\n") + 1
        while len(lines) < count and (place := log.rfind(marker, 0, end)) >= 0:
            end = log.rfind(b"\n", 0, place) + 1
            if log.startswith(b"{", end):  # The tail's first line may be cut off.
                lines.append(log[end : log.index(b"\n", place)])
        with contextlib.suppress(ValueError):
            parsed = json.loads(b"[%s]" % b",".join(lines))
            return [line[key] for line in parsed if isinstance(line, dict) and isinstance(line.get(key), int | float)]
        return []
