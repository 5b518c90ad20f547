"""Takes the steps of training, and notes what some of them give, as a witness."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from runner.envs.group import FEWER_ROWS, EnvGroup
from runner.envs.streams import Episodes
from runner.fingerprint.usage import USAGE
from runner.fingerprint.witness import Witness
from runner.interface.agent import Agent, Overlap, TimeStep
from runner.interface.state import Blob, as_array, raw_bytes, walk
from runner.system import nest, spared_files
from runner.training.agent import weights_of
from runner.training.experiment import Experiment
from runner.walk.checksums import checksum_of_bytes

_UPDATES = 3


class Step(NamedTuple):
    actions: np.ndarray
    closing: TimeStep | None  # The rows that end episodes.
    waiting: TimeStep  # For the next actions.
    episodes: Episodes | None  # Those that ended.
    learned: Mapping[str, float]


def take_step(agent: Agent, envs: EnvGroup, waiting: TimeStep) -> Step:
    """All of training. The loop logs, evaluates and saves between two such steps."""
    actions = agent.act(waiting)
    closing, episodes = envs.step(actions)
    waiting = envs.waiting()
    if closing is not None:
        agent.observe(closing)
    agent.observe(waiting)
    return Step(actions, closing, waiting, episodes, agent.learn())


class Player:
    """Takes the steps of an experiment, and shows each to the recorders that are not done.

    Attributes:
        step: How far the experiment has come, also beyond the end of its run.
        acted: The streams of the last step.
    """

    def __init__(self, experiment: Experiment, step: int) -> None:
        self.step = step
        self.recorders: list[Recorder] = []
        self._experiment, self._waiting = experiment, experiment.envs.waiting()
        experiment.envs.steps = step

    def record(self, length: "Length") -> "Recorder":
        self.recorders.append(Recorder(self._experiment, self.step, length))
        return self.recorders[-1]

    def drop(self, recorder: "Recorder | None") -> None:
        self.recorders = [each for each in self.recorders if each is not recorder]

    def take_step(self) -> Step:
        began = time.perf_counter() if self.recorders else 0.0
        envs, self.acted = self._experiment.envs, self._waiting.stream
        try:
            step = take_step(self._experiment.agent, envs, self._waiting)
        except (ValueError, IndexError, RuntimeError, TypeError) as error:
            if envs.is_batch and len(envs.waiting()) < envs.spec.envs:
                error.add_note(FEWER_ROWS)
            raise
        self._waiting, self.step = step.waiting, envs.steps
        if self.recorders:
            seconds = time.perf_counter() - began
            for recorder in self.recorders:
                recorder.note(step, seconds)
            self.recorders = [each for each in self.recorders if not each.is_done]
        return step

    def play(self, recorder: "Recorder") -> Witness:
        """Until the recorder is done. Nothing is logged or counted, and the user's files stay as they are."""
        self._experiment.envs.set_recording(False)
        has_files = self._experiment.has_users_code and not recorder.is_done
        if has_files and self._experiment.environment.in_workers:
            logs = set(USAGE.outputs().values())
            for simulator in self._experiment.envs.simulators:
                simulator.discard_writes(logs)
        with spared_files.discarded(USAGE.open_outputs()) if has_files else contextlib.nullcontext():
            while not recorder.is_done:
                self.take_step()
        return recorder.witness


class Length(NamedTuple):
    """When a stretch ends. Each row is one step of the environments.

    Attributes:
        least: It has this many rows, whatever they take.
        enough: With this many it ends once it has three updates and an episode's end, or at `most`.
        seconds: Or it ends after this time, in which its one longest step does not count, since that may compile.
    """

    least: int = 1
    enough: int = 0
    most: int = 0
    seconds: float = 0.0


def after_a_save(experiment: Experiment, *, has_updated: bool) -> Length:
    """The user's code may hide state that shows only now and then. During a warm-up there is no update to wait for."""
    enough = 1000 if experiment.has_users_code else 250
    return Length(1, enough, 4000 if has_updated else enough, 1.0)


class Recorder:
    """Starts from the state that the experiment is in. Give it each step until it `is_done`."""

    def __init__(self, experiment: Experiment, step: int, length: Length) -> None:
        self.witness = Witness(step, experiment.envs.spec.envs)
        self.is_done = False
        self._agent, self._length = experiment.agent, length
        self._watch = WeightsWatch(self._weights())
        self._seconds = self._longest = 0.0

    def so_far(self) -> dict[str, Any]:
        """As JSON values. It may be called from another thread."""
        return vars(dataclasses.replace(self.witness, rows=list(self.witness.rows)))

    def note(self, step: Step, seconds: float) -> None:
        witness, seen = self.witness, [each for each in (step.closing, step.waiting) if each is not None]
        actions = np.asarray(step.actions)
        row: dict[str, Any] = {
            "actions": mark_of_actions(actions),
            "observations": mark(
                array for each in seen for array in (*nest.leaves(each.observation, "").values(), each.mask)
            ),
            "rewards": mark(array for each in seen for array in (each.reward, each.terminated, each.truncated)),
        }
        if len(actions) < witness.envs:
            row["steps"] = len(actions)
        if step.learned:
            row["logged"] = {str(name): float(value) for name, value in step.learned.items()}
        rows, updates = len(witness.rows) + 1, witness.updates + bool(step.learned)
        self._seconds, self._longest = self._seconds + seconds, max(self._longest, seconds)
        episodes = witness.episodes + (len(step.episodes.copy) if step.episodes else 0)
        is_last = self._is_last(rows, updates, episodes)
        is_whole = is_last or rows == self._length.least > 1
        # An agent may learn without logging, so the weights are also looked at after 1, 2, 4, ... rows.
        if is_whole or rows.bit_count() == 1 or (step.learned and updates <= _UPDATES):
            row |= self._watch.look(self._weights())
            updates = max(updates, int(row["moved"] > 0))
        if is_whole:
            blobs = [leaf for _, leaf in walk(self._agent.get_state()) if isinstance(leaf, Blob)]
            row["stored"] = mark(
                each for blob in blobs[-2:] for _, each in sorted(blob.arrays.items()) if each.dtype.kind == "f"
            )
        witness.rows.append(row)
        witness.updates, witness.episodes, self.is_done = updates, episodes, is_last

    def _is_last(self, rows: int, updates: int, episodes: int) -> bool:
        least, enough, most, seconds = self._length
        is_covered = rows >= most or (rows >= enough and updates >= _UPDATES and episodes > 0)
        return rows >= least and (is_covered or self._seconds - self._longest >= seconds)

    def _weights(self) -> dict[str, np.ndarray]:
        Overlap.wait_for_all()
        return {name: as_array(each) for name, each in weights_of(self._agent.policy).items()}


class WeightsWatch:
    """Tells a witness what some weights are, and how far they have moved from these."""

    def __init__(self, weights: Mapping[str, np.ndarray]) -> None:
        self._first_weights = {name: array.copy() for name, array in weights.items()}

    def look(self, weights: Mapping[str, np.ndarray]) -> dict[str, Any]:
        squares = 0.0
        with np.errstate(all="ignore"):
            for name, array in weights.items():
                if (first := self._first_weights.get(name)) is not None and first.shape == array.shape:
                    change = np.subtract(array, first, dtype=np.float32, casting="unsafe").ravel()
                    square = float(change @ change)
                    squares += square if math.isfinite(square) else 0.0  # A mask may hold infinities.
        return {
            "weights": {
                name: checksum_of_bytes(np.frombuffer(raw_bytes(array), np.uint8)) for name, array in weights.items()
            },
            "moved": squares**0.5,
        }


def mark_of_actions(actions: np.ndarray) -> list[Any]:
    return mark([actions]) if actions.dtype.kind == "f" else [mark([actions.astype(np.int64)])[0], None]


def mark(arrays: Iterable[np.ndarray]) -> list[Any]:
    checksum, total = 0, 0.0
    for array in arrays:
        checksum = crc32(raw_bytes(array), checksum)
        # No term is negative, so nothing cancels, and yet a sign counts.
        values = array.ravel().tolist() if array.size <= 64 else None
        if values is not None:
            total += sum(each if each > 0 else each / -2 for each in values)
        elif array.dtype.kind in "fi":
            total += float(np.maximum(array, array / -2).sum(dtype=float))
        else:
            total += float(array.sum(dtype=np.uint64))
    return [checksum, total]
