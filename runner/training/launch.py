"""Takes a run from a request to its end: lock, verify, judge, and only then write."""

import contextlib
import dataclasses
import os
import shlex
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from runner.config.effective import resolved_text
from runner.config.untrusted_imports import allow_imports_flag
from runner.config.values import Config
from runner.fingerprint import messages
from runner.fingerprint.usage import USAGE
from runner.fingerprint.verdict import Difference, Fingerprint, Verdict
from runner.storage import exit_notes, run_folder
from runner.storage.checkpoint import catalog, recovery
from runner.storage.checkpoint.files import Checkpoint
from runner.storage.checkpoint.manifest import Record, event_at, is_finished
from runner.storage.checkpoint.saver import Saver
from runner.storage.checkpoint.store import Store
from runner.storage.exit_notes import Failure
from runner.storage.lock import RunLock
from runner.storage.metrics_log import MetricsLog
from runner.system import disk
from runner.system.console import say
from runner.system.errors import EXIT_STOPPED, BusyError, RefusedError, RunnerError, UsageError, WorkerError
from runner.system.stopping import Stop
from runner.training.experiment import Experiment
from runner.training.fingerprinting import take_fingerprint, with_usage_of
from runner.training.initial_state import Origin, Start, begin
from runner.training.loop import Bookkeeping, Loop
from runner.training.request import Request, with_revision_of
from runner.training.resume import resume, say_differences, verdict_on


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


class _Folder(NamedTuple):
    path: Path
    shown: Path  # As the user gave it.


class _Ready(NamedTuple):
    """An experiment in the state from which it will train."""

    experiment: Experiment
    fingerprint: Fingerprint
    start: Start
    verdict: Verdict | None = None


def launch(request: Request, stop: Stop, origin: Origin | None = None) -> Result:
    # The user's code may change the working folder, so files are reached by absolute paths.
    here = Path.cwd()
    run = request.base_dir

    def note_error(error: Exception) -> None:
        if run and not isinstance(error, BusyError):
            _note(here / run, request, _failure(error))

    stop.before_failing = note_error
    try:
        config, run = _config_and_folder(request, origin)
        result = _launch(_Folder(here / run, run), config, request, stop, origin)
    except Exception as error:
        note_error(error)
        raise
    if result.message:
        say(result.message)
    _note(here / run, request, _refusal(result.verdict) if result.verdict and result.verdict.obstacles else None)
    return result


def _note(run: Path, request: Request, failure: Failure | None) -> None:
    """Tells `status` how this start ended. A mistyped command that never became a run leaves no trace."""
    if request.dry_run:
        return
    with contextlib.suppress(UsageError):  # The folder cannot be listed.
        if failure is None:
            exit_notes.clear_failure(run)
        elif catalog.entries(run) or os.path.isdir(run.parent / run_folder.SWEEP):
            exit_notes.note_failure(run, failure)


def _failure(error: Exception) -> Failure:
    if isinstance(error, RunnerError):
        return Failure(error.exit_status, error.summary)
    return Failure(RunnerError.exit_status, f"{type(error).__name__}: {error}".splitlines()[0])


def _refusal(verdict: Verdict) -> Failure:
    cause, *others = verdict.obstacles
    more = f", and {len(others)} more" if others else ""
    return Failure(RefusedError.exit_status, f"{cause.key}: {messages.contrast(cause)}{more}")


def _launch(place: _Folder, config: Config, request: Request, stop: Stop, origin: Origin | None) -> Result:
    USAGE.run_folder = place.path
    has_run = run_folder.holds_run(place.path)
    disk.require_supported_file_system(place.path)
    with contextlib.ExitStack() as cleanup:
        lock = RunLock(place.path)
        cleanup.callback(lock.release)
        if has_run and not request.dry_run:
            lock.acquire()
        if has_run and not request.fresh:
            ready = _prepare_resume(place, config, request, origin, cleanup)
        else:
            ready = _prepare_new(place, config, request, origin, cleanup)
        if isinstance(ready, Result):
            return ready

        say(ready.experiment.describe())
        stop.defer()
        if not ready.start.resumed:
            lock = _lock_new_folder(place.path, has_run)
            cleanup.callback(lock.release)
        lock.claim()
        stop.before_sudden_exit = lock.remove_token
        return dataclasses.replace(_train(place, ready, lock, stop, request.accept), verdict=ready.verdict)


def _build(config: Config, request: Request, cleanup: contextlib.ExitStack) -> tuple[Experiment, Fingerprint]:
    experiment = Experiment(config, request.device, "debug" if request.debug else "train")
    cleanup.callback(experiment.envs.close)
    fingerprint = take_fingerprint(experiment)
    USAGE.found()  # The files of start-up are hashed as they are now.
    return experiment, fingerprint


def _prepare_new(
    place: _Folder, config: Config, request: Request, origin: Origin | None, cleanup: contextlib.ExitStack
) -> _Ready | Result:
    experiment, fingerprint = _build(config, request, cleanup)
    start = origin.start(experiment, fingerprint) if origin else begin(experiment)
    say(f"{'Would start' if request.dry_run else 'Starting'} {place.shown}.")
    return Result(place.shown, 0) if request.dry_run else _Ready(experiment, fingerprint, start)


def _prepare_resume(
    place: _Folder, config: Config, request: Request, origin: Origin | None, cleanup: contextlib.ExitStack
) -> _Ready | Result:
    """Restores the run in memory. It gives a Result if there is nothing to train."""
    shown, recovered = place.shown, recovery.newest_intact(place.path)
    checkpoint = recovered.checkpoint
    if origin:
        origin.require_made(shown, checkpoint.record)
    experiment, fingerprint = _build(with_revision_of(checkpoint.record, config), request, cleanup)
    fingerprint = with_usage_of(checkpoint.record, fingerprint)

    verdict = verdict_on(recovered, experiment, fingerprint, request)
    if result := _without_training(shown, checkpoint, verdict, experiment):
        return result
    start, verdict = resume(recovered, experiment, verdict, request)
    if result := _without_training(shown, checkpoint, verdict, experiment):
        return result
    if request.dry_run:
        say(f"Would resume {shown} at step {start.step:,}.\n{messages.table(verdict.differences)}".strip())
        return Result(shown, 0, verdict, checkpoint)
    say(f"Resuming {shown} at step {start.step:,}.")
    say_differences(start, verdict)
    return _Ready(experiment, fingerprint, start, verdict)


def _without_training(run: Path, checkpoint: Checkpoint, verdict: Verdict, experiment: Experiment) -> Result | None:
    """The result for a saved run that is refused or finished."""
    step = checkpoint.record.step
    if verdict.obstacles:
        message = messages.refusal(run, checkpoint.record, verdict, experiment.config)
        return Result(run, RefusedError.exit_status, verdict, message=message)
    is_pruned = recovery.is_pruned(checkpoint.record.history)
    if is_finished(step, experiment.run.steps, checkpoint.record.bookkeeping):
        say(f"{run} is finished, at step {step:,}{', and pruned' if is_pruned else '. To train on, raise --steps'}.")
    elif is_pruned:
        message = messages.refusal_of_pruned(run, checkpoint.record, experiment.run.steps)
        gone = Difference("state", "pruned", f"needed to reach step {experiment.run.steps:,}", "fatal")
        verdict = dataclasses.replace(verdict, differences=[gone, *verdict.differences])
        return Result(run, RefusedError.exit_status, verdict, message=message)
    else:
        return None
    return Result(run, 0, verdict, checkpoint)


def _config_and_folder(request: Request, origin: Origin | None) -> tuple[Config, Path]:
    if origin or request.files:
        config = origin.config(request) if origin else request.given_config()
        return config, request.base_dir or request.default_folder(config)
    if request.base_dir is None:
        raise UsageError("Nothing to run. Pass --gin FILE, such as configs/rainbow.gin, or --base_dir DIR to resume.")
    return request.saved_config(request.base_dir), request.base_dir


def _lock_new_folder(run: Path, has_old_run: bool) -> RunLock:
    if has_old_run:
        say(f"Moved the old run to {run_folder.move_aside(run)}.")
    with disk.writing(run):
        disk.make_folder(run.resolve())
    lock = RunLock(run)
    lock.acquire()
    if run_folder.holds_run(run):
        raise BusyError(f"Another process has started a run in {run} meanwhile. Start again to resume it.")
    return lock


def _record(experiment: Experiment, fingerprint: Fingerprint, start: Start) -> Record:
    earlier = start.resumed.record if start.resumed else None
    return Record(
        step=start.step,
        run=earlier.run if earlier else uuid.uuid4().hex,
        config=experiment.config.text(),
        fingerprint=fingerprint.values,
        customized=fingerprint.customized,
        harmless=fingerprint.harmless,
        history=[*(earlier.history if earlier else []), event_at(start.step, fingerprint.values) | start.event],
        bookkeeping=earlier.bookkeeping if earlier else vars(Bookkeeping()),
    )


def _train(place: _Folder, ready: _Ready, lock: RunLock, stop: Stop, accept: Sequence[str]) -> Result:
    (run, shown), (experiment, fingerprint, start, _) = place, ready
    record = _record(experiment, fingerprint, start)
    store = Store(run, experiment.checkpoints.keep, lock.check, start.resumed)
    for label, paths in (("damaged", start.damaged), ("superseded", start.superseded)):
        if paths:
            store.set_aside(paths, label)
            say(f"Set aside as {label}-*: {', '.join(path.name for path in paths)}.")
    store.prune()
    exit_notes.note_stop(run, None)
    log = MetricsLog(run, record.bookkeeping["log_lines"])
    with contextlib.closing(log), contextlib.closing(Saver(store, log.sync, experiment.require_finite)) as saver:
        loop = Loop(experiment, record, log, saver, lock, stop, accept)
        # This comes before any log. It makes the folder a run, or adds the resume to the run's history.
        loop.save()
        saver.wait()
        with disk.writing(run):
            text = resolved_text(experiment.config, experiment.parameters)
            disk.replace_file(run / run_folder.CONFIG, text.encode())
        log.open(record.step, record.bookkeeping["evaluation_due"])
        try:
            loop.run()
        except Exception as error:
            # A scheduler's signal also reaches a simulator's own helper processes, which need not survive it.
            if (isinstance(error, RunnerError) and not isinstance(error, WorkerError)) or not stop.is_signalled_soon():
                raise
            message = (
                f"{_failure(error).why}\nThat came with {stop.reason}. The last checkpoint is intact: start it again."
            )
            exit_notes.note_stop(run, stop.reason)
            return Result(shown, EXIT_STOPPED, message=message)
    if loop.is_finished:
        say(f"Finished {shown} at step {loop.step:,}. To train on, raise --steps.")
        return Result(shown, 0, checkpoint=store.latest)
    exit_notes.note_stop(run, stop.reason)
    message = (
        f"Stopped by {stop.reason} at step {loop.step:,}, and saved. To go on, start it again, "
        f"or:  python -m runner --base_dir {shlex.quote(str(shown))}{allow_imports_flag(record.config)}"
    )
    return Result(shown, EXIT_STOPPED, checkpoint=store.latest, message=message)
