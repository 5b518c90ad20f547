"""Takes a run from a request to its end: lock, read, build, judge, and only then write."""

import contextlib
import functools
import shlex
from collections.abc import Iterator
from pathlib import Path

from runner.config.effective import resolved_text
from runner.config.migration import with_settings_of
from runner.config.values import Config
from runner.envs.lookup import with_rules_of
from runner.fingerprint.usage import USAGE
from runner.mirror.link import Mirror
from runner.storage.layout import Failure, Location, StandIn
from runner.storage.run_folder import RunFolder
from runner.storage.saved_run import Recovered, SavedRun
from runner.system import disk, spared_files
from runner.system.console import say
from runner.system.errors import BusyError, UsageError
from runner.system.stopping import Stop
from runner.training.ending import Ending, Result, note_failure
from runner.training.evaluation import arenas_of_training
from runner.training.experiment import Experiment, restart_if_portable
from runner.training.initial_state import Origin
from runner.training.loop import Loop
from runner.training.request import Request
from runner.training.resume import Resume
from runner.training.writer import Subject, Writer


def launch(request: Request, stop: Stop, origin: Origin) -> Result:
    with contextlib.ExitStack() as cleanup:
        folder, mirror = cleanup.enter_context(opened(request, stop))
        had_run = folder.holds_run()
        config, saved = _read(request, origin, folder, mirror, had_run=had_run)
        experiment = cleanup.enter_context(_built(config, request))
        with contextlib.chdir(experiment.folder):
            arenas, writer = arenas_of_training(experiment), Writer(folder, mirror, _subject(experiment), request)

        start = Resume(saved, experiment, request) if saved else origin.start(experiment)
        ending = Ending(start, writer, stop)
        loop = functools.cache(lambda: Loop(experiment, arenas, start, writer, stop, request.accept))
        if isinstance(start, Resume):
            # A callback may end the run at any line, but may see none until the folder is the run's.
            start.restore_and_verify(None if writer.may_stop_the_run else loop)
            if refusal := start.refusal(folder.saved):
                return ending.refused(refusal, dry_run=request.dry_run)
        start.announce(folder.saved, dry_run=request.dry_run)
        if request.dry_run:
            return ending.dry_run()
        if start.is_finished:
            return catch_up(writer, stop, ending)

        loop()  # It begins with a save, which may still fail.
        say(experiment.describe())
        if not saved:
            folder.make_for_a_new_run(replaces_a_run=had_run)
        claim(writer, stop)  # Only now is the run changed.
        with writer.opened(start):
            try:
                loop().run()
            except Exception as error:
                return ending.after_an_error(error)
            return ending.after_training(is_finished=loop().is_finished)


@contextlib.contextmanager
def opened(request: Request, stop: Stop, *, is_shared: bool = False) -> Iterator[tuple[RunFolder, Mirror | None]]:
    """Any error from here on is noted for `status`. `is_shared` is as in `RunFolder`."""
    given = request.folder()
    if given is None:
        raise UsageError("Nothing to run. Pass --gin FILE, such as configs/rainbow.gin, or --base_dir DIR to resume.")
    # The user's code may change the working folder, so files are reached by absolute paths.
    path = Path.cwd() / given
    USAGE.own_folders.append(path)
    folder = RunFolder(Location(path, StandIn(path, str(given))), is_shared=is_shared)

    def note(error: Exception) -> None:
        if not (request.dry_run or isinstance(error, BusyError)):
            note_failure(folder, Failure.of(error))

    stop.before_failing = note
    try:
        with folder:
            if request.mirror:
                with contextlib.closing(Mirror(request.mirror, folder, stop, dry_run=request.dry_run)) as mirror:
                    yield folder, mirror
            else:
                yield folder, None
    except Exception as error:
        note(error)
        raise


def _read(
    request: Request, origin: Origin, folder: RunFolder, mirror: Mirror | None, *, had_run: bool
) -> tuple[Config, Recovered | None]:
    """Returns the config to build, and the checkpoint to resume from, if any."""
    config = None
    if not mirror or (request.files and type(origin) is Origin):  # Otherwise it may have to be fetched first.
        config = origin.config(request, folder.saved)
        restart_if_portable(config, request.device)
    saved = lock_and_fetch(request, folder, mirror, had_run=had_run)
    config = config or origin.config(request, SavedRun.around(saved.checkpoint) if saved else folder.saved)
    if not saved and (request.fresh or not had_run):
        return config, None
    saved = saved or folder.saved.newest_intact()
    origin.require_made(folder.saved, saved.checkpoint.record)
    record = saved.checkpoint.record
    config = with_settings_of(record.config, config, request.accepts)
    return with_rules_of(record.fingerprint, config), saved


def lock_and_fetch(request: Request, folder: RunFolder, mirror: Mirror | None, *, had_run: bool) -> Recovered | None:
    """Locks a run that exists. If a mirror holds it, returns the newest intact checkpoint of the two."""
    disk.require_supported_file_system(folder.path)
    if had_run and not request.dry_run:
        folder.lock.acquire()
    if not mirror and not request.fresh and (note := folder.saved.mirror_note()):
        say(f"This run has a mirror, which falls behind unless you add:  --mirror {shlex.quote(note.url)}")
    return mirror.newest_intact(fresh=request.fresh) if mirror else None


@contextlib.contextmanager
def _built(config: Config, request: Request) -> Iterator[Experiment]:
    with spared_files.until_kept():
        experiment = Experiment(config, request.device, "debug" if request.debug else "train")
        with contextlib.closing(experiment.envs):
            experiment.take_fingerprint()
            yield experiment


def _subject(experiment: Experiment) -> Subject:
    def keep_files(earlier_as: str | None) -> None:
        spared_files.keep(earlier_as)
        for simulator in experiment.envs.simulators if experiment.environment.in_workers else ():
            simulator.keep_files(earlier_as)

    config = experiment.config
    return Subject(
        experiment.fingerprint,
        config.text(),
        resolved_text(config, experiment.parameters),
        experiment.run.callbacks,
        experiment.checkpoints.keep,
        config.files,
        experiment.require_finite,
        keep_files,
    )


def catch_up(writer: Writer, stop: Stop, ending: Ending) -> Result:
    """For a run that is finished already."""
    if writer.mirror:
        writer.mirror.check_objects()
        claim(writer, stop)
    writer.folder.note_failure(None)
    return ending.finished_already()


def claim(writer: Writer, stop: Stop) -> None:
    folder, mirror = writer.folder, writer.mirror
    stop.defer()
    if mirror:
        mirror.claim(writer.keep)
    folder.lock.claim()
    stop.before_sudden_exit = folder.lock.remove_token
    folder.note_failure(None)
    if mirror:
        mirror.adopt()
