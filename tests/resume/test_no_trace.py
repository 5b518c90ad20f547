"""Probes and evaluations leave nothing behind that training could see, and spoil none of its files."""

import pytest

from tests.support import own_code
from tests.support.harness import bind, latest, metrics, thorough
from tests.support.own_code import MINE, assert_resumes_exactly

EVALUATED = bind("Evaluation.every=100", "Evaluation.episodes=2")
# Each pays the number of steps that all copies of the environment have taken.
SHARED = {
    "the class": {"in_env_class": "steps = 0", "step": "World.steps += 1\nreward += World.steps"},
    "a list": {"top": "seen = []", "step": "seen.append(action)\nreward += len(seen)"},
    "an array": {"top": "visits = np.zeros(2)", "step": "visits[action] += 1\nreward += visits.sum()"},
}
LOGGED = {
    "top": """\
def note(line):
    with open('appended.txt', 'a') as file:
        print(line, file=file)
    assert open('appended.txt').read()""",
    "build_env": "self.log = open('kept-open.txt', 'w', buffering=1)",
    "step": """\
if self.t % 10 == 0:
    note(self.t), print(self.t, file=self.log)
    with open('level.txt', 'w') as file:
        print(self.t, file=file)
    assert int(subprocess.check_output(['cat', 'level.txt'])) == self.t""",
}


def returns(run):
    return [line["return"] for line in metrics(run, "episode")]


def numbers_in(cli, name):
    return list(map(int, (cli.cwd / name).read_text().split()))


def test_shared_state_moves_as_in_a_plain_loop(cli):
    own_code.write(cli, *SHARED.values())
    assert_resumes_exactly(cli, *EVALUATED)
    in_a_plain_loop = [sum(1 + 3 * step for step in range(start + 1, start + 51)) for start in range(0, 400, 50)]
    assert returns(cli.cwd / "run") == in_a_plain_loop


def test_what_is_set_up_on_first_use_is_set_up_once(cli):
    once = "global ready\nif not ready:\n    os.mkdir(f'engine-{os.getpid()}')\n    ready = True"
    own_code.write(cli, SHARED["the class"], top="ready = False", build_env=once)
    cli(*MINE, "--steps", 100, *EVALUATED)
    assert returns(cli.cwd / "run")[0] == sum(range(2, 52))


def test_a_held_out_task_and_a_policy_with_dice_of_its_own_change_nothing(cli):
    dice = {"build": "self.policy.rng = self.rng", "decide": "action = self.rng.integers(2, size=len(mask))"}
    own_code.write(cli, dice, in_env_class="resets = 0", reset="World.resets += 1", step="reward += World.resets")
    cli("--gin", "mine.gin", "--base_dir", "alone")
    cli(*MINE, *EVALUATED, *bind("Evaluation.kwargs={}", "Checkpoints.every=70"))
    assert returns(cli.cwd / "run") == returns(cli.cwd / "alone")
    assert latest(cli.cwd / "run").manifest.digest == latest(cli.cwd / "alone").manifest.digest


@pytest.mark.thorough
def test_what_cannot_be_put_back_sends_evaluations_to_workers(cli):
    own_code.write(cli, top="tickets = itertools.count()", step="reward += next(tickets)")
    cli("--gin", "mine.gin", "--base_dir", "alone", "--steps", 200)
    assert "share mine.tickets" in cli(*MINE, "--steps", 200, *EVALUATED).err
    assert returns(cli.cwd / "run") == returns(cli.cwd / "alone")


def test_an_evaluation_that_changes_such_a_thing_unforeseen_ends_the_run(cli):
    own_code.write(cli, top="tickets = itertools.count()", step="reward += next(tickets) if self.t == 50 else 0")
    assert "An evaluation changed mine.tickets" in cli(*MINE, *EVALUATED, expect=2).err


@pytest.mark.parametrize("in_workers", [False, thorough(True)])
def test_an_environments_files_are_those_of_training(cli, in_workers):
    def assert_as_in_a_plain_loop():
        assert numbers_in(cli, "kept-open.txt") == numbers_in(cli, "appended.txt") == list(range(10, 201, 10))
        assert numbers_in(cli, "level.txt") == [200]
        assert not [*cli.cwd.glob("*.kept"), *cli.cwd.glob("*.before-*")]

    own_code.write(cli, LOGGED)
    flags = (*MINE, "--steps", 200, *EVALUATED, *bind("Evaluation.episodes=1", f"Environment.in_workers={in_workers}"))
    cli(*flags)
    assert_as_in_a_plain_loop()
    assert numbers_in(cli, "kept-open.txt.eval") == list(range(10, 51, 10))
    cli(*flags)
    cli("eval", "run", "--allow_imports")
    assert_as_in_a_plain_loop()


def test_a_held_out_task_keeps_files_of_its_own(cli):
    both = {
        "build_env": "self.log = open('shared.txt', 'w', buffering=1)",
        "step": "print(self.t, file=self.log)",
        "top": """\
class Tested(gymnasium.Wrapper):
    def step(self, action):
        with open('test.txt', 'a') as file:
            print(1, file=file)
        return self.env.step(action)""",
    }
    own_code.write(cli, both)
    cli(*MINE, "--steps", 200, *EVALUATED, *bind("Evaluation.wrappers=[@mine.Tested]"))
    assert numbers_in(cli, "shared.txt") == list(range(1, 201)) and len(numbers_in(cli, "test.txt")) == 200


def test_a_log_that_a_resume_does_not_write_again_is_kept(cli):
    own_code.write(cli, LOGGED, in_env_class=own_code.HOOKS)
    cli(*MINE, "--steps", 100)
    cli(*MINE, "--steps", 2000)
    assert numbers_in(cli, "kept-open.txt.before-step-100") == list(range(10, 101, 10))
