"""Checks that DQN, C51 and compact Rainbow learn what Dopamine's agents learn from the same play of Breakout.

Dopamine goes first. Our side gets its actions and the steps that it drew for each batch. Emulator, frames, replay,
priorities, loss and optimizer are each side's own. Rounding errors grow fast in training, so our side takes over
Dopamine's weights every few updates, and the two are compared by how their weights moved in that stretch.

Dopamine is no dependency, so install it apart:

    .venv/bin/pip install --target ../dopamine --no-deps dopamine-rl==4.1.2 tf-keras==2.22.0 opencv-python-headless
    PYTHONPATH=../dopamine scripts/python scripts/check_dopamine.py
"""

import argparse
import contextlib
import importlib.util
import math
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from runner.config.reading import read_config
from runner.envs.group import EnvGroup
from runner.training.experiment import Experiment
from scripts.support import dopamine_peer
from scripts.support.dopamine_peer import TARGET_UPDATE_EVERY, UPDATES_PER_STRETCH
from scripts.support.trials import in_own_process, output_of, run_main

CONFIGS = ("dqn_rmsprop", "c51", "rainbow_compact")
BINDINGS = ("Environment.id='Breakout'", "Atari.sticky_actions=False", "Torso.padding='SAME'")
# Most stretches agree to rounding. A lone one can be off by a percent on one processor and not on another.
MEDIAN_TOLERANCE, WORST_TOLERANCE = 0.001, 0.05


class Follower:
    """Takes one of our agents through Dopamine's updates."""

    def __init__(self, agent: Any, folder: Path) -> None:
        self._agent, self._learner, self._replay, self._folder = agent, agent._learner, agent._replay, folder
        self._updates = 0
        kernels = [each for name, each in self._learner.online.variables.items() if name.endswith("kernel")]
        our_deviations = np.array([np.std(each) for each in kernels])
        self._take_over_weights()
        self.first_kernel_ratios = our_deviations / [np.std(each) for each in kernels]
        self._learner.target.copy_from(self._learner.online)
        # TensorFlow 1 starts RMSProp's mean square at one, which holds back the first 200 updates or so.
        for name, slot in self._learner.optimizer.variables.items():
            if name.startswith("square."):
                slot.assign(np.ones(slot.shape, np.float32))
        self.errors: list[float] = []

    def play(self, envs: EnvGroup, led: Mapping[str, np.ndarray]) -> Iterator[np.ndarray]:
        """Yields each step's frame."""
        batch_at = dict(zip(led["update_steps"], led["batches"], strict=True))
        row_of_step, closing_rows = np.zeros(len(led["actions"]), np.int64), 0
        envs.start()
        for step, action in enumerate(led["actions"]):
            self._agent.observe(envs.waiting())
            yield envs.waiting().observation[0, ..., -1:]
            row_of_step[step] = step + closing_rows
            if step in batch_at:
                self._update(row_of_step[batch_at[step]][None], step)
            closing, _ = envs.step(np.array([action], np.int32))
            if closing is not None:
                self._agent.observe(closing)
                closing_rows += 1

    def _update(self, rows: np.ndarray, step: int) -> None:
        """A round of `DQN.learn` with one given batch, and without the lag."""
        learner, replay, seed = self._learner, self._replay, np.zeros(2, np.int32)
        replay._sampler.draw(np.zeros(1))  # Gives the new rows their priority.
        batches = replay._transitions(rows, replay._sampler.weights(rows, step))
        result = learner.update(batches, learner.target_outputs(batches, seed), seed, learner.optimizer.learning_rate)
        replay.update_priorities(rows, result["errors"])
        self._updates += 1
        if step % TARGET_UPDATE_EVERY == 0:
            learner.target.copy_from(learner.online)
        if self._updates % UPDATES_PER_STRETCH == 0:
            start, ours = self._theirs, np.concatenate([np.ravel(each) for each in learner.online.variables.values()])
            self._take_over_weights()
            self.errors.append(float(np.linalg.norm(ours - self._theirs) / np.linalg.norm(self._theirs - start)))

    def _take_over_weights(self) -> None:
        self._theirs = rest = np.load(self._folder / f"{self._updates}.npy")
        for weight in self._learner.online.variables.values():
            values, rest = np.split(rest, [math.prod(weight.shape)])
            weight.assign(values.reshape(weight.shape))


def compare(config: str, bindings: list[str], folder: Path) -> None:
    experiment = Experiment(read_config([f"configs/{config}.gin"], [*BINDINGS, *bindings]), "cpu")
    with contextlib.closing(experiment.envs) as envs:
        output_of(sys.executable, dopamine_peer.__file__, config, folder)
        led, follower = dict(np.load(folder / "play.npz")), Follower(experiment.agent, folder)
        frames = zip(follower.play(envs, led), led["frames"], strict=True)
        unequal = sum(not np.array_equal(ours, theirs) for ours, theirs in frames)
    median, worst = np.median(follower.errors), np.max(follower.errors)
    print(
        f"{config}: {unequal} of {len(led['frames']):,} frames differ. Over {len(follower.errors)} stretches of "
        f"{UPDATES_PER_STRETCH} updates, the weights' move is off by {median:.3%} at the median, {worst:.3%} at worst. "
        f"Our first kernels are {follower.first_kernel_ratios.min():.2f} to {follower.first_kernel_ratios.max():.2f} "
        "times as wide as theirs.",
        flush=True,
    )
    if unequal or not (median < MEDIAN_TOLERANCE and worst < WORST_TOLERANCE):
        sys.exit(f"{config} does not follow Dopamine.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--config", choices=CONFIGS, help="check only this one")
    parser.add_argument("--gin_bindings", action="append", default=[], help="for our side, to see the check fail")
    arguments = parser.parse_args()
    if not all(map(importlib.util.find_spec, ("dopamine", "tf_keras", "cv2"))):
        sys.exit("This needs Dopamine on PYTHONPATH. --help says how to install it.")
    for config in [arguments.config] if arguments.config else CONFIGS:
        with tempfile.TemporaryDirectory() as folder:
            in_own_process("spawn", compare, config, arguments.gin_bindings, Path(folder))


if __name__ == "__main__":
    run_main(main)
