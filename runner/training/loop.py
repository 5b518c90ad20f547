"""The training loop."""

import contextlib
import copy
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from runner.envs.replay_cost import ReplayCost
from runner.envs.streams import Episodes
from runner.fingerprint.tasks import log_key, title_of
from runner.fingerprint.verdict import accepted_attributes
from runner.interface import seeds
from runner.interface.agent import crossed
from runner.interface.callback import SPEED, logged_name
from runner.storage.layout import Kind
from runner.system import stopping
from runner.system.console import Progress
from runner.system.stopping import TIME_LIMIT, Stop, time_limit_too_short
from runner.system.text import counted, printable
from runner.training.episode_log import EpisodeLines, EpisodeValues
from runner.training.evaluation import Arena, Evaluator
from runner.training.experiment import Experiment
from runner.training.initial_state import Start
from runner.training.rehearsal import EarlyWarning
from runner.training.stepping import Length, Player, Recorder, after_a_save
from runner.training.writer import Writer

_CHEAP_TO_REDO_SECONDS = 60
# The most that the last witness may take, after a signal and at the end of a run.
_SECONDS_AFTER_A_STOP, _SECONDS_AT_THE_END = 1.5, 10.0


class _Mark(NamedTuple):
    time: float
    step: int


class Loop:
    """Trains from the state that `experiment` is in, and first of all saves that. `accept` is as in `Request`.

    Each evaluation plays in all `arenas`. The first picks the best policy, and may end the run.
    """

    def __init__(
        self,
        experiment: Experiment,
        arenas: Sequence[Arena],
        start: Start,
        writer: Writer,
        stop: Stop,
        accept: Sequence[str],
    ) -> None:
        self.step = step = start.step
        self._experiment, self._agent, self._envs = experiment, experiment.agent, experiment.envs
        self._bookkeeping = bookkeeping = copy.deepcopy(start.bookkeeping)
        self._writer, self._stop = writer, stop
        self._goal = experiment.goal
        self._values = EpisodeValues(experiment.environment, bookkeeping.has_success, [each.source for each in arenas])
        self._episode_lines = EpisodeLines(bookkeeping, self._envs.spec.envs)
        self._log_every, self._milestone_every = map(
            experiment.period, ("Run.log_every", "Checkpoints.milestone_every")
        )
        self._next_round_step = 0  # The next multiple of one of the periods.
        self._evaluator, self._arenas = Evaluator(experiment), arenas
        self._player = Player(experiment, step)
        self._envs.set_recording(True)
        has_time_limit = bool(experiment.family.facts.get("time_limit", True))
        self._replay_cost = ReplayCost(self._envs, experiment.run.steps, has_time_limit=has_time_limit)
        self._progress = Progress(step, max(step, experiment.run.steps))
        self._last_log = self._last_save = _Mark(time.monotonic(), step)
        self._has_unsaved_work = self._has_progressed = False
        self._recorder: Recorder | None = None  # Of the last save, until its witness is written.
        accepted_before = accepted_attributes(start.resumed.checkpoint.record) if start.resumed else []
        self._early_warning = EarlyWarning(experiment, self._player, bookkeeping, [*accept, *accepted_before])
        self.save()
        stop.defer()
        stop.leave_if_stuck(lambda: writer.has_nothing_pending and self._seconds_since_save() < _CHEAP_TO_REDO_SECONDS)

    @property
    def is_finished(self) -> bool:
        return self._bookkeeping.is_finished(self.step, self._goal)

    def record(self, length: Length) -> Recorder:
        return self._player.record(length)

    def play(self, recorder: Recorder) -> None:
        """For a resume's witness. Its steps are the run's next ones, as the writer holds back all that they give."""
        while not recorder.is_done and self._goes_on:
            self._advance()
        if not recorder.is_done:  # The run ends inside the stretch.
            if self._has_unsaved_work:
                self.save()
            self._player.play(recorder)
            self._play_on_for_the_witness()

    def run(self) -> None:
        """Returns, with everything saved, when the run is finished or asked to stop."""
        try:
            while self._goes_on:
                self._advance()
                if self._recorder and self._recorder.is_done:
                    self._write_witness()
                self._early_warning.after_a_step(self._should_stop)
                self._writer.poll()
        finally:
            self._progress.close()
            self._early_warning.close()
        if self._has_unsaved_work:
            self.save()
        self._writer.wait()
        self._stop.settle()
        self._play_on_for_the_witness()
        self._write_witness()
        self._writer.wait()
        if not self._has_progressed and not self.is_finished and self._stop.reason == TIME_LIMIT:
            raise time_limit_too_short("in the evaluation that is due" if self._is_evaluation_due else None)

    def save(self) -> None:
        self._bookkeeping.has_success = self._values.has_success
        self._write_witness()
        state = self._experiment.get_state(self.step)
        self._early_warning.after_a_save(state)
        policy = self._experiment.policy_arrays()
        self._recorder = self._player.record(after_a_save(self._experiment, has_updated=self._bookkeeping.has_updated))
        self._writer.save("step", self.step, vars(self._bookkeeping), policy, state, self._recorder.so_far)
        self._last_save, self._has_unsaved_work = _Mark(time.monotonic(), self.step), False

    @property
    def _goes_on(self) -> bool:
        return (self._is_under_way or not self.is_finished) and not self._stop.reason

    @property
    def _is_under_way(self) -> bool:
        """A quick answer for nearly every step: that nothing ends the training here."""
        bookkeeping = self._bookkeeping
        return self.step < self._goal.steps and bookkeeping.last_return is None and not bookkeeping.stopped_by

    @property
    def _is_evaluation_due(self) -> bool:
        bookkeeping = self._bookkeeping
        return bookkeeping.evaluation_due or (
            not self._is_under_way
            and bookkeeping.lacks_score(self._goal)
            and bookkeeping.is_trained(self.step, self._goal)
        )

    def _should_stop(self) -> bool:
        return not self._goes_on

    def _advance(self) -> None:
        # Due at first only if the last process was stopped in the middle of it.
        if not self._is_evaluation_due:
            self._train_step()
        if self._is_evaluation_due:
            self._evaluate()
        self._has_progressed |= self._has_unsaved_work
        if self._is_save_due():
            self.save()

    def _train_step(self) -> None:
        taken, bookkeeping = self._player.take_step(), self._bookkeeping
        before, self.step, self._has_unsaved_work = self.step, self._player.step, True
        bookkeeping.is_scored, bookkeeping.last_return = False, None
        self._progress.advance(self.step - before)
        if taken.episodes:
            self._log_episodes(taken.episodes, before)
        self._replay_cost.warn_if_long(has_ended_an_episode=bookkeeping.has_ended_an_episode)
        if taken.learned:
            self._add_to_totals(taken.learned)
            bookkeeping.has_updated = True
        if self.step >= self._next_round_step:
            self._do_what_is_due(before)

    def _do_what_is_due(self, before: int) -> None:
        periods = (self._log_every, self._milestone_every, self._experiment.evaluation.every)
        self._next_round_step = min((self.step // each + 1) * each for each in periods if each)
        if crossed(self._log_every, before, self.step):
            self._log_learning()
        if crossed(self._milestone_every, before, self.step):
            self._save_policy("milestone", {})
        self._bookkeeping.evaluation_due = crossed(self._experiment.evaluation.every, before, self.step)

    def _write_witness(self) -> None:
        if self._recorder:
            self._bookkeeping.has_updated |= self._recorder.witness.updates > 0
            self._player.drop(self._recorder)
            self._writer.add_witness(self._recorder.so_far())
            self._recorder = None

    def _play_on_for_the_witness(self) -> None:
        """These steps lie beyond the run, where its data or schedule may end. So a failure only ends the witness."""
        if (recorder := self._recorder) and self._experiment.probe.writes_when_closed:
            recorder.is_done = True  # That file would tell of these steps.
        elif recorder:
            with contextlib.suppress(Exception):
                stopping.within(
                    lambda: _SECONDS_AFTER_A_STOP if self._stop.reason else _SECONDS_AT_THE_END,
                    lambda: self._player.play(recorder),
                )
            recorder.is_done = True

    def _log_episodes(self, episodes: Episodes, before: int) -> None:
        # Each environment has a step number of its own, as TensorBoard shows one point for each step.
        places = self._player.acted.searchsorted(episodes.copy) if self._envs.is_batch else episodes.copy
        columns = self._values.of(episodes, is_shaped=self._envs.shapes_rewards)
        if lines := self._episode_lines.of(places + (before + 1), columns):
            self._add_lines("episode", lines)
        self._progress.add_returns(episodes.score)
        self._bookkeeping.has_ended_an_episode = True

    def _add_line(self, step: int, kind: str, values: Mapping[str, float]) -> None:
        self._add_lines(kind, [(step, values)])

    def _add_lines(self, kind: str, lines: Sequence[tuple[int, Mapping[str, float]]]) -> None:
        if (stopper := self._writer.add_lines(kind, lines)) and "final" not in lines[0][1]:
            self._bookkeeping.stopped_by = (stopper, self._goal.steps)

    def _add_to_totals(self, learned: Mapping[str, float]) -> None:
        for name, value in learned.items():
            totals = self._bookkeeping.learning_totals.setdefault(str(name), [0.0, 0])
            totals[0] += float(value)
            totals[1] += 1

    def _log_learning(self) -> None:
        means = {name: total / count for name, (total, count) in self._bookkeeping.learning_totals.items()}
        if not all(map(math.isfinite, means.values())):
            self._experiment.require_finite({"policy": self._agent.policy.variables})
        now = time.monotonic()
        speed = (self.step - self._last_log.step) / (now - self._last_log.time)
        logged = {logged_name(name, "agent", [SPEED]): mean for name, mean in means.items()}
        self._add_line(self.step, "train", logged | {SPEED: round(speed, 1)})
        self._bookkeeping.learning_totals, self._last_log = {}, _Mark(now, self.step)

    def _evaluate(self) -> None:
        seed = seeds.derive(self._experiment.run.seed, "evaluation", self.step)
        if not self._bookkeeping.evaluation_due:
            episodes = sum(arena.settings.episodes for arena in self._arenas)
            self._writer.say(f"Scoring the final policy in {counted(episodes, 'episode')}.")
        results = self._evaluator.play(
            self._arenas,
            seed,
            self._envs.statistics(),
            should_stop=lambda: self._stop.reason or self._writer.has_lost_lock,
        )
        self._envs.evaluated_at = self.step
        if results is None:
            return
        line: dict[str, float] = {}
        for played in results:
            means, source = self._values.means(played), played.arena.source
            line |= {log_key(source, key): value for key, value in means.items()}
            self._writer.say(
                f"{title_of(source)} at step {self.step:,} on {printable(played.arena.task)}: "
                f"return {means['return']:,.1f} ± {means['return_std']:,.1f} "
                f"in {counted(len(played.episodes), 'episode')}.{played.warning}"
            )
        mean, final = line["return"], {} if self._bookkeeping.evaluation_due else {"final": True}
        self._add_line(self.step, "eval", line | final)
        self._save_policy("best", {"score": mean, **final})
        self._bookkeeping.has_final_evaluation = bool(final)
        self._bookkeeping.last_return = mean if math.isfinite(mean) and not final else None
        self._bookkeeping.evaluation_due, self._bookkeeping.is_scored, self._has_unsaved_work = False, True, True

    def _is_save_due(self) -> bool:
        seconds = self._experiment.checkpoints.every_seconds
        if seconds is None:
            return crossed(self._experiment.checkpoints.every_steps, self._last_save.step, self.step)
        return self._has_unsaved_work and time.monotonic() >= self._last_save.time + seconds

    def _seconds_since_save(self) -> float:
        return time.monotonic() - self._last_save.time

    def _save_policy(self, kind: Kind, bookkeeping: dict[str, Any]) -> None:
        self._writer.save(kind, self.step, bookkeeping, self._experiment.policy_arrays())
