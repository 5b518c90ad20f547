"""Finds the state, progress and scores of runs, and shows them. It takes no lock, and reads little of each."""

import collections
import contextlib
import dataclasses
import itertools
import json
import os
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Literal

from runner.fingerprint.tasks import CUT, log_key, played_in, title_of
from runner.interface.callback import SPEED
from runner.storage import exit_notes, lock, mirror_note
from runner.storage.checkpoint import catalog, locate, summary
from runner.storage.checkpoint.manifest import MANIFEST, MAX_MANIFEST_BYTES, read_regular_file
from runner.storage.find_runs import runs_below
from runner.storage.ledger import Order, orders_in
from runner.storage.metrics_reader import Tail
from runner.storage.run_folder import METRICS
from runner.system.errors import DamageError, RefusedError, RunnerError, UsageError, require
from runner.system.text import aligned, counted, format_duration
from runner.training.logged_scores import MAX_SCORED_EPISODES, Score, Timeline, cut_in_words, sources_in, training_score

_RunState = Literal["pending", "running", "stopped", "finished", "refused", "crashed"]

_RECENT_SPEEDS = 5

_BLOCK_BYTES = 2**17
_EPISODES_AT_ONCE = 100
_EVERY = "config.Evaluation.every"


@dataclasses.dataclass
class Status:
    """A run's status. `step` is its current step if it is running, else its resume step. `steps` is its target."""

    path: Path
    state: _RunState = "pending"
    why: str = ""
    step: int = 0
    steps: int | None = None
    scores: list[Score] = dataclasses.field(default_factory=list)  # The first is the run's score.
    steps_per_second: float | None = None
    seconds_left: float | None = None
    restarts: int = 0
    pruned: bool = False
    inexact_from: int | None = None
    last_resume: str | None = None
    mirror: dict[str, Any] | None = None


def statuses(roots: Sequence[Path]) -> list[Status]:
    """The status of each run at or below `roots`, including those that a sweep has ordered but not yet started."""
    survey = Survey()
    found: dict[str, Path] = {}
    for root in roots:
        locate.require_exists(root)
        require(root.is_dir(), f"{root} is not a folder. Name a run, or a folder above runs.")
        for run in runs_below(root, survey.orders_in):
            found.setdefault(os.path.realpath(run), run)
    return [survey.status(run) for run in found.values()]


class Survey:
    """Finds the status of many runs, reading the machine's locks and each sweep's ledger only once."""

    def __init__(self) -> None:
        self._flocks = lock.local_flocks()
        self._orders: dict[str, dict[str, Order]] = {}

    def status(self, run: Path) -> Status:
        status = Status(run)
        parent, name = os.path.split(os.path.abspath(run))
        if order := self.orders_in(Path(parent)).get(name):
            status.steps = order.steps
        writer = lock.writer(run, self._flocks)
        try:
            saved = newest_saved(run)
        except RunnerError as error:
            return dataclasses.replace(status, state="crashed", why=error.message)
        if saved:
            status.step, status.restarts, status.pruned = saved.step, saved.restarts, saved.pruned
            status.inexact_from, status.last_resume = saved.inexact_from, saved.last_resume
            status.steps = saved.goal.steps if saved.pruned else max(saved.goal.steps, status.steps or 0)
            if saved.reaches(goal := saved.goal._replace(steps=status.steps)):
                early_end = saved.bookkeeping.early_end(goal) if saved.step < goal.steps else None
                status.state, status.why = "finished", "pruned" if saved.pruned else early_end or ""
            else:
                status.state = "stopped"
                status.why = "to be extended" if saved.reaches(saved.goal) else exit_notes.stop_reason(run)

        if writer and writer.is_alive:
            status.state, status.why = "running", writer.description
        elif failure := exit_notes.last_failure(run):
            is_refusal = failure.exit_status in (UsageError.exit_status, RefusedError.exit_status)
            # A mistyped or refused command does not undo a finished run.
            if status.state != "finished" or not is_refusal:
                status.state, status.why = "refused" if is_refusal else "crashed", failure.why
            elif failure.exit_status == RefusedError.exit_status:
                status.why = f"{'pruned; ' if status.pruned else ''}a later command was refused: {failure.why}"
        elif writer and status.state != "finished":
            status.state, status.why = "crashed", f"killed, or its machine went down: {writer.description}"
        _add_progress(status)
        if note := mirror_note.read(run):
            behind = max(0, status.step - (note.step or 0))
            status.mirror = {"url": note.url, "step": note.step, "steps_behind": behind}
            status.mirror |= {"has_last_save": note.has_last_save(run), "problem": note.problem}
        return status

    def orders_in(self, root: Path) -> dict[str, Order]:
        key = os.path.abspath(root)
        if key not in self._orders:
            self._orders[key] = orders_in(root)
        return self._orders[key]


def newest_saved(run: Path) -> summary.Saved | None:
    """A summary of the run's newest checkpoint, or None if the run has not started."""
    saved = summary.newest(run)
    if saved is None and (catalog.entries(run, "step") or os.path.exists(run / METRICS)):
        saved = summary.newest(run)  # It may have started just now.
        if saved is None:
            raise DamageError("no checkpoint can be read")
    return saved


def _add_progress(status: Status) -> None:
    tail = Tail(status.path)
    last_logged = tail.last_step()
    speeds = tail.latest("train", SPEED, _RECENT_SPEEDS)
    status.scores = _latest_scores(status.path, last_logged)
    status.steps_per_second = statistics.median(speeds) if speeds else None
    if status.state == "running":
        status.step = max(status.step, last_logged)
    if status.state != "finished" and status.steps_per_second and status.steps and status.step < status.steps:
        status.seconds_left = round((status.steps - status.step) / status.steps_per_second, 1)


def _latest_scores(run: Path, end: int) -> list[Score]:
    """As a report would give them, but read from the log's end, and only as far as needed. `end` is the last step.

    The run's score comes first: that of its last evaluation, or else of training.
    """
    for entry in catalog.entries(run, "step"):
        # As in `summary.newest`, the manifest's checksum would cost more than all the rest.
        with contextlib.suppress(RunnerError, OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            record = json.loads(read_regular_file(entry.path / MANIFEST, MAX_MANIFEST_BYTES))["record"]
            with (run / METRICS).open("rb") as log:
                return list(_scores_in(log, record, max(end, entry.step)))
    return []


def _scores_in(log: BinaryIO, record: dict[str, Any], end: int) -> Iterator[Score]:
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


def as_json(status: Status) -> dict[str, Any]:
    scores = [each.as_json() for each in status.scores]
    first = {key: scores[0][key] if scores else None for key in ("score", "source", "task", "kwargs", "wrappers", CUT)}
    return vars(status) | {"path": str(status.path), "scores": scores} | first


def status_table(statuses: Sequence[Status]) -> str:
    header = ("run", "state", "step", "of", "score", "played in", "steps/s", "left", "restarts", "why")
    rows = [
        (
            str(each.path),
            each.state,
            f"{each.step:,}",
            _shown(each.steps, ","),
            *(_score(each.scores[0]) if each.scores else ("-", "-")),
            _shown(each.steps_per_second, ",.0f"),
            "-" if each.seconds_left is None else format_duration(each.seconds_left),
            str(each.restarts),
            _why(each),
        )
        for each in statuses
    ]
    return f"{aligned([header, *rows], numbers=(2, 3, 4, 6, 7, 8))}\n{tally([each.state for each in statuses])}"


def _score(score: Score) -> tuple[str, str]:
    return f"{score.value:,.1f}", played_in(score.source, score.task)


def _why(status: Status) -> str:
    inexact = "" if status.inexact_from is None else f"inexact from step {status.inexact_from:,}"
    resume = f"last resume {status.last_resume}" if status.last_resume in ("verified", "not compared") else ""
    cuts = [f"{title_of(each.source)}: {cut_in_words(each.cut)}" for each in status.scores if each.cut != 0]
    mirror = _mirror(**status.mirror) if status.mirror else ""
    return "; ".join(filter(None, (status.why, *cuts, resume, inexact, mirror)))


def _mirror(url: str, step: int | None, steps_behind: int, has_last_save: bool, problem: str) -> str:
    if has_last_save:
        return f"mirrored to step {step:,}"
    lag = "the mirror is empty" if step is None else f"the mirror is {steps_behind:,} steps behind"
    return f"{lag} ({problem})" if problem else lag


def tally(labels: Sequence[str]) -> str:
    counts = ", ".join(f"{count:,} {label}" for label, count in collections.Counter(labels).most_common())
    return f"{counted(len(labels), 'run')}: {counts}."


def _shown(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)
