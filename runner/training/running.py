"""Trains a run that has been judged and restored: opens its files, runs the loop, and says how it ended."""

import contextlib
import copy
import dataclasses
import shlex
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from runner.config.binding import allow_imports_flag
from runner.config.effective import resolved_text
from runner.fingerprint.usage import USAGE
from runner.fingerprint.verdict import Fingerprint, Verdict
from runner.interface.callback import Outcome
from runner.storage import exit_notes, mirror_note, run_folder
from runner.storage.checkpoint import catalog
from runner.storage.checkpoint.bookkeeping import Bookkeeping, Goal
from runner.storage.checkpoint.files import Checkpoint
from runner.storage.checkpoint.manifest import Record, event_at
from runner.storage.checkpoint.saver import Saver
from runner.storage.checkpoint.store import Store
from runner.storage.exit_notes import Failure
from runner.storage.lock import RunLock
from runner.storage.metrics_log import MetricsLog
from runner.system import disk, spared_files
from runner.system.console import say
from runner.system.errors import EXIT_STOPPED, BusyError, RunnerError, WorkerError
from runner.system.stopping import Stop
from runner.training.experiment import Experiment
from runner.training.initial_state import Start
from runner.training.loop import Loop
from runner.training.watchers import Watchers, run_info, update_trackers
from runner.training.writer import Writer

if TYPE_CHECKING:
    from runner.mirror.link import Link


@dataclasses.dataclass(frozen=True)
class Result:
    """`verdict` is None for a new run, and `checkpoint` is its latest, unless it was refused or not started.

    `message` says why it was refused or stopped.
    """

    run: Path
    exit_status: int
    verdict: Verdict | None = None
    checkpoint: Checkpoint | None = None
    message: str = ""


class Folder(NamedTuple):
    path: Path
    shown: Path  # As the user gave it.


class Ready(NamedTuple):
    """An experiment in the state from which it will train, or a little beyond if a `trainer` has played the witness."""

    experiment: Experiment
    fingerprint: Fingerprint
    watchers: Watchers
    start: Start
    verdict: Verdict | None = None
    trainer: "Trainer | None" = None  # None if it is finished. Only its mirror and its trackers may then need updating.


class Trainer:
    """Nothing reaches the run's folder before `train`. `accept` is as in `Request`."""

    def __init__(
        self,
        experiment: Experiment,
        watchers: Watchers,
        step: int,
        bookkeeping: Bookkeeping,
        stop: Stop,
        accept: Sequence[str],
    ) -> None:
        self._stop, self._writer = stop, Writer(watchers.callbacks, experiment.checkpoints.keep)
        self._link: Link | None = None
        self._bookkeeping = bookkeeping.going_on(step, experiment.goal)
        self._at_first = copy.copy(self._bookkeeping)
        self.loop = Loop(experiment, watchers.arenas, step, self._bookkeeping, self._writer, stop, accept)
        stop.defer()
        stop.leave_if_stuck(lambda: self.loop.has_little_to_lose and (not self._link or self._link.has_last_save))

    def train(self, place: Folder, ready: Ready, lock: RunLock, link: "Link | None") -> Result:
        run, experiment, watchers, bookkeeping = place.path, ready.experiment, ready.watchers, self._at_first
        record, self._link = _record(ready), link
        store = Store(run, experiment.checkpoints.keep, lock.check, ready.start.resumed)
        _tidy(run, store, ready.start, bookkeeping)
        exit_notes.note_stop(run, None)
        earlier_as = f".before-step-{record.step}" if ready.start.resumed else None
        spared_files.keep(earlier_as)
        for member in experiment.envs.members if experiment.environment.in_workers else ():
            member.simulator.keep_files(earlier_as)
        log = MetricsLog(run, bookkeeping.log_lines)

        def before_commit(saved: Record) -> None:
            # A checkpoint must never be ahead of the log, or a resume would leave a gap in the curves.
            log.sync()
            if store.latest:  # Until then the folder is no run, and must stay empty.
                watchers.provenance.archive(run, saved.fingerprint)

        with (
            contextlib.closing(log),
            contextlib.closing(Saver(store, before_commit, experiment.require_finite)) as saver,
        ):
            self._writer.open(record, log, saver, lock)
            watchers.provenance.archive(run, record.fingerprint | USAGE.found())
            with disk.writing(run):
                text = resolved_text(experiment.config, experiment.parameters)
                disk.replace_file(run / run_folder.CONFIG, text.encode())
            log.open(record.step, bookkeeping)
            watchers.callbacks.start(run_info(run, record))
            if link:
                link.begin_uploads()
            outcome: Outcome = "crashed"
            try:
                self._writer.release()
                result = _run(self.loop, place, store, link, self._stop)
                outcome = "stopped" if result.exit_status else "finished"
                return result
            finally:
                watchers.callbacks.end(outcome)


def wrap_up(place: Folder, ready: Ready, link: "Link | None", stop: Stop) -> Result:
    """For a run that is finished already. It may have been killed before its mirror and its trackers had all of it."""
    checkpoint = ready.start.resumed
    assert checkpoint
    if link:
        Store(place.path, 1, lambda: None, None).set_aside(ready.start.damaged, "damaged")
        bookkeeping = Bookkeeping.read(checkpoint.record.bookkeeping)
        with contextlib.closing(MetricsLog(place.path, bookkeeping.log_lines)) as log:
            log.open(checkpoint.record.step, bookkeeping)  # Writes the file for TensorBoard, which is not mirrored.
        if not link.finish(until_uploaded=True):
            return Result(
                place.shown, EXIT_STOPPED, ready.verdict, checkpoint, _how_to_go_on(place, checkpoint, link, stop)
            )
    update_trackers(place.path, checkpoint.record, ready.watchers.callbacks)
    return Result(place.shown, 0, ready.verdict, checkpoint)


def how_it_ended(step: int, bookkeeping: Bookkeeping, goal: Goal) -> str:
    """The end of a sentence about a finished run."""
    if bookkeeping.last_return is not None and goal.is_met_by(bookkeeping.last_return):
        more_steps = " and --steps" if step >= goal.steps else ""
        return f": {bookkeeping.early_end(goal)}. To train on, raise Run.stop_at_return{more_steps}."
    why = bookkeeping.early_end(goal)
    return (
        f": {why}. To train on, raise --steps above {max(step, goal.steps):,}."
        if why
        else ". To train on, raise --steps."
    )


def _record(ready: Ready) -> Record:
    experiment, fingerprint, watchers, start, *_ = ready
    earlier = start.resumed.record if start.resumed else None
    event = event_at(start.step, fingerprint.values) | start.event | watchers.provenance.as_event()
    return Record(
        step=start.step,
        run=earlier.run if earlier else uuid.uuid4().hex,
        config=experiment.config.text(),
        fingerprint=fingerprint.values,
        customized=fingerprint.customized,
        harmless=fingerprint.harmless,
        history=[*(earlier.history if earlier else []), event | ({"name": watchers.name} if watchers.name else {})],
        bookkeeping={},
    )


def _tidy(run: Path, store: Store, start: Start, bookkeeping: Bookkeeping) -> None:
    finals = [each.path for each in catalog.readable(run, "best") if catalog.is_final(each)]
    misleading = [each.path for each in catalog.entries(run) if each.kind != "step" and start.supersedes(each)]
    superseded = list(dict.fromkeys([*misleading, *([] if bookkeeping.has_final_evaluation else finals)]))
    for label, paths in (("damaged", start.damaged), ("superseded", superseded)):
        if paths:
            store.set_aside(paths, label)
            say(f"Set aside as {label}-*: {', '.join(path.name for path in paths)}.")
    store.prune()


def _run(loop: Loop, place: Folder, store: Store, link: "Link | None", stop: Stop) -> Result:
    run, shown = place
    try:
        try:
            loop.run()
        finally:
            stop.settle()
    except Exception as error:
        if link and not isinstance(error, BusyError):
            with contextlib.suppress(RunnerError):
                link.finish(until_uploaded=False)
        # A scheduler's signal also reaches a simulator's own helper processes, which need not survive it.
        if (isinstance(error, RunnerError) and not isinstance(error, WorkerError)) or not stop.is_signalled_soon():
            raise
        exit_notes.note_stop(run, stop.reason)
        why = Failure.of(error).why
        message = f"{why}\nThis happened as {stop.reason} arrived. The last checkpoint is intact: start it again."
        return Result(shown, EXIT_STOPPED, message=message)
    assert store.latest
    is_mirrored = not link or link.finish(until_uploaded=loop.is_finished)
    if loop.is_finished and is_mirrored:
        record = store.latest.record
        ending = how_it_ended(loop.step, Bookkeeping.read(record.bookkeeping), Goal.of(record.fingerprint))
        say(f"Finished {shown} at step {loop.step:,}{ending}")
        return Result(shown, 0, checkpoint=store.latest)
    exit_notes.note_stop(run, stop.reason)
    return Result(shown, EXIT_STOPPED, checkpoint=store.latest, message=_how_to_go_on(place, store.latest, link, stop))


def _how_to_go_on(place: Folder, saved: Checkpoint, link: "Link | None", stop: Stop) -> str:
    flags = f"--base_dir {shlex.quote(str(place.shown))}{allow_imports_flag(saved.record.config)}"
    mirrored = ""
    if link:
        flags += f" --mirror {shlex.quote(link.url)}"
        note = mirror_note.read(place.path)
        has = f"step {note.step:,}" if note and note.step is not None else "nothing"
        mirrored = " and mirrored" if link.has_last_save else f", but the mirror has only {has} so far"
    return (
        f"Stopped by {stop.reason} at step {saved.record.step:,}, and saved{mirrored}. To go on, start it again, "
        f"or:  python -m runner {flags}"
    )
