"""Whatever happens to a run, it ends on the unbroken run's digest, or is refused by the name of the change."""

import os
import shutil

import numpy as np
import pytest

from runner.storage.saved_run import SavedRun
from tests.support import faults, own_code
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
            files = sorted(path for entry in SavedRun(self.run).entries("step") for path in entry.path.iterdir())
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


@pytest.mark.parametrize("seed", [0, 1, *map(thorough, range(2, 4))])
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


def pick(rng, choices):
    return list(choices.items())[rng.integers(len(choices))]


@pytest.mark.in_full
@pytest.mark.parametrize("seed", [*range(4), *map(thorough, range(4, 8))])
def test_any_place_for_state_and_any_way_to_read_data(cli, seed):
    rng = np.random.default_rng(seed)
    is_plain, changes_data = seed % 2 == 0, seed % 4 == 2 or rng.random() < 0.2
    places = [pick(rng, own_code.PLAIN_PLACES)[1], pick(rng, own_code.PLAIN_PLACES_OF_ENVS)[1]]
    if not is_plain:
        places.append(pick(rng, own_code.HIDDEN_PLACES | own_code.UNSAVABLE_PLACES)[1])
    put, read = pick(rng, own_code.READERS)[1]
    own_code.write(cli, pick(rng, own_code.HOLDERS)[1](read), *places)
    variables = put(cli.cwd, np.array([1.0, 1.0]))
    flags = ("--gin", "mine.gin", "--steps", STEPS, "--strict", "--checkpoint_every", rng.integers(160, 400))
    run = cli.cwd / "run"
    cli(*flags, "--base_dir", "straight", env=variables)

    if rng.random() < 0.5:
        cli(*flags, "--base_dir", run, "--steps", rng.integers(1, 1000), env=variables)
    else:
        process = cli.start(*flags, "--base_dir", run, env=variables)
        process.until(lambda: len(SavedRun(run).entries("step")) > 1, pause=0.001).kill()
    is_finished = latest(run).record.step == STEPS
    if changes_data:
        variables = put(cli.cwd, np.array([1.0, 2.0]))
    before = contents(run)
    allowed = (0, 3) if is_finished else 3 if changes_data else 0 if is_plain else (0, 3)
    if cli(*flags, "--base_dir", run, env=variables, expect=allowed).status:
        assert contents(run) == before
    else:
        assert_twins(cli.cwd / "straight", run)
