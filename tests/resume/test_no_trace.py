"""Probes and evaluations leave nothing behind that training could see, and spoil none of its files."""

import subprocess
import sys

import pytest

from tests.support import own_code
from tests.support.harness import bind, contents, latest, metrics, thorough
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
import shutil
imported = open('imported.txt', 'w', buffering=1)

def note(line, name):
    with open(name, 'a') as file:
        print(line, file=file)
    assert open(name).read()""",
    "build": "self.log, self.t = open('of-the-agent.txt', 'w', buffering=1), 0",
    "act": "self.t += 1\nfor log in (self.log, imported) * (self.t % 10 == 0):\n    print(self.t, file=log)",
    "build_env": """\
self.log, self.seen = open('kept-open.txt', 'w', buffering=1), []
self.more = open('open-to-append.txt', 'a', buffering=1)
if os.path.exists('cleared.txt'):
    os.remove('cleared.txt')
shutil.rmtree('logs', ignore_errors=True), os.mkdir('logs')
open('with-header.txt', 'w').close()
with open('level.txt', 'w') as file:
    print(0, file=file)""",
    "step": """\
assert self.t % 10 != 1 or int(subprocess.check_output(['cat', 'level.txt'])) == self.t - 1
if self.t % 10 == 0:
    print(self.t, file=self.log), print(self.t, file=self.more), self.seen.append(self.t)
    for name in ('appended.txt', 'cleared.txt', 'with-header.txt', 'logs/inner.txt'):
        note(self.t, name)
    np.savetxt('tmp.txt', self.seen, '%d'), os.replace('tmp.txt', 'replaced.txt')
    with open('level.txt', 'w') as file:
        print(self.t, file=file)""",
}
LOGS = ("kept-open", "open-to-append", "appended", "cleared", "with-header", "logs/inner", "replaced")


def returns(run):
    return [line["return"] for line in metrics(run, "episode")]


def numbers_in(cli, name):
    return list(map(int, (cli.cwd / name).read_text().split()))


def test_shared_state_moves_as_in_a_plain_loop(cli):
    own_code.write(cli, *SHARED.values())
    assert_resumes_exactly(cli, *EVALUATED)
    in_a_plain_loop = [sum(1 + 3 * step for step in range(start + 1, start + 51)) for start in range(0, 400, 50)]
    assert returns(cli.cwd / "run") == in_a_plain_loop


def test_eval_starts_from_the_shared_numbers_that_training_had(cli):
    own_code.write(cli, SHARED["the class"], SHARED["an array"])
    cli(*MINE, "--steps", 100, *EVALUATED)
    expected = metrics(cli.cwd / "run", "eval")[-1]["return"]
    assert cli("eval", "run", "--allow_imports", "--json").json["mean"] == expected > 10_000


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
def test_the_users_files_are_those_of_training(cli, in_workers):
    def assert_as_in_a_plain_loop(steps, *others):
        for name in (*LOGS, *others):
            assert numbers_in(cli, f"{name}.txt") == list(range(10, steps + 1, 10)), name
        assert numbers_in(cli, "level.txt") == [steps]
        assert not [*cli.cwd.rglob("*.kept-*"), *cli.cwd.rglob("*.new-*")]

    own_code.write(cli, LOGGED)
    flags = (*MINE, "--steps", 200, *EVALUATED, *bind("Evaluation.episodes=1", f"Environment.in_workers={in_workers}"))
    others = ("of-the-agent", *(() if in_workers else ("imported",)))
    cli(*flags)
    assert_as_in_a_plain_loop(200, *others)
    assert numbers_in(cli, "kept-open.txt.eval") == list(range(10, 51, 10))
    cli(*flags)
    cli("eval", "run", "--allow_imports")
    assert_as_in_a_plain_loop(200, *others)
    cli(*flags, "--steps", 300)
    assert_as_in_a_plain_loop(300)
    assert numbers_in(cli, "of-the-agent.txt.before-step-200") == list(range(10, 201, 10))


@pytest.mark.thorough
def test_no_other_use_of_a_run_touches_them(cli):
    own_code.write(cli, LOGGED | {"step": LOGGED["step"].partition("\n")[2]})
    cli(*MINE, "--steps", 100)
    before = contents(cli.cwd)
    cli("check", "--gin", "mine.gin", "--steps", 40)
    cli("diff", "run", "--allow_imports")
    cli(*MINE, "--dry_run")
    code = "import runner; env = runner.make_env('run', allow_imports=True); env.reset(); env.step(0); env.close()"
    subprocess.run([sys.executable, "-B", "-c", code], cwd=cli.cwd, check=True)
    assert before.items() <= contents(cli.cwd).items()


def test_a_file_that_is_written_on_closing_tells_of_the_run_alone(cli):
    own_code.write(cli, in_env_class="def close(self): np.savetxt('steps.txt', [self.t], '%d')")
    for _ in range(2):
        cli(*MINE, "--steps", 100, *EVALUATED)
        assert numbers_in(cli, "steps.txt") == [100]


def test_temporary_files_are_really_deleted(cli):
    build = "self.tmp = tempfile.mkdtemp(dir='.')\nopen('running.pid', 'x'), open(f'{self.tmp}/a', 'w')"
    close = "def close(self): shutil.rmtree(self.tmp), os.remove('running.pid')"
    own_code.write(cli, top="import shutil, tempfile", build_env=build, in_env_class=close)
    cli(*MINE, "--steps", 10)
    assert not [*cli.cwd.glob("tmp*"), *cli.cwd.glob("running*")]
    assert latest(cli.cwd / "run").record.step == 10


def test_a_file_that_a_kill_left_aside_comes_back(cli):
    own_code.write(cli, build_env="open('log.txt', 'w').close()")
    (cli.cwd / "log.txt.kept-99999999-000000").write_text("7")
    cli(*MINE, "--dry_run")
    assert numbers_in(cli, "log.txt") == [7]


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


@pytest.mark.in_full
def test_neither_a_replay_nor_a_witness_appends_to_an_open_log(cli):
    own_code.write(cli, build_env="self.log = open('log.txt', 'a', buffering=1)", step="print(self.t, file=self.log)")
    for steps in (60, 130):
        cli(*MINE, "--steps", steps)
    assert numbers_in(cli, "log.txt") == list(range(1, 131))
