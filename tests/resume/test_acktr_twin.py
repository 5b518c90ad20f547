"""ACKTR through the command line: the twin test for each kind of policy, and what users do with a run."""

import math

import pytest

from tests.support.harness import bind, latest, metrics, rewound_twin_test, thorough
from tests.support.small_runs import SMALL, SMALL_ACKTR

SHORT_EPISODES = bind("Environment.max_episode_steps=13")

TASKS = {
    "mlp-discrete": ("classic/acktr", "CartPole-v1"),
    "mlp-continuous": ("continuous/acktr", "Pendulum-v1"),
    "cnn-discrete": ("acktr_lstm", "BreakoutNoFrameskip-v4"),
    "cnn-continuous": ("continuous/acktr", "acktr_envs:Dimmer-v0"),
}
# Each kind of input and of action, with a memory and without. test_acktr.py has every kind of policy, in one process.
KINDS = [thorough("cnn-discrete", "layer_norm_lstm"), ("cnn-continuous", None)]
KINDS += [thorough("mlp-discrete", None), thorough("mlp-continuous", "lstm")]


@pytest.mark.parametrize(("task", "memory"), KINDS)
def test_resumed_run_equals_its_twin(cli, task, memory):
    config, env = TASKS[task]
    flags = ["--gin", f"configs/{config}.gin", "--env", env, *SMALL, *SMALL_ACKTR, *SHORT_EPISODES]
    flags += bind(f"ActorCritic.memory={memory!r}")
    if task == "cnn-continuous":
        flags += bind("Evaluation.every=100", "Evaluation.episodes=2")
    # Two steps into the eighth rollout, between the decompositions at updates 5 and 10.
    stopped = rewound_twin_test(cli, flags, stop=74, steps=126)

    state = latest(stopped).read_state()["agent"]
    assert state["optimizer"]["batches"] == 12
    assert state["rollout"]["acted"].sum() == 6
    assert bool(state["carry"]) == (memory is not None)
    assert metrics(stopped, "episode")
    assert all(math.isfinite(line["loss"]) and line["kl"] > 0 for line in metrics(stopped, "train"))


@pytest.mark.thorough
def test_a2c_resumes_and_its_weights_fork_into_acktr(cli):
    flags = ["--gin", "configs/a2c.gin", "--env", "toy_envs:Maze-v0", *SMALL]
    stopped = rewound_twin_test(cli, flags, stop=44, steps=80)
    assert "kl" not in metrics(stopped, "train")[-1]

    fork = ["fork", stopped, "--base_dir", "fork", "--weights_only", "--steps", 0, *bind("Run.agent=@ACKTR")]
    assert "Initialized" not in cli(*fork, "--allow_imports").err
    saved, forked = latest(stopped).read_policy(), latest(cli.cwd / "fork").read_policy()
    assert all((saved[name] == forked[name]).all() for name in saved)


def test_a_run_may_not_outlast_its_learning_rate(cli):
    flags = ["--gin", "configs/classic/acktr.gin", "--base_dir", "run", "--steps", 1001]
    assert "KFAC.decay_steps" in cli(*flags, *bind("KFAC.decay_steps=1000"), expect=2).err
