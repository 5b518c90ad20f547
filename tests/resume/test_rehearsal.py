"""A run with the user's code tries a resume by itself, early."""

import signal

import pytest

from tests.support import own_code
from tests.support.harness import assert_twins, bind, latest, logged_step
from tests.support.own_code import MINE, write
from tests.support.small_runs import RANDOM

pytestmark = pytest.mark.in_full
LONG = (*MINE, "--steps", 5000)


def test_it_is_held_once_and_changes_neither_the_run_nor_the_users_log(cli):
    build = "__import__('shutil').rmtree('logs', True)\nos.mkdir('logs')\n"
    build += "self.log, self.began = open('logs/log.txt', 'w'), time.time()"
    write(cli, build=build, act="print(1, file=self.log)", learn="logged['time_now'] = time.time()")
    assert "Rehearsed: stopped at step 2,000 and resumed in a fresh process" in cli(*LONG).err
    assert (cli.cwd / "logs" / "log.txt").read_text() == "1\n" * 5000
    noted = latest(cli.cwd / "run").record.bookkeeping
    assert (noted["varying"], noted["unrepeatable"]) == (["began"], ["time_now"])
    assert "ehearse" not in cli(*MINE, "--steps", 9000).err
    for steps in range(1800, 9001, 1800):  # Each too short for one.
        assert "ehearse" not in cli(*MINE, "--base_dir", "never", "--steps", steps).err
    assert_twins(cli.cwd / "run", cli.cwd / "never")


@pytest.mark.parametrize(
    ("lines", "key", "cause"),
    [
        (own_code.HIDDEN_PLACES["the actions"], "witness", "step 2,001 differs first in the actions"),
        (own_code.UNSAVABLE_PLACES["loop"], "unsaved.loop", "a Python generator cannot be saved"),
        ({"in_class": "def set_state(self, state): state['gone']"}, "witness", "KeyError: 'gone' (mine.py, line"),
        ({"step": "reward += self.t > 99 and random.SystemRandom().random()"}, "env.replay", "other observations"),
    ],
)
def test_a_failure_stops_the_run_with_its_cause(cli, lines, key, cause):
    write(cli, lines)
    message = cli(*MINE, "--steps", 10**9, expect=3).err
    assert "a resume at step 2,000 would not be exact" in message and cause in message and f"--accept {key}" in message
    assert "as you accepted" in cli(*LONG, "--fresh", "--accept", key).err


@pytest.mark.thorough
def test_a_slow_run_has_one_after_fewer_steps(cli):
    write(cli, build="self.n = 0", act="self.n += 1\ntime.sleep(5 * (self.n == 60))")
    assert "Rehearsed: stopped at step" in cli(*MINE, "--steps", 1500).err


def test_one_that_cannot_be_held_stops_nothing(cli):
    flags = ("--env", "own_envs:OnePerMachine-v0", *bind("Environment.kwargs=None"))
    write(cli)
    assert "could not be rehearsed: building it again failed" in cli(*LONG, *flags).err


def test_a_signal_does_not_wait_for_it(cli):
    write(cli, top="if os.path.exists('run/metrics.jsonl'):\n    os.system('touch second')\n    time.sleep(999)")
    process = cli.start(*MINE, "--steps", 10**9).until((cli.cwd / "second").exists)
    process.send(signal.SIGTERM)
    process.wait(75)
    assert latest(cli.cwd / "run").record.step == logged_step(cli.cwd / "run") == 3000


def test_shipped_agents_on_known_environments_have_none(cli):
    assert "ehearse" not in cli(*RANDOM, *bind("DQN.warmup_steps=1900"), "--steps", 3500, "--base_dir", "run").err
    assert latest(cli.cwd / "run").record.bookkeeping["rehearsed"] is None
