"""Finds the state, progress and scores of runs, and shows them. It takes no lock, and reads little of each."""

import collections
import contextlib
import dataclasses
import itertools
import os
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from runner.fingerprint.tasks import (
    CUT,
    MAX_SCORED_EPISODES,
    Score,
    Timeline,
    cut_in_words,
    log_key,
    played_in,
    sources_in,
    title_of,
    training_score,
)
from runner.interface.callback import SPEED
from runner.storage import lock
from runner.storage.finding import require_exists, runs_below
from runner.storage.layout import Location
from runner.storage.ledger import Order, orders_in
from runner.storage.record import Record
from runner.storage.saved_run import SavedRun, Summary
from runner.system.errors import RefusedError, RunnerError, UsageError, require
from runner.system.text import aligned, counted, format_duration

_RunState = Literal["pending", "running", "stopped", "finished", "refused", "crashed"]

_RECENT_SPEEDS = 5

_EPISODES_AT_ONCE = 100
_EVERY = "config.Evaluation.every"


@dataclasses.dataclass
class Status:
    """A run's status. `step` is its current step if it is running, else its resume step. `steps` is its target."""

    run: SavedRun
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


def statuses(roots: Sequence[Location]) -> list[Status]:
    """The status of each run at or below `roots`, including those that a sweep has ordered but not yet started."""
    survey = Survey()
    found: dict[str, SavedRun] = {}
    for root in roots:
        require_exists(root)
        require(root.path.is_dir(), f"{root} is not a folder. Name a run, or a folder above runs.")
        for run in runs_below(root, survey.orders_in):
            found.setdefault(os.path.realpath(run.path), run)
    return [survey.status(run) for run in found.values()]


class Survey:
    """Finds the status of many runs, reading the machine's locks and each sweep's ledger only once."""

    def __init__(self) -> None:
        self._flocks = lock.local_flocks()
        self._orders: dict[str, dict[str, Order]] = {}

    def status(self, run: SavedRun) -> Status:
        status = Status(run)
        parent, name = os.path.split(os.path.abspath(run.path))
        if order := self.orders_in(Path(parent)).get(name):
            status.steps = order.steps
        writer = run.writer(self._flocks)
        try:
            saved = run.summary()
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
                status.why = "to be extended" if saved.reaches(saved.goal) else run.stop_reason()

        if writer and writer.is_alive:
            status.state, status.why = "running", writer.description
        elif failure := run.last_failure():
            is_refusal = failure.exit_status in (UsageError.exit_status, RefusedError.exit_status)
            # A mistyped or refused command does not undo a finished run.
            if status.state != "finished" or not is_refusal:
                status.state, status.why = "refused" if is_refusal else "crashed", failure.why
            elif failure.exit_status == RefusedError.exit_status:
                status.why = f"{'pruned; ' if status.pruned else ''}a later command was refused: {failure.why}"
        elif writer and status.state != "finished":
            status.state, status.why = "crashed", f"killed, or its machine went down: {writer.description}"
        _add_progress(status, saved)
        if note := run.mirror_note():
            behind = max(0, status.step - (note.step or 0))
            status.mirror = {"url": note.url, "step": note.step, "steps_behind": behind}
            status.mirror |= {"has_last_save": run.is_mirrored_to(note.url), "problem": note.problem}
        return status

    def orders_in(self, root: Path) -> dict[str, Order]:
        key = os.path.abspath(root)
        if key not in self._orders:
            self._orders[key] = orders_in(root)
        return self._orders[key]


def _add_progress(status: Status, saved: Summary | None) -> None:
    run = status.run
    last_logged, speeds = run.last_logged_step(), run.latest("train", SPEED, _RECENT_SPEEDS)
    if saved:
        with contextlib.suppress(RunnerError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            status.scores = list(_latest_scores(run, saved.record, max(last_logged, saved.step)))
    status.steps_per_second = statistics.median(speeds) if speeds else None
    if status.state == "running":
        status.step = max(status.step, last_logged)
    if status.state != "finished" and status.steps_per_second and status.steps and status.step < status.steps:
        status.seconds_left = round((status.steps - status.step) / status.steps_per_second, 1)


def _latest_scores(run: SavedRun, record: Record, end: int) -> Iterator[Score]:
    """As a report would give them, but read from the log's end, and only as far as needed. `end` is the last step.

    The run's score comes first: that of its last evaluation, or else of training.
    """
    timeline = Timeline(record.fingerprint, record.customized, record.history)
    changed = {each["key"] for event in record.history for each in event.get("differences", ())}
    may_have_evaluated = record.fingerprint.get(_EVERY) or _EVERY in changed
    if may_have_evaluated and (line := next(run.newest_lines("eval", 1), None)):
        for source in sources_in(line):
            if (value := line.get(log_key(source, "return"))) is not None:
                yield Score(source, value, line["step"], timeline.task(source, line), timeline.cut(source, line))

    episodes = run.newest_lines("episode", _EPISODES_AT_ONCE)
    if last := next(episodes, None):
        task = timeline.task("train", last)
        recent = itertools.takewhile(lambda line: line["step"] >= 0.9 * end, episodes)
        lines = [last, *itertools.islice(recent, MAX_SCORED_EPISODES - 1)]
        if changed:
            lines = [line for line in lines if timeline.task("train", line) == task]
        points = [(line["step"], line["return"]) for line in lines]
        yield Score("train", training_score(points[::-1], end), end, task, 0)


def as_json(status: Status) -> dict[str, Any]:
    scores = [each.as_json() for each in status.scores]
    first = {key: scores[0][key] if scores else None for key in ("score", "source", "task", "kwargs", "wrappers", CUT)}
    fields = {name: value for name, value in vars(status).items() if name != "run"}
    return {"path": str(status.run)} | fields | {"scores": scores} | first


def status_table(statuses: Sequence[Status]) -> str:
    header = ("run", "state", "step", "of", "score", "played in", "steps/s", "left", "restarts", "why")
    rows = [
        (
            str(each.run),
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
