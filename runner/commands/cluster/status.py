"""Finds the state and progress of runs. It takes no lock, and reads little of each."""

import dataclasses
import os
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from runner.commands.cluster.ledger import Ledger, Order
from runner.commands.cluster.status_scores import latest_scores
from runner.interface.callback import SPEED
from runner.storage import exit_notes, lock, mirror_note
from runner.storage.checkpoint import catalog, locate, summary
from runner.storage.find_runs import runs_below
from runner.storage.metrics_reader import Tail
from runner.storage.run_folder import METRICS
from runner.system.console import say
from runner.system.errors import DamageError, RefusedError, RunnerError, UsageError, require
from runner.training.logged_scores import Score

RunState = Literal["pending", "running", "stopped", "finished", "refused", "crashed"]

_RECENT_SPEEDS = 5


@dataclasses.dataclass
class Status:
    """A run's status. `step` is its current step if it is running, else its resume step. `steps` is its target."""

    path: Path
    state: RunState = "pending"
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
            try:
                self._orders[key] = Ledger.read(root).orders
            except RunnerError as error:
                say(error.message)
                self._orders[key] = {}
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
    status.scores = latest_scores(status.path, last_logged)
    status.steps_per_second = statistics.median(speeds) if speeds else None
    if status.state == "running":
        status.step = max(status.step, last_logged)
    if status.state != "finished" and status.steps_per_second and status.steps and status.step < status.steps:
        status.seconds_left = round((status.steps - status.step) / status.steps_per_second, 1)
