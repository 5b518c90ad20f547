"""Bad input: exit 2, the cause and the way out, and nothing written."""

import os
import subprocess
import sys

import pytest

from tests.support.harness import PATIENCE_SECONDS, PROJECT, TOYS, bind, contents

DQN = ["--gin", "configs/classic/dqn.gin"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--gin", "configs/rainbow.gin", "--env", "Brekout"], "Did you mean Breakout?"),
        (["--gin", "configs/rainbw.gin"], "Did you mean configs/rainbow.gin?"),
        ([*DQN, *bind("DQN.gama=0.9")], "Did you mean gamma?"),
        ([*DQN, *bind("DQM.gamma=0.9")], "Did you mean DQN?"),
        ([*DQN, *bind("DQN.learning_rate=0.1")], "Adam.learning_rate"),
        ([*DQN, *bind("Run.agent=@Rainbw")], "Did you mean Rainbow?"),
        ([*DQN, *bind("Run.agent=@DQN()")], "without ()"),
        ([*DQN, *bind("DQN.gamma='high'")], "must be a number"),
        ([*DQN, *bind("DQN.gamma=1.5")], "from 0 to 1"),
        ([*DQN, *bind("DQN.gamma=2*3")], "not valid gin"),
        ([*DQN, *bind("DQN.gamma=%GAMMA")], "%GAMMA is not defined"),
        ([*DQN, *bind("seed=3")], "Did you mean Run.seed?"),
        ([*DQN, *bind("import nowhere")], "no module nowhere"),
        ([*DQN, *bind("Replay.capacity=1e13")], "Replay.capacity = 10,000,000,000,000 needs about"),
        ([*DQN, *bind("Adam.decay_steps=500")], "Adam.decay_steps takes the learning rate to zero"),
        ([*DQN, *bind("Environment.kwargs={'colour': 1}")], "colour"),
        ([*DQN, "--env", "Pendulum-v1"], "DQN needs discrete actions"),
        ([*DQN, "--env", "nowhere:Walk-v0"], "cannot import nowhere"),
        ([*DQN, "--stpes", "5"], "Did you mean --steps?"),
        ([*DQN, "--steps", "many"], "not a whole number"),
        ([*DQN, "--seed", "0,1,2"], "Only `sweep` takes lists"),
        ([*DQN, "--checkpoint_every", "soon"], "not a duration"),
        ([*DQN, "--max_time", "90"], "90s, 10m or 3h50m"),
        ([*DQN, "--base_dir", ""], "the path is empty"),
        (["--base_dir", "nowhere"], "no run to resume"),
        (["inspct", "run"], "Did you mean inspect?"),
        ([], "--gin FILE"),
    ],
)
def test_bad_input(cli, arguments, expected):
    assert expected in cli(*arguments, expect=2).err
    assert not contents(cli.cwd)


def test_a_missing_gpu_is_an_error(cli):
    assert "--device cpu" in cli(*DQN, "--device", "gpu", expect=2, env={"CUDA_VISIBLE_DEVICES": ""}).err


@pytest.mark.parametrize("flags", [(), ("--fresh",)])
@pytest.mark.parametrize("name", ["thesis.tex", "checkpoints/step-1000/model.pt", "metrics.jsonl"])
def test_a_folder_of_other_files_is_not_used(cli, name, flags):
    file = cli.cwd / "mine" / name
    file.parent.mkdir(parents=True)
    file.write_text("precious")
    before = contents(cli.cwd)
    assert "not a run of ours" in cli("--gin", TOYS / "toy.gin", "--base_dir", "mine", *flags, expect=2).err
    assert contents(cli.cwd) == before


@pytest.mark.parametrize("inner", ["checkpoints", "checkpoints/step-0000000300", "metrics.jsonl"])
def test_a_path_inside_a_run_starts_no_new_run(cli, run, inner):
    before = contents(run)
    cli("--gin", TOYS / "toy.gin", "--base_dir", run / inner, expect=2)
    assert contents(run) == before


def test_an_error_under_json_is_json(cli):
    assert "no file absent.gin" in cli("--gin", "absent.gin", "--json", expect=2).json["error"]
    assert "no progress" in cli(*DQN, "--max_time", "0.001s", "--json", expect=2).json["error"]


def test_a_dead_pipe_does_not_change_the_exit_status(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "runner", "inspect", "absent"]
    env = {**os.environ, "PYTHONPATH": str(PROJECT), "PYTHONUNBUFFERED": ""}
    with open(writer, "w") as dead_pipe:
        ended = subprocess.run(command, cwd=tmp_path, env=env, stderr=dead_pipe, timeout=PATIENCE_SECONDS, check=False)
    assert ended.returncode == 2
