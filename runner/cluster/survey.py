"""Finds the runs below a folder, and tells how each stands. It takes no lock, and reads little of each."""

import contextlib
import dataclasses
import json
import os
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from runner import lock, outcome
from runner.checkpoint import catalog, locate, recovery
from runner.checkpoint.catalog import CHECKPOINTS
from runner.checkpoint.manifest import MANIFEST, MAX_MANIFEST_BYTES, read_regular_file
from runner.cluster.ledger import Ledger, Order
from runner.console import say
from runner.errors import DamageError, RefusedError, RunnerError, UsageError, require
from runner.folder import CONFIG, METRICS, SWEEP

RunState = Literal["pending", "running", "stopped", "finished", "refused", "crashed"]

_RECENT_EPISODES = 20
_RECENT_SPEEDS = 5
_TAIL_BYTES = 2**16


@dataclasses.dataclass
class Status:
    """`step` is where a running run is, and where any other would resume. `steps` is where it is to end."""

    path: Path
    state: RunState = "pending"
    why: str = ""
    step: int = 0
    steps: int | None = None
    score: float | None = None
    steps_per_second: float | None = None
    seconds_left: float | None = None
    restarts: int = 0
    pruned: bool = False


class Saved(NamedTuple):
    step: int
    steps: int
    bookkeeping: dict[str, Any]
    config: str
    restarts: int
    pruned: bool

    def reaches(self, steps: int) -> bool:
        return outcome.is_finished(self.step, steps, self.bookkeeping)


def statuses(roots: Sequence[Path]) -> list[Status]:
    """Of the runs at or below `roots`, with those that a sweep has ordered but not yet started."""
    survey = Survey()
    found: dict[str, Path] = {}
    for root in roots:
        if not os.path.exists(root):
            raise UsageError(f"There is no {root}.{locate.nearby(root)}")
        require(root.is_dir(), f"{root} is not a folder. Name a run, or a folder above runs.")
        for run in survey.runs_below(root, set()):
            found.setdefault(os.path.realpath(run), run)
    return [survey.status(run) for run in found.values()]


class Survey:
    """One look at the machine's locks and at each sweep's ledger serves for many runs."""

    def __init__(self) -> None:
        self._flocks = lock.local_flocks()
        self._orders: dict[str, dict[str, Order]] = {}

    def runs_below(self, folder: Path, seen: set[tuple[int, int]]) -> Iterator[Path]:
        try:
            found = folder.stat()
            with os.scandir(folder) as listing:
                is_folder = {each.name: os.path.isdir(each) if each.is_symlink() else each.is_dir() for each in listing}
            has_checkpoints = CHECKPOINTS in is_folder and catalog.entries(folder)
        except (OSError, UsageError):
            say(f"Skipped {folder}, which cannot be listed.")
            return
        if (found.st_dev, found.st_ino) in seen:  # A link leads here a second time.
            return
        seen.add((found.st_dev, found.st_ino))
        if has_checkpoints or {CONFIG, METRICS} <= is_folder.keys():
            yield folder
            is_folder.pop(CHECKPOINTS, None)
        ordered = self._orders_in(folder) if SWEEP in is_folder else {}
        for name in sorted({*ordered, *(name for name in is_folder if is_folder[name] and name[0] != ".")}):
            yield from [folder / name] if name in ordered else self.runs_below(folder / name, seen)

    def status(self, run: Path) -> Status:
        status = Status(run)
        parent, name = os.path.split(os.path.abspath(run))
        if order := self._orders_in(Path(parent)).get(name):
            status.steps = order.steps
        writer = lock.writer(run, self._flocks)
        try:
            saved = newest_saved(run)
        except RunnerError as error:
            return dataclasses.replace(status, state="crashed", why=error.message)
        if saved:
            status.step, status.restarts, status.pruned = saved.step, saved.restarts, saved.pruned
            status.steps = saved.steps if saved.pruned else max(saved.steps, status.steps or 0)
            if saved.reaches(status.steps):
                status.state, status.why = "finished", "pruned" * saved.pruned
            else:
                status.state = "stopped"
                status.why = "to be extended" if saved.reaches(saved.steps) else outcome.stop_reason(run)

        if writer and writer.is_alive:
            status.state, status.why = "running", writer.description
        elif failure := outcome.last_failure(run):
            # A mistyped command does not undo a finished run.
            if status.state != "finished" or failure.exit_status != UsageError.exit_status:
                is_refusal = failure.exit_status in (UsageError.exit_status, RefusedError.exit_status)
                status.state, status.why = "refused" if is_refusal else "crashed", failure.why
        elif writer and status.state != "finished":
            status.state, status.why = "crashed", f"killed, or its machine went down: {writer.description}"
        _add_progress(status)
        return status

    def _orders_in(self, root: Path) -> dict[str, Order]:
        key = os.path.abspath(root)
        if key not in self._orders:
            try:
                self._orders[key] = Ledger.read(root).orders
            except RunnerError as error:
                say(error.message)
                self._orders[key] = {}
        return self._orders[key]


def newest_saved(run: Path) -> Saved | None:
    """Leaves the manifest's checksum to `verify` and to a resume: it costs more than all else here together."""
    entries = catalog.entries(run, "step")
    for entry in entries:
        with contextlib.suppress(DamageError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            record = json.loads(read_regular_file(entry.path / MANIFEST, MAX_MANIFEST_BYTES))["record"]
            return Saved(
                entry.step,
                int(record["fingerprint"]["config.Run.steps"]),
                {"evaluation_due": record["bookkeeping"]["evaluation_due"]},
                str(record["config"]),
                sum(event["event"] == "resume" for event in record["history"]),
                recovery.is_pruned(record["history"]),
            )
        if not os.path.lexists(entry.path):  # The live run has replaced it.
            return newest_saved(run)
    if entries or os.path.exists(run / METRICS):
        raise DamageError("no checkpoint can be read")
    return None


def _add_progress(status: Status) -> None:
    lines = _log_tail(status.path / METRICS)
    returns = [value for _, value in _latest(lines, "episode", "return", _RECENT_EPISODES)]
    speeds = _latest(lines, "train", "time_steps_per_second", _RECENT_SPEEDS)
    status.score = statistics.fmean(returns) if returns else None
    status.steps_per_second = statistics.median(value for _, value in speeds) if speeds else None
    if status.state == "running":
        status.step = max([status.step, *(step for step, _ in speeds + _latest(lines, "episode", "return", 1))])
    if status.steps_per_second and status.steps and status.step < status.steps:
        status.seconds_left = round((status.steps - status.step) / status.steps_per_second, 1)


def _log_tail(path: Path) -> bytes:
    with contextlib.suppress(OSError), path.open("rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
        return file.read(_TAIL_BYTES)
    return b""


def _latest(log: bytes, kind: str, key: str, count: int) -> list[tuple[int, float]]:
    """The step and value of the last lines of one kind, newest first. Only those are parsed, and in one go."""
    lines: list[bytes] = []
    marker, end = f'"kind": "{kind}"'.encode(), log.rfind(b"\n") + 1  # The last line may be half written.
    while len(lines) < count and (place := log.rfind(marker, 0, end)) >= 0:
        end = log.rfind(b"\n", 0, place) + 1
        if log.startswith(b"{", end):  # The first may be cut off.
            lines.append(log[end : log.index(b"\n", place)])
    with contextlib.suppress(ValueError, KeyError, TypeError):
        parsed = json.loads(b"[%s]" % b",".join(lines))
        return [(int(line["step"]), float(line[key])) for line in parsed if line.get(key) is not None]
    return []
