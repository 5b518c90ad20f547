"""How a start ends: what its mirror, its callbacks and its user are told."""

import contextlib
import dataclasses
import os
import shlex
from pathlib import Path

from runner.config.binding import allow_imports_flag
from runner.fingerprint import messages
from runner.fingerprint.verdict import SCRIPT, Verdict
from runner.storage.checkpoint import Checkpoint
from runner.storage.layout import SWEEP, Failure
from runner.storage.record import Bookkeeping, Goal, Record
from runner.storage.run_folder import RunFolder
from runner.system.console import say
from runner.system.errors import EXIT_STOPPED, BusyError, RefusedError, RunnerError, UsageError, WorkerError
from runner.system.stopping import Stop
from runner.training.initial_state import Start
from runner.training.writer import Writer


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


class Ending:
    """Has a method for each way in which a start can end."""

    def __init__(self, start: Start, writer: Writer, stop: Stop) -> None:
        self._start, self._writer, self._stop = start, writer, stop
        self._folder, self._mirror = writer.folder, writer.mirror

    def refused(self, message: str, *, dry_run: bool) -> Result:
        assert self._start.verdict
        cause, *others = self._start.verdict.obstacles
        why = f"{cause.key}: {messages.contrast(cause)}" + (f", and {len(others)} more" if others else "")
        if not dry_run:
            note_failure(self._folder, Failure(RefusedError.exit_status, why))
        return self._result(RefusedError.exit_status, message=message)

    def dry_run(self) -> Result:
        return self._result(0, self._start.resumed.checkpoint if self._start.resumed else None)

    def finished_already(self) -> Result:
        """It may have been killed before its mirror and its trackers had all of it."""
        assert self._start.resumed
        checkpoint = self._start.resumed.checkpoint
        if self._mirror:
            self._folder.set_aside(self._start.resumed.damaged, "damaged")
            with contextlib.closing(self._folder.log(self._start.bookkeeping.log_lines)) as log:
                log.open(self._start.step, self._start.bookkeeping)  # Writes the event file, which is not mirrored.
            if not self._mirror.finish(until_uploaded=True):
                return self._result(EXIT_STOPPED, checkpoint, self._how_to_go_on(checkpoint))
        self._writer.update_trackers(checkpoint.record)
        return self._result(0, checkpoint)

    def after_training(self, *, is_finished: bool) -> Result:
        saved = self._writer.store.latest
        assert saved
        is_mirrored = not self._mirror or self._mirror.finish(until_uploaded=is_finished)
        if not (is_finished and is_mirrored):
            return self._stopped(saved, self._how_to_go_on(saved))
        say(f"Finished {self._folder} at step {saved.record.step:,}{_how_to_train_on(saved.record)}")
        self._writer.callbacks.end("finished")
        return self._result(0, saved)

    def after_an_error(self, error: Exception) -> Result:
        """Raises it again, unless a stop signal is to blame."""
        self._stop.settle()
        if self._mirror and not isinstance(error, BusyError):
            with contextlib.suppress(RunnerError):
                self._mirror.finish(until_uploaded=False)
        # A scheduler's signal also reaches a simulator's own helper processes, which need not survive it.
        if (
            isinstance(error, RunnerError) and not isinstance(error, WorkerError)
        ) or not self._stop.is_signalled_soon():
            raise error
        cause = f"{Failure.of(error).why}\nThis happened as {self._stop.reason} arrived."
        return self._stopped(None, f"{cause} The last checkpoint is intact: start it again.")

    def _stopped(self, saved: Checkpoint | None, message: str) -> Result:
        self._folder.note_stop(self._stop.reason)
        self._writer.callbacks.end("stopped")
        return self._result(EXIT_STOPPED, saved, message)

    def _result(self, exit_status: int, saved: Checkpoint | None = None, message: str = "") -> Result:
        if message:
            say(message)
        return Result(Path(str(self._folder)), exit_status, self._start.verdict, saved, message)

    def _how_to_go_on(self, saved: Checkpoint) -> str:
        flags = f"--base_dir {shlex.quote(str(self._folder))}{allow_imports_flag(saved.record.config)}"
        mirrored = ""
        if self._mirror:
            flags += f" --mirror {shlex.quote(self._mirror.url)}"
            note = self._folder.saved.mirror_note()
            has = f"step {note.step:,}" if note and note.step is not None else "nothing"
            mirrored = " and mirrored" if self._mirror.has_last_save else f", but the mirror has only {has} so far"
        reason, other_way = self._stop.reason, f", or:  python -m runner {flags}"
        if SCRIPT in saved.record.fingerprint:
            reason, other_way = str(reason).removeprefix("--"), "."
        stopped = f"Stopped by {reason} at step {saved.record.step:,}, and saved{mirrored}."
        return f"{stopped} To go on, start it again{other_way}"


def note_failure(folder: RunFolder, failure: Failure) -> None:
    """Tells `status` why a start failed. A mistyped command that never became a run leaves no trace."""
    with contextlib.suppress(UsageError):  # The folder cannot be listed.
        if folder.saved.entries() or os.path.isdir(folder.path.parent / SWEEP):
            folder.note_failure(failure)


def _how_to_train_on(record: Record) -> str:
    if SCRIPT in record.fingerprint:
        return "."
    return how_it_ended(record.step, Bookkeeping.read(record.bookkeeping), Goal.of(record.fingerprint))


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
