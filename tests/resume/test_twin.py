"""The central test: a run that was stopped and resumed equals one that never stopped."""

import signal

import pytest

from tests.support.harness import (
    TOYS,
    assert_twins,
    bind,
    latest,
    logged_step,
    metrics,
    rewound_twin_test,
    thorough,
    twin_test,
)
from tests.support.small_runs import small

# Each agent, on screens or vectors, with one environment or several. DQN on vectors is in the next test.
ON_SCREENS = [("qr_dqn", 1), thorough("rainbow", 2)]
ON_VECTORS = [thorough("classic/c51", 4), thorough("classic/rainbow", 1)]


@pytest.mark.parametrize(("config", "envs"), ON_SCREENS + ON_VECTORS)
def test_resumed_run_equals_its_twin(cli, config, envs):
    # Before learning, within the first n-step window; then in mid-round, after the replay has wrapped.
    _, stopped = twin_test(cli, small(config, envs), stops=(envs + 1, 331), steps=480)

    state = latest(stopped).read_state()
    assert state["agent"]["replay"]["rows"]["oldest"] > 200
    assert state["agent"]["round"]["result"] is not None
    assert any(journal["anchors"] > 1 and len(journal["actions"]) for journal in state["envs"])
    assert metrics(stopped, "eval") and metrics(stopped, "episode") and metrics(stopped, "train")[-1]["loss"] > 0


@pytest.mark.parametrize(("config", "envs"), [thorough("rainbow", 2), ("classic/dqn", 1)])
def test_sigkill_and_the_checkpoint_interval_change_nothing(cli, config, envs):
    flags = [*small(config, envs), "--steps", 900]
    cli(*flags, "--base_dir", "straight")
    for step, interval in ((150, 17), (500, "0.05s")):
        process = cli.start(*flags, "--base_dir", "killed", "--checkpoint_every", interval)
        process.until(lambda step=step: logged_step(cli.cwd / "killed") > step)
        assert process.kill().status == -signal.SIGKILL
    assert latest(cli.cwd / "killed").record.step > 0
    cli("--base_dir", "killed", "--checkpoint_every", 400)
    assert_twins(cli.cwd / "straight", cli.cwd / "killed")


def test_nested_observations_and_masks(cli):
    flags = [*small("classic/rainbow", 2), "--env", "toy_envs:Maze-v0", *bind("Torso.convolutions=((4,8,4),)")]
    # The environment asserts that every move, in training and in evaluation, is legal.
    rewound_twin_test(cli, flags + bind("Environment.frame_stack=2", "Rainbow.epsilon_eval=0.5"), stop=302, steps=400)


def test_discrete_observations(cli):
    rewound_twin_test(cli, [*small("classic/dqn", 1), "--env", "FrozenLake-v1"], stop=127, steps=200)


def test_evaluation_leaves_training_alone(cli, twin):
    cli("--gin", TOYS / "toy.gin", "--base_dir", "evaluated", *bind("Evaluation.every=150"))
    assert len(metrics(cli.cwd / "evaluated", "eval")) == 4
    assert [line for line in metrics(cli.cwd / "evaluated") if line["kind"] != "eval"] == metrics(twin)
    assert latest(cli.cwd / "evaluated").manifest.digest == latest(twin).manifest.digest


def test_another_seed_gives_another_run(cli, twin):
    cli("--gin", TOYS / "toy.gin", "--base_dir", "other", "--seed", 1)
    assert latest(cli.cwd / "other").manifest.digest != latest(twin).manifest.digest
    assert metrics(cli.cwd / "other") != metrics(twin)


def test_continuous_actions_in_a_world_with_hidden_state(cli):
    twin_test(cli, ["--gin", TOYS / "walker.gin"], stops=(75, 333), steps=500)


@pytest.mark.thorough
def test_without_the_pipeline(cli):
    rewound_twin_test(cli, [*small("classic/rainbow", 1), *bind("Rainbow.pipelined=False")], stop=127, steps=200)
