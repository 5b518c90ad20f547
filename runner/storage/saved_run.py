"""The one reader of a run. It takes no lock and writes nothing, so the run may be live, or a mirror's."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import math
import os
import shlex
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from runner.interface.state import State
from runner.storage import layout, lock
from runner.storage.checkpoint import Checkpoint
from runner.storage.layout import CHECKPOINTS, MANIFEST, METRICS, Entry, Failure, Kind, Location, MirrorNote
from runner.storage.manifest import MAX_MANIFEST_BYTES, read_regular_file
from runner.storage.record import Bookkeeping, Goal, Record, inexact_from, is_pruned, last_resume
from runner.system.console import say
from runner.system.errors import DamageError, RunnerError, UsageError

_BLOCK_BYTES = 2**16
_MAX_ARCHIVED_BYTES = 2**23


@dataclasses.dataclass
class Recovered:
    """A whole checkpoint that has been read to its last byte."""

    checkpoint: Checkpoint
    policy: dict[str, np.ndarray]
    state: State  # Empty if the run was pruned.
    damaged: list[Path] = dataclasses.field(default_factory=list)  # Newer checkpoints.
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)  # For the run's history.

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "Recovered":
        """Raises DamageError."""
        policy = checkpoint.read_policy()
        return cls(checkpoint, policy, {} if is_pruned(checkpoint.record.history) else checkpoint.read_state())


class Summary(NamedTuple):
    """A run's progress. Its `record` is neither verified nor migrated."""

    step: int
    goal: Goal
    bookkeeping: Bookkeeping
    restarts: int
    pruned: bool
    inexact_from: int | None
    last_resume: str | None
    record: Record

    def reaches(self, goal: Goal) -> bool:
        return self.bookkeeping.is_finished(self.step, goal)


class SavedRun:
    """Making one reads nothing, and its folder need not exist. It prints as the user knows it."""

    def __init__(self, folder: Location | Path) -> None:
        self.location = Location.of(folder)
        self.path = self.location.path

    @classmethod
    def around(cls, checkpoint: Checkpoint) -> "SavedRun":
        """The run that it lies in, if it lies in one."""
        return cls(checkpoint.location.at(Path(os.path.abspath(checkpoint.path)).parent.parent))

    def __str__(self) -> str:
        return str(self.location)

    # The checkpoints.

    def entries(self, kind: Kind | None = None) -> list[Entry]:
        """Newest first."""
        try:
            paths = list((self.path / CHECKPOINTS).iterdir())
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise UsageError(f"Cannot list {self.location / CHECKPOINTS}: {error.strerror}.") from None
        names = ((layout.CHECKPOINT_NAME.fullmatch(path.name), path) for path in paths)
        found = [Entry(int(name[2]), int(name[3] or 0), name[1], path) for name, path in names if name]
        return sorted((entry for entry in found if kind in (None, entry.kind)), reverse=True)

    def newest_name(self) -> str | None:
        return next((entry.path.name for entry in self.entries("step")), None)

    def open(self, entry: Entry) -> Checkpoint:
        return Checkpoint.open(self.location.at(entry.path))

    def checkpoints(self, kind: Kind | None = None) -> list[Checkpoint]:
        """Those that have an intact manifest, newest first."""
        found = []
        for entry in self.entries(kind):
            with contextlib.suppress(DamageError):
                found.append(self.open(entry))
        return found

    def best(self, *, with_final: bool = True) -> Checkpoint | None:
        """A final one was scored only because the run ended there, and no longer counts if the run trains on."""
        scored = [each for each in self.checkpoints("best") if not math.isnan(each.record.bookkeeping["score"])]
        scored = [each for each in scored if with_final or not each.record.bookkeeping.get("final")]
        return max(scored, key=lambda each: each.record.bookkeeping["score"], default=None)

    def newest_intact(self) -> Recovered:
        """The checkpoint from which the run resumes. Raises DamageError if there is none."""
        damaged: dict[Path, str] = {}
        for entry in self.entries("step"):
            try:
                recovered = Recovered.read(self.open(entry))
            except DamageError as error:
                if not os.path.lexists(entry.path):  # Pruned by the live run that a dry run is looking at.
                    return self.newest_intact()
                damaged[entry.path] = error.message
                continue
            if damaged:
                say("\n".join(f"Damaged: {problem}" for problem in damaged.values()))
                say(f"Falling back to the newest intact checkpoint, {recovered.checkpoint}.")
            return dataclasses.replace(recovered, damaged=list(damaged))
        raise self._none_intact(list(damaged.values()))

    def summary(self) -> Summary | None:
        """Of the newest readable checkpoint, quickly enough for a thousand runs. None if the run has not started."""
        summary = self._newest_summary()
        if summary is None and (self.entries("step") or os.path.exists(self.path / METRICS)):
            summary = self._newest_summary()  # It may have started just now.
            if summary is None:
                raise DamageError("no checkpoint can be read")
        return summary

    def witness_of(self, checkpoint: Checkpoint) -> dict[str, Any] | None:
        """None if it has none, or a damaged one."""
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            _, checksum, witness = json.loads(self.witness_lines().get(checkpoint.manifest.key(), b""))
            return dict(witness) if checksum == hashlib.sha256(json.dumps(witness).encode()).hexdigest() else None
        return None

    def witness_lines(self) -> dict[str, bytes]:
        """By the key of their manifest."""
        with contextlib.suppress(RunnerError):
            lines = read_regular_file(self.location / layout.WITNESSES, 4 * MAX_MANIFEST_BYTES).splitlines(
                keepends=True
            )
            return {line[2:66].decode(errors="replace"): line for line in lines if line.endswith(b"\n")}
        return {}

    def spare_files(self) -> list[Path]:
        """All that the whole checkpoints hold beside the newest policy."""
        return [
            path
            for age, entry in enumerate(self.entries("step"))
            for path in entry.path.iterdir()
            if age or path.name not in (layout.POLICY, MANIFEST)
        ]

    # The log, whose last line may be torn by a kill or still being written.

    def lines(self, start: int = 0) -> Iterator[dict[str, Any]]:
        """From the byte `start` on. Raises OSError."""
        with (self.path / METRICS).open("rb") as file:
            file.seek(start)
            for text in file:
                with contextlib.suppress(ValueError, KeyError, TypeError):
                    line = json.loads(text)
                    if isinstance(line["step"], int) and isinstance(line["kind"], str):
                        yield line

    def newest_lines(self, kind: str, at_once: int) -> Iterator[dict[str, Any]]:
        """Those of one kind, newest first. It reads only as far as it is asked, and parses `at_once` at a time."""
        return _parsed(self._newest_texts(kind, blocks=None), at_once)

    def latest(self, kind: str, key: str, count: int) -> list[Any]:
        """The numbers under `key` in the last `count` lines of one kind, newest first, if those are near the end."""
        lines = itertools.islice(_parsed(self._newest_texts(kind, blocks=1), count), count)
        return [line[key] for line in lines if isinstance(line, dict) and isinstance(line.get(key), int | float)]

    def last_logged_step(self) -> int:
        return max((step for kind in ("episode", "train") for step in self.latest(kind, "step", 1)), default=0)

    # What else the folder notes.

    def code(self) -> dict[str, bytes]:
        """The archived sources and diffs, by name."""
        texts = {}
        with (
            contextlib.suppress(OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error),
            zipfile.ZipFile(self.path / layout.CODE) as archive,
        ):
            for entry in archive.infolist():
                if entry.file_size <= _MAX_ARCHIVED_BYTES:
                    texts[entry.filename] = archive.read(entry)
        return texts

    def writer(self, flocks: Mapping[str, int]) -> lock.Writer | None:
        """Who holds the run, or died holding it. `flocks` is what `lock.local_flocks` gave."""
        return lock.writer_of(self.path, flocks)

    def stop_reason(self) -> str:
        with contextlib.suppress(OSError, ValueError):
            return f"by {(self.path / layout.STOP_NOTE).read_text()[:100]}"
        return ""

    def last_failure(self) -> Failure | None:
        """Unless the newest checkpoint has changed since, as when a newer copy replaces the run."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            noted = json.loads(layout.failure_note(self.path).read_bytes())
            if noted["checkpoint"] == self.newest_name():
                return Failure(int(noted["exit_status"]), str(noted["why"]))
        return None

    def mirror_note(self) -> MirrorNote | None:
        with contextlib.suppress(OSError, ValueError, TypeError):
            return MirrorNote(**json.loads((self.path / layout.MIRROR_NOTE).read_bytes()))
        return None

    def is_mirrored_to(self, url: str) -> bool:
        """Whether that mirror is known to have the last save."""
        note = self.mirror_note()
        return note is not None and (note.url, note.checkpoint) == (url, self.newest_name())

    def _newest_summary(self) -> Summary | None:
        """The manifest's checksum is left to `verify` and to a resume, as it costs more than all the rest."""
        for entry in self.entries("step"):
            with contextlib.suppress(DamageError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
                data = read_regular_file(self.location.at(entry.path / MANIFEST), MAX_MANIFEST_BYTES)
                record = Record(**json.loads(data)["record"])
                return Summary(
                    entry.step,
                    Goal.of(record.fingerprint),
                    Bookkeeping.read(record.bookkeeping),
                    sum(event["event"] == "resume" for event in record.history),
                    is_pruned(record.history),
                    inexact_from(record.history),
                    last_resume(record.history),
                    record,
                )
            if not os.path.lexists(entry.path):  # The live run has replaced it.
                return self._newest_summary()
        return None

    def _newest_texts(self, kind: str, blocks: int | None) -> Iterator[bytes]:
        marker, rest = f'"kind": "{kind}"'.encode(), b""
        with contextlib.suppress(OSError), (self.path / METRICS).open("rb", buffering=0) as log:
            for end in range(os.fstat(log.fileno()).st_size, 0, -_BLOCK_BYTES)[:blocks]:
                start = max(0, end - _BLOCK_BYTES)
                block = os.pread(log.fileno(), end - start, start) + rest
                rest, _, block = block.partition(b"\n") if start else (b"", b"", block)
                before = len(block)
                while (found := block.rfind(marker, 0, before)) >= 0:
                    before, after = block.rfind(b"\n", 0, found) + 1, block.find(b"\n", found)
                    yield block[before : after if after >= 0 else None]

    def _none_intact(self, problems: list[str]) -> DamageError:
        from runner.config.binding import allow_imports_flag  # It loads gin.

        lines = [f"Cannot resume {self}: no intact checkpoint is left. Nothing was deleted."]
        lines += [f"  {problem}" for problem in problems or [f"It has logs, but no {CHECKPOINTS}/step-*."]]
        for checkpoint in self.checkpoints():
            try:
                checkpoint.read_policy()
            except DamageError:
                continue
            lines.append(
                f"The weights of step {checkpoint.record.step:,} are intact. To train on from them:\n"
                f"  python -m runner fork {shlex.quote(str(checkpoint))} --weights_only --base_dir NEW"
                + allow_imports_flag(checkpoint.record.config)
            )
            break
        lines.append("Or restore the files from a copy, or start again with --fresh, which moves this run aside.")
        return DamageError("\n".join(lines))


def _parsed(texts: Iterator[bytes], at_once: int) -> Iterator[dict[str, Any]]:
    """Parses several lines with one call, which costs far less than a call for each."""
    while some := list(itertools.islice(texts, at_once)):
        try:
            yield from json.loads(b"[%b]" % b",".join(some))
        except ValueError:  # One was torn by a kill, or is still being written.
            if len(some) > 1:
                yield from _parsed(iter(some), 1)
