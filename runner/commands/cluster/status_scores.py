"""A run's present scores, as a report would give them. It reads the log from its end, and only as far as it must."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from runner.fingerprint.tasks import log_key
from runner.storage.checkpoint import catalog
from runner.storage.checkpoint.manifest import MANIFEST, MAX_MANIFEST_BYTES, read_regular_file
from runner.storage.run_folder import METRICS
from runner.system.errors import RunnerError
from runner.training.logged_scores import MAX_SCORED_EPISODES, Score, Timeline, sources_in, training_score

_BLOCK_BYTES = 2**17
_EPISODES_AT_ONCE = 100
_EVERY = "config.Evaluation.every"


def latest_scores(run: Path, end: int) -> list[Score]:
    """The run's score comes first: that of its last evaluation, or else of training. `end` is its last step."""
    for entry in catalog.entries(run, "step"):
        # As in `summary.newest`, the manifest's checksum would cost more than all the rest.
        with contextlib.suppress(RunnerError, OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            record = json.loads(read_regular_file(entry.path / MANIFEST, MAX_MANIFEST_BYTES))["record"]
            with (run / METRICS).open("rb") as log:
                return list(_scores(log, record, max(end, entry.step)))
    return []


def _scores(log: BinaryIO, record: dict[str, Any], end: int) -> Iterator[Score]:
    timeline = Timeline(record["fingerprint"], record["customized"], record["history"])
    changed = {each["key"] for event in record["history"] for each in event.get("differences", ())}
    may_have_evaluated = record["fingerprint"].get(_EVERY) or _EVERY in changed
    if may_have_evaluated and (line := next(_parsed(_newest_first(log, "eval"), 1), None)):
        for source in sources_in(line):
            if (value := line.get(log_key(source, "return"))) is not None:
                yield Score(source, value, line["step"], timeline.task(source, line), timeline.cut(source, line))

    episodes = _parsed(_newest_first(log, "episode"), _EPISODES_AT_ONCE)
    if last := next(episodes, None):
        task = timeline.task("train", last)
        recent = itertools.takewhile(lambda line: line["step"] >= 0.9 * end, episodes)
        lines = [last, *itertools.islice(recent, MAX_SCORED_EPISODES - 1)]
        if changed:
            lines = [line for line in lines if timeline.task("train", line) == task]
        points = [(line["step"], line["return"]) for line in lines]
        yield Score("train", training_score(points[::-1], end), end, task, 0)


def _parsed(texts: Iterator[bytes], at_once: int) -> Iterator[dict[str, Any]]:
    """Parses several lines with one call, which costs far less than a call for each."""
    while some := list(itertools.islice(texts, at_once)):
        try:
            yield from json.loads(b"[%b]" % b",".join(some))
        except ValueError:  # One was torn by a kill, or is still being written.
            if len(some) > 1:
                yield from _parsed(iter(some), 1)


def _newest_first(log: BinaryIO, kind: str) -> Iterator[bytes]:
    """The lines of one kind."""
    marker, rest = f'"kind": "{kind}"'.encode(), b""
    for end in range(os.fstat(log.fileno()).st_size, 0, -_BLOCK_BYTES):
        start = max(0, end - _BLOCK_BYTES)
        block = os.pread(log.fileno(), end - start, start) + rest
        rest, _, block = block.partition(b"\n") if start else (b"", b"", block)
        if marker in block:
            yield from (text for text in reversed(block.split(b"\n")) if marker in text)
