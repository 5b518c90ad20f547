"""Whatever happens to a run, it ends on the unbroken run's digest, or is refused by the name of the change."""

import os
import shutil

import numpy as np
import pytest

from runner.storage.checkpoint import catalog
from tests.support import faults
from tests.support.harness import TOYS, assert_twins, contents, latest, logged_step, thorough

STEPS = 1500
ENVIRONMENT = """
import gymnasium, own_envs
PRIZE = 1

class Prizes(own_envs.Days):
    def __init__(self):
        super().__init__()
        self.prizes = open("prizes.txt").read()

gymnasium.register("Prizes-v0", Prizes)
"""
EDITS = [
    ("prizes.py", "PRIZE = 1", "PRIZE = 22", "source.prizes"),
    ("prizes.txt", "1", "22", "data.prizes.txt"),
    ("mine.gin", "0.001", "0.002", "config.Toy.learning_rate"),
]


class Story:
    def __init__(self, cli, rng):
        self.cli, self.rng, self.run, self.steps, self.is_damaged = cli, rng, cli.cwd / "run", 0, False

    def flags(self, steps):
        return ("--gin", "mine.gin", "--base_dir", self.run, "--steps", steps, "--strict")

    def train(self):
        self.steps = min(max(self.steps, logged_step(self.run)) + self.rng.integers(110, 200), STEPS)
        self.cli(*self.flags(self.steps))
        self.is_damaged = bool(latest(self.run).damage())  # A finished run is not written again.

    def kill(self):
        mark = min(logged_step(self.run) + self.rng.integers(1, 150), STEPS - 200)
        self.cli.start(*self.flags(STEPS)).until(lambda: logged_step(self.run) > mark, pause=0.001).kill()

    def damage(self):
        if not self.is_damaged:  # Two bad chunks at once are more than parity can repair.
            files = sorted(path for entry in catalog.entries(self.run, "step") for path in entry.path.iterdir())
            self.rng.choice([faults.flip_bit, faults.truncate, os.unlink])(self.rng.choice(files))
            self.is_damaged = True

    def copy(self):
        old, self.run = self.run, shutil.copytree(self.run, self.run.with_name(f"{self.run.name}-copy"))
        shutil.rmtree(old)

    def edit(self):
        name, old, new, key = EDITS[self.rng.integers(len(EDITS))]
        text, before = (self.cli.cwd / name).read_text(), contents(self.run / "checkpoints")
        (self.cli.cwd / name).write_text(text.replace(old, new))
        assert key in self.cli(*self.flags(STEPS), expect=3).err and contents(self.run / "checkpoints") == before
        (self.cli.cwd / name).write_text(text)


@pytest.mark.parametrize("seed", [0, 1, *map(thorough, range(2, 6))])
def test_any_sequence_of_events(cli, seed):
    (cli.cwd / "prizes.py").write_text(ENVIRONMENT)
    (cli.cwd / "prizes.txt").write_text("1")
    config = f"include '{TOYS}/toy.gin'\nToy.learning_rate = 0.001\nEnvironment.id = 'prizes:Prizes-v0'\n"
    (cli.cwd / "mine.gin").write_text(config + "Environment.reseed_after_steps = None\n")
    cli("--gin", "mine.gin", "--base_dir", "straight", "--steps", STEPS)

    story = Story(cli, np.random.default_rng(seed))
    story.train()
    for event in story.rng.permutation(["train", "kill", "damage", "copy", "edit"] * 2):
        getattr(story, event)()
    cli(*story.flags(STEPS))
    assert_twins(cli.cwd / "straight", story.run)
