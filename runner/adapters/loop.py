"""What the runner does for a loop that is not ours: it logs, saves, stops and resumes between two iterations."""

import contextlib
import copy
import dataclasses
import math
import os
import sys
import time
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import numpy as np

from runner.adapters import envs
from runner.adapters.graphs import Graphs
from runner.adapters.resume import AS_PLAIN_DATA, OwnResume, Recorder
from runner.adapters.settings import STEPS, Settings, is_interactive
from runner.adapters.state import LoopState
from runner.callbacks.trackers import MLflow, WandB
from runner.config.settings import Checkpoints, Run
from runner.envs.settings import MANY_COPIES
from runner.fingerprint.usage import USAGE
from runner.interface.agent import crossed
from runner.interface.callback import SPEED, logged_name
from runner.interface.state import FOUND, State, as_array
from runner.system import machine
from runner.system.console import say
from runner.system.errors import RunnerError, UsageError, error_for, require
from runner.system.stopping import GuestStop
from runner.system.text import format_duration, listing, mirror_url, parse_duration
from runner.training import launch
from runner.training.ending import Ending, Result
from runner.training.episode_log import EpisodeLines
from runner.training.initial_state import Start
from runner.training.request import Request
from runner.training.writer import Subject, Writer

_TRACKERS = {"wandb": WandB, "mlflow": MLflow}
_POLL_SECONDS = 1.0
_SECONDS_FOR_THE_LAST_WITNESS = 1.5
_LONG_REPLAY_SECONDS = 60


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments that `runner.learn` and `runner.resumable` share."""

    base_dir: str | os.PathLike[str]
    checkpoint_every: int | float | str
    mirror: str | os.PathLike[str] | None
    max_time: str | None
    strict: bool
    accept: str | Sequence[str]
    trackers: Any

    def request(self) -> Request:
        require(
            isinstance(self.base_dir, str | os.PathLike) and os.fspath(self.base_dir), "base_dir must name a folder."
        )
        require(
            isinstance(self.accept, str | Collection), "accept must name the differences that a refusal has listed."
        )
        return Request(
            base_dir=Path(self.base_dir).expanduser(),
            mirror=None if self.mirror is None else mirror_url(os.fspath(self.mirror)),
            accept=[self.accept] if isinstance(self.accept, str) else list(self.accept),
            strict=self.strict,
            program=(),
            arguments=sys.orig_argv[1:],
        )

    def checkpoints(self) -> Checkpoints:
        every = self.checkpoint_every
        require(
            isinstance(every, str | int | float | np.integer),
            "checkpoint_every must be steps or a time, such as 5000 or '10m'.",
        )
        return Checkpoints(every if isinstance(every, str) and not every.isdecimal() else int(every))

    def max_seconds(self) -> float | None:
        """The shorter of `max_time`, and what a job's script has left it."""
        limits = {"max_time": self.max_time, "RUNNER_MAX_TIME": os.environ.get("RUNNER_MAX_TIME")}
        return min((parse_duration(str(text), name) for name, text in limits.items() if text), default=None)

    def callbacks(self) -> list[Any]:
        given = self.trackers if isinstance(self.trackers, list | tuple) else [self.trackers]
        for name in (each for each in given if isinstance(each, str)):
            require(name in _TRACKERS, f"trackers: there is no {name!r}. There are {' and '.join(_TRACKERS)}.")
        return [_TRACKERS[each]() if isinstance(each, str) else each for each in given]


class OwnLoop:
    """Call `start` and then `boundary` at the top of each iteration, `after_a_step` for each step, and `finish`.

    Use it as a context manager. A stop, a refusal or an error of ours ends the process, or raises in a notebook.

    Attributes:
        saved: The state of the checkpoint that will be resumed, or nothing.
        expected_steps: Tells where the run will end.
    """

    running: ClassVar[list["OwnLoop"]] = []

    def __init__(self, options: Options, caller: types.FrameType) -> None:
        self.step = self.iterations = 0
        self.expected_steps: Callable[[], int] = lambda: 0
        self.extras: Callable[[], State] = dict
        self._options, self._caller, self._cleanup = options, caller, contextlib.ExitStack()
        self._recorder: Recorder | None = None
        self._unproven: OwnResume | None = None  # A resume whose witness is being played.
        self._leave_at = math.inf
        self._next_step, self._next_time = 0.0, 0.0
        self._unsavable: set[str] = set()
        self._has_saved = self._has_warned = self._is_open = False

    def __enter__(self) -> "OwnLoop":
        with self._ending_on_errors():
            options = self._options
            self._request, self._checkpoints, self._callbacks = (
                options.request(),
                options.checkpoints(),
                options.callbacks(),
            )
            began = time.monotonic() - (0 if is_interactive() else machine.seconds_running())
            self._stop = self._cleanup.enter_context(GuestStop(options.max_seconds(), began, self._leave))
            self._folder, self._mirror = self._cleanup.enter_context(
                launch.opened(self._request, self._stop, is_shared=True)
            )
            had_run = self._folder.holds_run()
            self._recovered = launch.lock_and_fetch(self._request, self._folder, self._mirror, had_run=had_run)
            if had_run and not self._recovered:
                self._recovered = self._folder.saved.newest_intact()
            self.saved: State = self._recovered.state if self._recovered else {}
            self.was_finished = bool(self._recovered and self.saved.get("is_finished", True))
            self.running.append(self)
            self._cleanup.callback(self.running.remove, self)
            USAGE.watch()
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if isinstance(error, Exception) and self._is_open and not isinstance(error, RunnerError):
            with contextlib.suppress(type(error)):  # It is raised again, unless a signal has killed the workers.
                self._end(self._ending.after_an_error(error))
        elif kind and self._is_open:
            self._folder.note_stop("an error or an exit in its loop")
        self._is_open = False
        self._cleanup.__exit__(kind, error, traceback)
        if isinstance(error, RunnerError):
            raise ending_with(error) from None

    def start(
        self,
        state: LoopState,
        trained_in: Sequence[Any],
        facts: Mapping[str, Any],
        *,
        is_finished: bool,
        weights: Callable[[], Mapping[str, Any]] | None = None,
        modules: Sequence[str] = (),
        drawn: Sequence[Any] = (),
    ) -> list[envs.Episodes]:
        """Restores the saved state, if there is one. Returns what counts the episodes of each of `trained_in`.

        `facts` go into the fingerprint, with the versions of the `modules`. `weights` are all that a policy needs.
        `drawn` is as in `Settings`.
        """
        with self._ending_on_errors():
            self._state, self._weights = state, weights or state.weights
            self._episodes = list(map(envs.Episodes, trained_in))
            self._graphs = Graphs(
                state.tensors if state.holds_graphs else list,
                are_carried=self.saved.get(FOUND, {}).get("carries_graphs", False),
            )
            self._settings = settings = Settings(state, self._caller, drawn, self._folder.path)
            facts = {STEPS: 0, **(envs.describe(trained_in[0]) if trained_in else {"env.id": "none"}), **facts}
            modules = [*modules, *(name for env in trained_in for name in envs.modules_of(env))]
            fingerprint = settings.fingerprint(facts, weights() if weights else state.parameters, modules)
            subject = Subject(fingerprint, "", settings.as_text(), self._callbacks, self._checkpoints.keep)
            self._writer = Writer(self._folder, self._mirror, subject, self._request)
            self._start = Start(self.step, {"event": "start"})
            if self._recovered:
                self._resume(
                    OwnResume(self._recovered, fingerprint, settings.typed, self._request),
                    weights,
                    is_finished=is_finished,
                )
            else:
                self._ending = Ending(self._start, self._writer, self._stop)
                self._name_doubtful_envs()
            self._bookkeeping, copies = (
                copy.deepcopy(self._start.bookkeeping),
                sum(each.count for each in self._episodes),
            )
            self._episode_lines = EpisodeLines(self._bookkeeping, copies)
            self._log_every = Run.log_every * max(1, math.ceil(copies / MANY_COPIES))
            self._last_log = self._last_save = (time.monotonic(), self.step)
            self.saved = {}
        return self._episodes

    def boundary(self) -> None:
        """Cheap enough for a loop that takes one step in each iteration."""
        is_due = self.step >= self._next_step or time.monotonic() >= self._next_time
        if is_due or self._stop.reason or self._graphs.has_missed_one:
            with self._ending_on_errors():
                self._attend()
        self.iterations += 1

    def after_a_step(
        self, episodes: envs.Episodes, actions: Any, observations: Any, rewards: Any, ended: Any, info: Any
    ) -> None:
        finished = episodes.after_a_step(rewards, ended, info)
        if finished and self._leave_at == math.inf:
            with self._ending_on_errors():
                # Each copy has a step number of its own, as TensorBoard shows one point for each step.
                steps, columns = (
                    finished.copies + (self.step + 1),
                    {"return": finished.returns, "length": finished.lengths},
                )
                if lines := self._episode_lines.of(steps, columns):
                    self._writer.add_lines("episode", lines)
        self.step += episodes.count
        if self._recorder:
            self._recorder.after_a_step(
                actions, observations, (rewards, ended), len(finished.copies) if finished else 0
            )
            if self._leave_at < math.inf and time.monotonic() >= self._leave_at:
                with self._ending_on_errors():
                    self._close(is_finished=False)

    def log(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            try:
                number = float(value.item() if hasattr(value, "item") else value)
            except (TypeError, ValueError, RuntimeError):
                with self._ending_on_errors():
                    raise UsageError(
                        f"runner.log: {name} must be one number, and not a {type(value).__name__}."
                    ) from None
            totals = self._bookkeeping.learning_totals.setdefault(str(name), [0.0, 0])
            totals[0] += number
            totals[1] += 1

    def finish(self) -> None:
        with self._ending_on_errors():
            if self._start.is_finished:
                say(f"{self._folder} is finished, at step {self.step:,}.")
                self._end(launch.catch_up(self._writer, self._stop, self._ending))
                return
            self._require_graphs()
            if not self._has_saved:
                self._save()
            elif self._recorder:
                self._recorder.after_an_iteration(has_envs=bool(self._episodes))
            self._open()
            if self._leave_at == math.inf:
                if self._bookkeeping.learning_totals:
                    self._log_learning()
                self._save(is_finished=True)
            self._close(is_finished=self._leave_at == math.inf)

    def _resume(self, resume: OwnResume, weights: Callable[[], Mapping[str, Any]] | None, *, is_finished: bool) -> None:
        self._start, self._unproven, resume.is_finished = resume, resume, is_finished
        self._ending = Ending(resume, self._writer, self._stop)
        resume.restore(self._state, self._settings, weights() if weights else None)
        self._end_if_refused(resume)
        self._graphs.guard(resume.without_graph)
        self.step, self.iterations = resume.step, self.saved.get("iterations", 0)
        for episodes, saved in zip(self._episodes, self.saved.get("episodes", ()), strict=False):
            episodes.set_state(saved)

    def _require_graphs(self) -> None:
        if self._graphs.has_missed_one and isinstance(self._start, OwnResume):
            self._start.note_a_missed_graph()
            self._end_if_refused(self._start)
            self._graphs.has_missed_one = False

    def _attend(self) -> None:
        self._require_graphs()
        if not self._has_saved:
            self._save()
            self._stop.defer()
        elif self._recorder:
            self._recorder.after_an_iteration(has_envs=bool(self._episodes))
        is_proving = self._unproven and self._unproven.witness and self._recorder and not self._recorder.is_done
        if not is_proving or self._stop.reason:
            self._open()
        if self._leave_at < math.inf:
            if (self._recorder and self._recorder.is_done) or time.monotonic() >= self._leave_at:
                self._close(is_finished=False)
            return
        if self._recorder and self._recorder.is_done:
            self._write_witness()
        if crossed(self._log_every, self._last_log[1], self.step):
            self._log_learning()
        is_due = self._stop.reason or (self._is_open and (self._is_save_due() or self._graphs.need_a_save))
        if is_due and self._graphs.allow_a_save():
            self._save()
            if self._stop.reason:
                self._leave_at = time.monotonic() + _SECONDS_FOR_THE_LAST_WITNESS
        self._graphs.before_an_iteration()
        self._writer.poll()
        self._warn_of_a_long_replay()
        periods = filter(None, (self._log_every, self._checkpoints.every_steps))
        is_busy = self._recorder or self._graphs.needs_every_iteration
        self._next_step = 0 if is_busy else min((self.step // each + 1) * each for each in periods)
        self._next_time = time.monotonic() + min(_POLL_SECONDS, self._checkpoints.every_seconds or math.inf)

    def _open(self) -> None:
        """The verdict is in, and only now is the run changed."""
        if self._is_open:
            return
        if resume := self._unproven:
            resume.conclude(self._recorder.witness if self._recorder else None)
            self._end_if_refused(resume)
        else:
            self._folder.make_for_a_new_run(replaces_a_run=False)
        self._start.announce(self._folder.saved, dry_run=False)
        launch.claim(self._writer, self._stop)
        self._cleanup.enter_context(self._writer.opened(self._start))
        self._is_open, self._unproven = True, None

    def _is_save_due(self) -> bool:
        (when, step), every = self._last_save, self._checkpoints
        if every.every_steps:
            return self.step // every.every_steps > step // every.every_steps
        return time.monotonic() - when >= (every.every_seconds or 0)

    def _save(self, *, is_finished: bool = False) -> None:
        self._write_witness()
        weights = self._weights()
        state = self._state.get_state(weights)
        state[FOUND] |= {"changed": self._settings.changed(), **self.extras()}
        state |= {"step": self.step, "iterations": self.iterations, "is_finished": is_finished}
        state[FOUND]["carries_graphs"] = self._graphs.are_carried
        state["episodes"] = [each.get_state() for each in self._episodes]
        if not is_finished:
            self._name_unsavable(state[FOUND]["changes"].get("unsaved", ()))
            rows = len(self._unproven.witness.rows) if self._unproven and self._unproven.witness else 0
            self._recorder = Recorder(self.step, self._episodes[0].count if self._episodes else 1, self._tensors, rows)
        steps = self.step if is_finished else max(self.step + 1, self.expected_steps())
        witness = self._recorder.so_far if self._recorder else None
        self._writer.save("step", self.step, vars(self._bookkeeping), weights, state, witness, {STEPS: steps})
        self._has_saved, self._last_save = True, (time.monotonic(), self.step)

    def _tensors(self) -> dict[str, np.ndarray]:
        """A plain array may hold times or unfilled memory, so it proves nothing."""
        return {name: as_array(each) for name, each in self._weights().items() if not isinstance(each, np.ndarray)}

    def _write_witness(self) -> None:
        if self._recorder:
            self._writer.add_witness(self._recorder.so_far())
            self._recorder = None

    def _log_learning(self) -> None:
        now, (then, step) = time.monotonic(), self._last_log
        totals = self._bookkeeping.learning_totals.items()
        means = {logged_name(name, "agent", [SPEED]): total / count for name, (total, count) in totals}
        self._writer.add_lines("train", [(self.step, means | {SPEED: round((self.step - step) / (now - then), 1)})])
        self._bookkeeping.learning_totals, self._last_log = {}, (now, self.step)

    def _name_doubtful_envs(self) -> None:
        if doubtful := [journal for journal in self._state.journals.values() if journal.was_stepped_before]:
            say(f"{listing(doubtful)} was in mid-episode at the start. A resume checks that it starts alike.")

    def _name_unsavable(self, names: Sequence[str]) -> None:
        new = [name for name in names if name not in {*self._unsavable, *self._state.temporaries_among(names)}]
        if new:
            say(f"The loop has changed {listing(new)}, which cannot be saved, so a resume will refuse. {AS_PLAIN_DATA}")
        self._unsavable.update(new)

    def _warn_of_a_long_replay(self) -> None:
        slow = [journal for journal in self._state.journals.values() if not journal.may_skip]
        seconds, steps = sum(each.seconds for each in slow), self.step - self._start.step
        if self._has_warned or seconds < _POLL_SECONDS or not steps:
            return
        if (whole := seconds / steps * max(self.step, self.expected_steps())) >= _LONG_REPLAY_SECONDS:
            self._has_warned = True
            in_workers = any(hasattr(each.env, "processes") for each in slow)
            way_out = "step its copies in this process" if in_workers else "give it get_state() and set_state(state)"
            say(
                f"A resume replays {listing(slow)} from its first step, which by the end will take about "
                f"{format_duration(whole)}. To avoid that, {way_out}."
            )

    def _close(self, *, is_finished: bool) -> None:
        self._write_witness()
        self._writer.wait()
        self._end(self._ending.after_training(is_finished=is_finished))

    def _end_if_refused(self, resume: OwnResume) -> None:
        if refusal := resume.refusal(self._folder.saved):
            self._end(self._ending.refused(refusal, dry_run=False))

    def _end(self, result: Result) -> None:
        """It returns only if the run is finished."""
        self._is_open, self._recorder = False, None
        self._cleanup.close()
        if result.exit_status:
            raise error_for(result.exit_status, result.message) if is_interactive() else SystemExit(result.exit_status)

    def _leave(self, message: str, status: int) -> NoReturn:
        self._is_open = False
        self._cleanup.close()
        raise ending_with(error_for(status, message)) from None

    @contextlib.contextmanager
    def _ending_on_errors(self) -> Iterator[None]:
        """A loop's body does not pass through `__exit__`."""
        try:
            yield
        except RunnerError as error:
            self._is_open = False
            self._cleanup.__exit__(type(error), error, error.__traceback__)
            raise ending_with(error) from None


def ending_with(error: RunnerError) -> BaseException:
    """What to raise: in a notebook the error, and in a script its exit status, after its message."""
    if is_interactive():
        return error
    say(error.message)
    return SystemExit(error.exit_status)
