"""Takes a run from a request to its end: lock, verify, judge, and only then write."""

import contextlib
import dataclasses
import functools
import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from runner.config.values import Config
from runner.fingerprint import messages
from runner.fingerprint.usage import USAGE
from runner.fingerprint.verdict import HELD_OUT_KEYS, Difference, Fingerprint, Verdict, accepted_attributes
from runner.storage import exit_notes, mirror_note, run_folder
from runner.storage.checkpoint import catalog, recovery
from runner.storage.checkpoint.bookkeeping import Bookkeeping
from runner.storage.checkpoint.files import Checkpoint
from runner.storage.checkpoint.recovery import Recovered
from runner.storage.exit_notes import Failure
from runner.storage.lock import RunLock
from runner.system import disk, spared_files
from runner.system.console import say
from runner.system.errors import BusyError, RefusedError, UsageError
from runner.system.stopping import Stop
from runner.training.experiment import Experiment, restart_if_portable
from runner.training.fingerprinting import take_fingerprint, with_usage_of
from runner.training.initial_state import Origin, Start, begin
from runner.training.request import Request, with_revision_of
from runner.training.resume import Resume
from runner.training.running import Folder, Ready, Result, Trainer, how_it_ended, wrap_up
from runner.training.watchers import Watchers, watchers_of

if TYPE_CHECKING:
    from runner.training.mirroring import Mirroring


def launch(request: Request, stop: Stop, origin: Origin | None = None) -> Result:
    # The user's code may change the working folder, so files are reached by absolute paths.
    here = Path.cwd()
    run = request.base_dir

    def note_error(error: Exception) -> None:
        if run and not isinstance(error, BusyError):
            _note(here / run, request, Failure.of(error))

    stop.before_failing = note_error
    try:
        # With a mirror, the saved config may have to be fetched first.
        config = None if request.mirror and run and (origin or not request.files) else _config(request, origin)
        if config:
            run = run or request.default_folder(config)
            restart_if_portable(config, request.device)
        assert run
        result = _launch(Folder(here / run, run), config, request, stop, origin)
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


def _refusal(verdict: Verdict) -> Failure:
    cause, *others = verdict.obstacles
    more = f", and {len(others)} more" if others else ""
    return Failure(RefusedError.exit_status, f"{cause.key}: {messages.contrast(cause)}{more}")


def _launch(place: Folder, config: Config | None, request: Request, stop: Stop, origin: Origin | None) -> Result:
    USAGE.own_folders.append(place.path)
    has_run = run_folder.holds_run(place.path)
    disk.require_supported_file_system(place.path)
    with contextlib.ExitStack() as cleanup:
        if not os.path.lexists(place.path):
            cleanup.callback(_remove_if_empty, place.path)
        lock = RunLock(place.path)
        cleanup.callback(lock.release)
        if has_run and not request.dry_run:
            lock.acquire()
        mirror = _mirroring(place, request, lock, cleanup)
        recovered = mirror.fetch.recovered if mirror and mirror.fetch else None
        if config is None:
            saved_in = recovered.checkpoint.run_folder if recovered else request.base_dir
            config = _config(dataclasses.replace(request, base_dir=saved_in), origin)
        if recovered or (has_run and not request.fresh):
            recovered = recovered or recovery.newest_intact(place.path)
            ready = _prepare_resume(place.shown, recovered, config, request, origin, stop, cleanup)
        else:
            ready = _prepare_new(place, config, request, origin, stop, cleanup)
        if isinstance(ready, Result):
            return ready
        if not ready.trainer and not mirror:
            return wrap_up(place, ready, None, stop)

        if ready.trainer:
            say(ready.experiment.describe())
        elif mirror:
            mirror.check_objects()
        stop.defer()
        if not ready.start.resumed:
            lock = _lock_new_folder(place.path, has_run)
            cleanup.callback(lock.release)
        link = mirror.claim(ready.experiment.checkpoints.keep, stop) if mirror else None
        lock.claim()
        stop.before_sudden_exit = lock.remove_token
        if mirror:
            ready.start.resumed = mirror.adopt() or ready.start.resumed
        if not ready.trainer:
            return wrap_up(place, ready, link, stop)
        return dataclasses.replace(ready.trainer.train(place, ready, lock, link), verdict=ready.verdict)


def _mirroring(place: Folder, request: Request, lock: RunLock, cleanup: contextlib.ExitStack) -> "Mirroring | None":
    if request.mirror:
        from runner.training.mirroring import Mirroring

        return Mirroring(place.path, place.shown, request, lock, cleanup)
    if (note := mirror_note.read(place.path)) and not request.fresh:
        say(f"This run has a mirror, which falls behind unless you add:  --mirror {shlex.quote(note.url)}")
    return None


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _build(config: Config, request: Request, cleanup: contextlib.ExitStack) -> tuple[Experiment, Fingerprint, Watchers]:
    folder = Path.cwd()
    cleanup.enter_context(spared_files.until_kept())
    experiment = Experiment(config, request.device, "debug" if request.debug else "train")
    cleanup.callback(experiment.envs.close)
    fingerprint = take_fingerprint(experiment)
    with contextlib.chdir(folder):
        watchers = watchers_of(experiment, fingerprint, request)
    USAGE.found()  # The files of start-up are hashed as they are now.
    return experiment, fingerprint, watchers


def _prepare_new(
    place: Folder, config: Config, request: Request, origin: Origin | None, stop: Stop, cleanup: contextlib.ExitStack
) -> Ready | Result:
    experiment, fingerprint, watchers = _build(config, request, cleanup)
    start = origin.start(experiment, fingerprint) if origin else begin(experiment)
    say(f"{'Would start' if request.dry_run else 'Starting'} {place.shown}.")
    if request.dry_run:
        return Result(place.shown, 0)
    trainer = Trainer(experiment, watchers, start.step, Bookkeeping(), stop, request.accept)
    return Ready(experiment, fingerprint, watchers, start, None, trainer)


def _prepare_resume(
    shown: Path,
    recovered: Recovered,
    config: Config,
    request: Request,
    origin: Origin | None,
    stop: Stop,
    cleanup: contextlib.ExitStack,
) -> Ready | Result:
    """Restores the run in memory, unless it is finished. It gives a Result if nothing is to be written."""
    checkpoint = recovered.checkpoint
    if origin:
        origin.require_made(shown, checkpoint.record)
    experiment, fingerprint, watchers = _build(with_revision_of(checkpoint.record, config), request, cleanup)
    fingerprint = with_usage_of(checkpoint.record, fingerprint)

    resume, step = Resume(recovered, experiment, fingerprint, request), checkpoint.record.step
    if result := _without_training(shown, checkpoint, resume.verdict, experiment):
        if result.exit_status or request.dry_run:
            return result
        return Ready(
            experiment, fingerprint, watchers, Start(step, {}, checkpoint, list(recovered.damaged)), resume.verdict
        )

    @functools.cache
    def trainer() -> Trainer:
        accept = [*request.accept, *accepted_attributes(checkpoint.record)]
        return Trainer(experiment, watchers, step, resume.bookkeeping, stop, accept)

    # A callback may end the run at any line, but may see none until the folder is the run's.
    in_the_loop = None if watchers.may_stop_the_run else lambda: trainer().loop
    resume.restore_and_verify(resume.player_in_memory if request.dry_run else in_the_loop)
    if resume.verdict.obstacles:
        return _refused(shown, checkpoint, resume.verdict, experiment)
    if request.dry_run:
        say(f"Would resume {shown} at step {step:,}.\n{messages.table(resume.verdict.differences)}".strip())
        say(resume.proof.in_words)
        return Result(shown, 0, resume.verdict, checkpoint)
    say(f"Resuming {shown} at step {step:,}.")
    resume.say_outcome()
    return Ready(experiment, fingerprint, watchers, resume.start, resume.verdict, trainer())


def _refused(run: Path, checkpoint: Checkpoint, verdict: Verdict, experiment: Experiment) -> Result:
    message = messages.refusal(run, checkpoint, verdict, experiment.config)
    return Result(run, RefusedError.exit_status, verdict, message=message)


def _without_training(run: Path, checkpoint: Checkpoint, verdict: Verdict, experiment: Experiment) -> Result | None:
    """The result for a saved run that is finished or pruned."""
    step = checkpoint.record.step
    is_pruned = recovery.is_pruned(checkpoint.record.history)
    bookkeeping = Bookkeeping.read(checkpoint.record.bookkeeping)
    is_finished = bookkeeping.is_finished(step, experiment.goal)
    if verdict.obstacles and (is_finished or is_pruned):
        return _refused(run, checkpoint, verdict, experiment)
    if is_finished or (is_pruned and bookkeeping.is_trained(step, experiment.goal)):
        ending = ", and pruned." if is_pruned else how_it_ended(step, bookkeeping, experiment.goal)
        say(f"{run} is finished, at step {step:,}{ending}")
        if any(each.key in HELD_OUT_KEYS or "/Evaluation." in each.key for each in verdict.differences):
            say("Nothing was evaluated. To score its policy there, use `eval` with --env or --gin_bindings.")
    elif is_pruned:
        message = messages.refusal_of_pruned(run, checkpoint.record, experiment.run.steps)
        gone = Difference("state", "pruned", f"needed to reach step {experiment.run.steps:,}", "fatal")
        verdict = dataclasses.replace(verdict, differences=[gone, *verdict.differences])
        return Result(run, RefusedError.exit_status, verdict, message=message)
    else:
        return None
    return Result(run, 0, verdict, checkpoint)


def _config(request: Request, origin: Origin | None) -> Config:
    if origin or request.files:
        return origin.config(request) if origin else request.given_config()
    if request.base_dir is None:
        raise UsageError("Nothing to run. Pass --gin FILE, such as configs/rainbow.gin, or --base_dir DIR to resume.")
    return request.saved_config(request.base_dir)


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
