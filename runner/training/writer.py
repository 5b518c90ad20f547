"""Where a loop's lines, saves and messages go: to the run's folder, its mirror, its callbacks and the terminal.

A resume plays its first steps before it is known to be allowed. So all is held back until the folder may be changed.
"""

import collections
import contextlib
import copy
import dataclasses
import functools
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from runner.callbacks.calling import Callbacks, Caller
from runner.callbacks.trackers import Tracker
from runner.fingerprint.provenance import Provenance
from runner.fingerprint.usage import USAGE, WRITTEN
from runner.fingerprint.verdict import PARAMETER_BEHIND, Fingerprint
from runner.interface.callback import RunInfo
from runner.interface.state import Blob, State, TensorCopy, snapshot, walk
from runner.mirror.link import Mirror
from runner.storage.layout import METRICS, Kind, name_of_configs
from runner.storage.record import Record, event_at, name_of_run
from runner.storage.run_folder import RunFolder
from runner.storage.store import Saver, WitnessSource
from runner.system.console import say
from runner.training.initial_state import Start
from runner.training.request import Request

_MAX_HELD_BYTES = 2**29


class Subject(NamedTuple):
    """What is trained, as far as its writer must know.

    Attributes:
        config: The text that resumes it, and `resolved_config` that for people.
        keep_files: Makes what its start has written count. The earlier files stay under the suffix, if one is given.
    """

    fingerprint: Fingerprint
    config: str
    resolved_config: str
    callbacks: Sequence[Any]
    keep: int
    config_files: Collection[str] = ()
    require_finite: Callable[[State], None] = lambda _: None
    keep_files: Callable[[str | None], None] = lambda _: None


class Writer:
    """Make it once all that trains or evaluates has been built, since it notes which code has been loaded."""

    def __init__(self, folder: RunFolder, mirror: Mirror | None, subject: Subject, request: Request) -> None:
        self.folder, self.mirror, self.keep, self._subject = folder, mirror, subject.keep, subject
        callers = [] if request.caller is None else [Caller(request.caller)]
        self.callbacks = Callbacks([*subject.callbacks, *callers], "Run.callbacks")
        if request.debug:  # The scratch copy has the id of the real run.
            self.callbacks.members = [each for each in self.callbacks.members if not isinstance(each, Tracker)]
        self._provenance = Provenance([*request.program, *request.arguments], {*request.files, *subject.config_files})
        self._name = name_of_configs(request.files)
        self._held: list[Callable[[], object]] | None = []
        self._held_saves: dict[Callable[[], object], Callable[[], int]] = {}  # Each can tell its size.
        USAGE.found()  # The files of start-up are hashed as they are now.

    @property
    def may_stop_the_run(self) -> bool:
        return any(not isinstance(each, Tracker) for each in self.callbacks.members)

    @property
    def has_nothing_pending(self) -> bool:
        """Whether the last save is on the disk and in the mirror, or the folder has not been changed at all."""
        return self._held is not None or (self._saver.is_idle and (not self.mirror or self.mirror.has_last_save))

    @contextlib.contextmanager
    def opened(self, start: Start) -> Iterator[None]:
        """Writes all that was held back, beginning with the loop's first save. The folder must have been claimed."""
        subject, folder = self._subject, self.folder
        self._record = record = self._record_of(start)
        self.store = folder.store(self.keep, start.resumed.checkpoint if start.resumed else None)
        self._tidy(start)
        subject.keep_files(f".before-step-{start.step}" if start.resumed else None)
        self._log = folder.log(start.bookkeeping.log_lines)
        self._saver = Saver(self.store, self._before_commit, subject.require_finite)
        with contextlib.closing(self._log), contextlib.closing(self._saver):
            # The first save comes alone. It makes the folder a run, or adds the resume to its history.
            assert self._held
            self._held.pop(0)()
            self._saver.wait()
            self._provenance.archive(folder, record.fingerprint | USAGE.found())
            folder.write_config(subject.resolved_config)
            self._log.open(record.step, start.bookkeeping)
            self.callbacks.start(self._run_info(record))
            if self.mirror:
                self.mirror.begin_uploads()
            try:
                held, self._held, self._held_saves = collections.deque(self._held), None, {}
                while held:
                    held.popleft()()
                yield
            finally:
                self.callbacks.end("crashed")  # Unless they have been told otherwise.

    def update_trackers(self, record: Record) -> None:
        """For a run that is finished already. It may have been killed before they had the whole log."""
        self.callbacks.members = [each for each in self.callbacks.members if isinstance(each, Tracker)]
        self.callbacks.start(self._run_info(record))
        self.callbacks.end("finished")

    def add_lines(self, kind: str, lines: Sequence[tuple[int, Mapping[str, float]]]) -> str | None:
        """Takes each with its step. Returns the name of a callback that asks to stop."""
        if self._held is not None:
            self._held.append(functools.partial(self.add_lines, kind, lines))
            return None
        stoppers = list(map(self.callbacks.show, self._log.add(kind, lines)))
        return next(filter(None, reversed(stoppers)), None)

    def say(self, message: str) -> None:
        self._do(functools.partial(say, message))

    def save(
        self,
        kind: Kind,
        step: int,
        bookkeeping: dict[str, Any],
        policy: Mapping[str, Any],
        state: State | None = None,
        witness: WitnessSource | None = None,
        amended: Mapping[str, Any] | None = None,
    ) -> None:
        """Copies what it is given. `amended` are values of the fingerprint that are known only now."""
        if self._held is None:
            self._saver.wait()  # So that only one copy of the state is held.
        copies = copy.deepcopy(bookkeeping), snapshot(policy), snapshot(state)
        write = functools.partial(self._save, kind, step, *copies, witness, amended or {})
        if self._held and kind == "step":
            self._held_saves[write] = functools.cache(lambda: sum(_bytes_in(leaf) for _, leaf in walk(copies[1:])))
            sizes = self._held_saves.values()
            while len(sizes) > self.keep and sum(size() for size in sizes) > _MAX_HELD_BYTES:
                self._held.remove(oldest := next(iter(self._held_saves)))  # It would soon be deleted anyway.
                del self._held_saves[oldest]
        self._do(write)

    def add_witness(self, witness: Mapping[str, Any]) -> None:
        """For the last whole save. One that is held back takes its witness along."""
        if self._held is None:
            self._saver.add_witness(witness)

    def poll(self) -> None:
        """Raises if a save has failed, or another process has taken over the run."""
        if self._held is None:
            self._saver.poll()
            if self.folder.lock.is_lost:
                self.folder.lock.check()

    @property
    def has_lost_lock(self) -> bool:
        return self._held is None and self.folder.lock.is_lost

    def wait(self) -> None:
        if self._held is None:
            self._saver.wait()

    def _record_of(self, start: Start) -> Record:
        fingerprint = start.fingerprint or self._subject.fingerprint
        earlier = start.resumed.checkpoint.record if start.resumed else None
        event = event_at(start.step, fingerprint.values) | start.event | self._provenance.as_event()
        return Record(
            step=start.step,
            run=earlier.run if earlier else uuid.uuid4().hex,
            config=self._subject.config,
            fingerprint=fingerprint.values,
            customized=fingerprint.customized,
            harmless=fingerprint.harmless,
            history=[*(earlier.history if earlier else []), event | ({"name": self._name} if self._name else {})],
            bookkeeping={},
        )

    def _run_info(self, record: Record) -> RunInfo:
        values, run = record.fingerprint, self.folder.path
        config = {parameter: values[key] for key, parameter in PARAMETER_BEHIND.items() if key in values}
        config |= {key.removeprefix("config."): value for key, value in values.items() if key.startswith("config.")}
        return RunInfo(run, run / METRICS, record.run, name_of_run(record), record.step, config)

    def _tidy(self, start: Start) -> None:
        run = self.folder.saved
        superseded = [each.path for each in run.entries() if each.kind != "step" and start.supersedes(each)]
        if not start.bookkeeping.has_final_evaluation:
            superseded += [each.path for each in run.checkpoints("best") if each.record.bookkeeping.get("final")]
        for label, paths in (("damaged", start.resumed and start.resumed.damaged), ("superseded", superseded)):
            if unique := list(dict.fromkeys(paths or ())):
                self.folder.set_aside(unique, label)
                say(f"Set aside as {label}-*: {', '.join(path.name for path in unique)}.")
        self.store.prune()
        self.folder.note_stop(None)

    def _before_commit(self, record: Record) -> None:
        # A checkpoint must never be ahead of the log, or a resume would leave a gap in the curves.
        self._log.sync()
        if self.store.latest:  # Until then the folder is no run, and must stay empty.
            self._provenance.archive(self.folder, record.fingerprint)

    def _do(self, write: Callable[[], object]) -> None:
        if self._held is None:
            write()
        else:
            self._held.append(write)

    def _save(
        self,
        kind: Kind,
        step: int,
        bookkeeping: dict[str, Any],
        policy: Any,
        state: Any,
        witness: WitnessSource | None,
        amended: Mapping[str, Any],
    ) -> None:
        # The first value of each key is kept, unless files have since turned out to be the run's own output.
        known = self._record.fingerprint | dict(amended)
        fingerprint = known | {
            key: value
            for key, value in USAGE.found().items()
            if key not in known or value == WRITTEN or ("*" in key and known[key] != WRITTEN)
        }
        if kind == "step":
            bookkeeping["log_lines"] = self._log.lines
        record = dataclasses.replace(self._record, step=step, fingerprint=fingerprint, bookkeeping=bookkeeping)
        self._saver.save(kind, record, policy, state, witness)


def _bytes_in(leaf: Any) -> int:
    arrays = leaf.arrays.values() if isinstance(leaf, Blob) else [leaf] * isinstance(leaf, np.ndarray | TensorCopy)
    return sum(np.asarray(each).nbytes for each in arrays)
