"""The training loop."""

import dataclasses
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from runner.callbacks.calling import Callbacks
from runner.envs.group import EnvGroup
from runner.envs.journal import Episode
from runner.envs.simulator import Family
from runner.fingerprint import messages
from runner.fingerprint.usage import USAGE, WRITTEN
from runner.fingerprint.verdict import Difference, accepted_attributes, is_accepted
from runner.interface import seeds
from runner.interface.agent import Agent, Policy, TimeStep
from runner.interface.packing import digest_of
from runner.interface.schedule import crossed
from runner.storage.checkpoint.bookkeeping import Bookkeeping
from runner.storage.checkpoint.catalog import Kind
from runner.storage.checkpoint.manifest import Record
from runner.storage.checkpoint.saver import Saver
from runner.storage.lock import RunLock
from runner.storage.metrics_log import MetricsLog
from runner.system.console import say
from runner.system.errors import RefusedError, UsageError
from runner.system.progress import Progress
from runner.system.stopping import TIME_LIMIT, Stop, time_limit_too_short
from runner.system.text import counted
from runner.training.agent_state import weights_of
from runner.training.episode_values import EpisodeValues
from runner.training.evaluation import Evaluator
from runner.training.experiment import Experiment
from runner.training.replay_cost import ReplayCost

_CHEAP_TO_REDO_SECONDS = 60
# By then an agent has shown which of its attributes change.
_STEPS_BEFORE_TRIAL, _UPDATES_BEFORE_TRIAL = 300, 3
# An agent may learn without logging anything.
_STEPS_BEFORE_SILENT_TRIAL = 2000


class Step(NamedTuple):
    actions: np.ndarray
    waiting: TimeStep  # For the next actions.
    episodes: dict[int, Episode]  # Those that ended, by environment.
    learned: Mapping[str, float]


def take_step(agent: Agent, envs: EnvGroup, waiting: TimeStep) -> Step:
    """All of training. The rest of this file logs, evaluates and saves between two such steps."""
    actions = agent.act(waiting)
    closing, episodes = envs.step(actions)
    waiting = envs.waiting()
    if closing is not None:
        agent.observe(closing)
    agent.observe(waiting)
    return Step(actions, waiting, episodes, agent.learn())


class _Mark(NamedTuple):
    time: float
    step: int


class Loop:
    """Trains from the state that `experiment` is in, which `record` describes. `accept` is as in `Request`.

    It evaluates in the environments of `evaluated_in`.
    """

    def __init__(
        self,
        experiment: Experiment,
        evaluated_in: Family,
        record: Record,
        log: MetricsLog,
        callbacks: Callbacks,
        saver: Saver,
        lock: RunLock,
        stop: Stop,
        accept: Sequence[str],
    ) -> None:
        self._accept = [*accept, *accepted_attributes(record)]
        self.step = record.step
        self._experiment, self._agent, self._envs = experiment, experiment.agent, experiment.envs
        self._record, self._log, self._saver, self._lock, self._stop = record, log, saver, lock, stop
        self._callbacks, self._goal = callbacks, experiment.goal
        self._bookkeeping = Bookkeeping.read(record.bookkeeping)
        self._values = EpisodeValues(experiment.environment, experiment.evaluation, self._bookkeeping.has_success)
        self._evaluator = Evaluator(self._agent.policy, experiment.backend, evaluated_in, experiment.evaluation)
        self._waiting = self._envs.waiting()
        self._envs.steps = self.step
        self._envs.resume_recording()
        self._replay_cost = ReplayCost(self._envs, experiment.run.steps)
        self._progress = Progress(self.step, max(self.step, experiment.run.steps))
        self._last_log = self._last_save = _Mark(time.monotonic(), self.step)
        self._has_unsaved_work = False

    @property
    def is_finished(self) -> bool:
        return self._bookkeeping.is_finished(self.step, self._goal)

    @property
    def has_little_to_lose(self) -> bool:
        return self._saver.is_idle and self._seconds_since_save() < _CHEAP_TO_REDO_SECONDS

    def run(self) -> None:
        """Returns, with everything saved, when the run is finished or asked to stop."""
        progressed = False
        try:
            while not self.is_finished and not self._stop.reason:
                self._advance()
                progressed |= self._has_unsaved_work
                if self._is_save_due():
                    self.save()
                self._saver.poll()
                if self._lock.is_lost:
                    self._lock.check()
        finally:
            self._progress.close()
        if self._has_unsaved_work:
            self.save()
        self._saver.wait()
        if not progressed and not self.is_finished and self._stop.reason == TIME_LIMIT:
            raise time_limit_too_short("in the evaluation that is due" if self._is_evaluation_due else None)

    def save(self) -> None:
        self._bookkeeping.log_lines, self._bookkeeping.has_success = self._log.lines, self._values.has_success
        state = self._experiment.get_state(self.step)
        self._bookkeeping.attributes = self._experiment.attribute_watch.changed(state)
        self._saver.save("step", self._record_with(vars(self._bookkeeping)), self._experiment.policy_arrays(), state)
        self._last_save, self._has_unsaved_work = _Mark(time.monotonic(), self.step), False

    @property
    def _is_evaluation_due(self) -> bool:
        bookkeeping = self._bookkeeping
        return bookkeeping.evaluation_due or (
            bookkeeping.lacks_score(self._goal) and bookkeeping.is_trained(self.step, self._goal)
        )

    def _advance(self) -> None:
        # Due at first only if the last process was stopped in the middle of it.
        if not self._is_evaluation_due:
            self._train_step()
        if self._is_evaluation_due:
            self._evaluate()

    def _train_step(self) -> None:
        _, self._waiting, episodes, learned = take_step(self._agent, self._envs, self._waiting)
        before, self.step, self._has_unsaved_work = self.step, self.step + len(self._waiting), True
        self._bookkeeping.is_scored, self._bookkeeping.last_return = False, None
        self._progress.advance(len(self._waiting))
        for index, episode in episodes.items():
            # Each environment has a step number of its own, as TensorBoard shows one point for each step.
            values = self._values.of(episode, is_shaped=self._envs.shapes_rewards)
            self._add_line(before + index + 1, "episode", values)
            self._progress.add_return(values["return"])
        self._replay_cost.warn_if_long()
        self._add_to_totals(learned)
        if not self._bookkeeping.is_state_tried:
            self._bookkeeping.updates_seen += bool(learned)
            if self.step >= _STEPS_BEFORE_TRIAL and self._bookkeeping.updates_seen >= _UPDATES_BEFORE_TRIAL:
                self._try_state()
                self._bookkeeping.is_state_tried = True
            elif not self._bookkeeping.updates_seen and before < _STEPS_BEFORE_SILENT_TRIAL <= self.step:
                self._try_state()
        if crossed(self._experiment.run.log_every, before, self.step):
            self._log_learning()
        if crossed(self._experiment.checkpoints.milestone_every, before, self.step):
            self._save_policy("milestone", {})
        self._bookkeeping.evaluation_due = crossed(self._experiment.evaluation.every, before, self.step)

    def _try_state(self) -> None:
        """Restores a second agent, so that state that was left out shows now and not at a resume days later."""
        watch = self._experiment.attribute_watch
        if watch.is_needed:
            state = {"agent": self._agent.get_state()}
            lost = watch.lost(watch.changed(state), state["agent"], self._experiment.copy_of_agent(state))
            differences = [Difference(key, *values, "meaning") for key, values in lost.items()]
            if refused := [each for each in differences if not is_accepted(each.key, self._accept)]:
                raise RefusedError(messages.unsaved_state(self.step, refused))

    def _add_line(self, step: int, kind: str, values: Mapping[str, float]) -> None:
        line = self._log.add(step, kind, values)
        if (stopper := self._callbacks.show(line)) and "final" not in line:
            self._bookkeeping.stopped_by = (stopper, self._goal.steps)

    def _add_to_totals(self, learned: Mapping[str, float]) -> None:
        for name, value in learned.items():
            totals = self._bookkeeping.learning_totals.setdefault(name, [0.0, 0])
            totals[0] += float(value)
            totals[1] += 1

    def _log_learning(self) -> None:
        means = {name: total / count for name, (total, count) in self._bookkeeping.learning_totals.items()}
        if not all(map(math.isfinite, means.values())):
            self._experiment.require_finite({"policy": self._agent.policy.variables})
        now = time.monotonic()
        speed = (self.step - self._last_log.step) / (now - self._last_log.time)
        self._add_line(self.step, "train", means | {"time_steps_per_second": round(speed, 1)})
        self._bookkeeping.learning_totals, self._last_log = {}, _Mark(now, self.step)

    def _evaluate(self) -> None:
        seed = seeds.derive(self._experiment.run.seed, "evaluation", self.step)
        if not self._bookkeeping.evaluation_due:
            say(f"Scoring the final policy in {counted(self._experiment.evaluation.episodes, 'episode')}.")
        before = _digests(self._agent.policy)
        episodes = self._evaluator.play(
            seed, self._envs.statistics(), should_stop=lambda: self._stop.reason or self._lock.is_lost
        )
        if changed := [name for name, digest in _digests(self._agent.policy).items() if before.get(name) != digest]:
            raise UsageError(
                f"Evaluation changed policy.{changed[0]}, and so would change training. A policy must change nothing "
                "when it is called: run batch normalization and the like in inference mode there."
            )
        self._envs.evaluated_at = self.step
        if episodes is None:
            return
        means = self._values.means(episodes, is_shaped=self._evaluator.shapes_rewards)
        mean, final = means["return"], {} if self._bookkeeping.evaluation_due else {"final": True}
        say(
            f"Evaluation at step {self.step:,}: return {mean:,.1f} ± {means['return_std']:,.1f} "
            f"in {len(episodes)} episodes."
        )
        self._add_line(self.step, "eval", means | final)
        self._save_policy("best", {"score": mean, **final})
        self._bookkeeping.has_final_evaluation = bool(final)
        self._bookkeeping.last_return = mean if math.isfinite(mean) and not final else None
        self._bookkeeping.evaluation_due, self._bookkeeping.is_scored, self._has_unsaved_work = False, True, True

    def _is_save_due(self) -> bool:
        seconds = self._experiment.checkpoints.every_seconds
        if seconds is None:
            return crossed(self._experiment.checkpoints.every_steps, self._last_save.step, self.step)
        return self._has_unsaved_work and self._seconds_since_save() >= seconds

    def _seconds_since_save(self) -> float:
        return time.monotonic() - self._last_save.time

    def _save_policy(self, kind: Kind, bookkeeping: dict[str, Any]) -> None:
        self._saver.save(kind, self._record_with(bookkeeping), self._experiment.policy_arrays())

    def _record_with(self, bookkeeping: dict[str, Any]) -> Record:
        # The first value of each key is kept, unless the file has since turned out to be the run's own output.
        used = USAGE.found()
        fingerprint = self._record.fingerprint | {
            key: value for key, value in used.items() if value == WRITTEN or key not in self._record.fingerprint
        }
        return dataclasses.replace(self._record, step=self.step, fingerprint=fingerprint, bookkeeping=bookkeeping)


def _digests(policy: Policy) -> dict[str, str]:
    return {name: digest_of(weight) for name, weight in weights_of(policy).items()}
