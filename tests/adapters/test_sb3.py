"""`runner.learn` ends on the weights of a plain `learn()`, however it was stopped."""

import csv
import shutil
import signal

import numpy as np
import pytest

from tests.support.harness import TOYS, contents, latest, metrics, needs
from tests.support.own_loops import kill, proofs, signal_at, weights

pytestmark = needs("stable_baselines3", "sb3_contrib")
SCRIPT = TOYS / "sb3_models.py"


def killed_twice(cli, case):
    """Returns the result of the last start."""
    expected = weights(cli(SCRIPT, case, "plain"))
    kill(cli, 100, SCRIPT, case)
    assert 0 < latest(cli.cwd / "run").record.step < 100
    kill(cli, 270, SCRIPT, case)
    result = cli(SCRIPT, case)
    assert weights(result) == expected
    assert set(proofs(cli.cwd / "run")) == {"verified"}
    return result


def rows(file):
    lines = [line for line in file.read_text().splitlines() if not line.startswith("#")]
    timeless = ("t", "time/fps", "time/time_elapsed")
    return [{key: value for key, value in row.items() if key not in timeless} for row in csv.DictReader(lines)]


@pytest.mark.parametrize(
    "case", ["ppo", "a2c_gsde", "dqn", "sac_gsde", "td3_noise", "ddpg", "her", "recurrent", "maskable", "tqc", "lander"]
)
def test_it_ends_on_the_plain_weights(cli, case):
    killed_twice(cli, case)


def test_logs_and_evaluations_neither_lose_nor_repeat_rows(cli):
    result = killed_twice(cli, "logged")
    again = cli(SCRIPT, "logged")
    assert "is finished" in again.err and weights(again) == weights(result)
    run, plain = cli.cwd / "run", cli.cwd / "plain"
    for name in ("train.monitor.csv", "progress.csv"):
        assert len(rows(plain / name)) > 5 and rows(run / name) == rows(plain / name)
    assert np.array_equal(*(np.load(each / "evaluations.npz")["results"] for each in (run, plain)))
    assert [line["return"] for line in metrics(run, "episode")] == [
        float(row["r"]) for row in rows(plain / "train.monitor.csv")
    ]
    assert "eval/mean_reward" in metrics(run, "train")[-1]


def test_a_subclass_on_workers_that_keep_logs(cli):
    killed_twice(cli, "subclass")
    cli(SCRIPT, "subclass")
    assert rows(cli.cwd / "run/1.monitor.csv") == rows(cli.cwd / "plain/1.monitor.csv") != []


def test_tensorboard_gets_one_curve(cli):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    def points(folder):
        events = (
            event for file in sorted(folder.glob("PPO_*/events*")) for event in LegacyEventFileLoader(str(file)).Load()
        )
        return sorted(
            (event.step, each.simple_value)
            for event in events
            for each in event.summary.value
            if each.tag == "train/loss"
        )

    killed_twice(cli, "curves")
    assert points(cli.cwd / "run") == points(cli.cwd / "plain") != []
    assert len(list(cli.cwd.glob("run/PPO_*"))) == 1


def _marks_often():
    from runner.adapters import journal

    journal._STEPS_BETWEEN_MARKS = 50
    journal.Journal._replay = _noting(journal.Journal._replay)


def _noting(replay):
    def noting(journal, start, end):
        print("replays from", start.steps, "of", end.steps, result := replay(journal, start, end))
        return result

    return noting


def test_atari_is_replayed_only_from_a_recent_game(cli):
    expected = weights(cli(SCRIPT, "atari", "plain", "steps=800"))
    cli(SCRIPT, "atari", "steps=800", inject=_marks_often_and_a_stop, expect=75)
    result = cli(SCRIPT, "atari", "steps=800", inject=_marks_often)
    (replay,) = [line.split() for line in result.out.splitlines() if line.startswith("replays")]
    assert int(replay[2]) > 0 and replay[-1] == "True"
    assert weights(result) == expected and proofs(cli.cwd / "run") == ["verified"]


def _marks_often_and_a_stop():
    _marks_often()
    signal_at(700, signal.SIGTERM)()


def test_a_model_that_was_never_seeded_goes_on_as_it_would_have(cli):
    result = cli(SCRIPT, "unseeded", "checkpoint_every=200")
    for kept in (2, 1):
        for path in sorted((cli.cwd / "run/checkpoints").glob("step-*"))[kept:]:
            shutil.rmtree(path)
        assert weights(cli(SCRIPT, "unseeded", "checkpoint_every=1000")) == weights(result)


def test_another_hyperparameter_is_refused_until_it_is_accepted(cli):
    kill(cli, 100, SCRIPT, "ppo")
    before, changed = contents(cli.cwd / "run"), "settings={'gamma': 0.5}"
    message = cli(SCRIPT, "ppo", changed, expect=3).err
    assert "config.gamma" in message and "saved 0.99, here 0.5" in message and contents(cli.cwd / "run") == before
    accept = message.partition("pass ")[2].partition("\n")[0]
    cli(SCRIPT, "ppo", changed, accept)
    assert latest(cli.cwd / "run").record.fingerprint["config.gamma"] == 0.5
    assert cli("status", "run", "--json").json[0]["inexact_from"] == 64


def test_a_finished_run_trains_on_and_gives_its_weights_after_a_prune(cli):
    cli(SCRIPT, "a2c_gsde", "steps=160")
    assert "total_timesteps" in cli(SCRIPT, "a2c_gsde", expect=3).err
    expected = weights(cli(SCRIPT, "a2c_gsde", "accept='total_timesteps'"))
    assert expected == weights(cli(SCRIPT, "a2c_gsde", "plain"))
    cli("prune", "run")
    assert weights(cli(SCRIPT, "a2c_gsde")) == expected
