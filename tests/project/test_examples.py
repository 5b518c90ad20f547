"""What others build on the public interface, and how they debug it."""

import re
import shutil

import pytest

from tests.support.clusters import warm_variables
from tests.support.harness import PROJECT, bind, contents, latest, metrics, needing, rewound_twin_test

EXAMPLES = PROJECT / "examples"
SHORT = bind("Evaluation.every=None", "Run.log_every=40")
QUANTILES = ["--gin", "quantile_rainbow.gin", *SHORT, *bind("Torso.hidden=()", "QNetwork.hidden=(8,)")]
QUANTILES += bind("QuantileRainbow.warmup_steps=20", "QuantileRainbow.updates_per_round=2")


@pytest.fixture(autouse=True)
def _examples(cli):
    shutil.copytree(EXAMPLES, cli.cwd, dirs_exist_ok=True)


def test_they_are_short_and_use_public_names_only():
    assert len((EXAMPLES / "ppo.py").read_text().splitlines()) < 200
    assert len((EXAMPLES / "quantile_rainbow.py").read_text().splitlines()) < 50
    for path in EXAMPLES.glob("*.py"):
        assert not re.search(r"^(from (runner|agents)|import (runner|agents)\.)", path.read_text(), re.MULTILINE)


def test_ppo_in_the_corridor_resumes_and_plays(cli):
    flags = ["--gin", "ppo.gin", "--env", "corridor:Corridor-v0", *SHORT]
    flags += bind("Environment.count=2", "Environment.max_episode_steps=15", "PPO.rollout_steps=8", "PPO.hidden=(8,)")
    run = rewound_twin_test(cli, flags, stop=74, steps=126)
    assert latest(run).record.history[-1]["witness"]["outcome"] == "verified"
    assert len(cli("eval", run, "--allow_imports", "--episodes", 2, "--json").json["returns"]) == 2


@pytest.mark.thorough
def test_the_rainbow_variant_resumes_with_its_own_column(cli):
    run = rewound_twin_test(cli, QUANTILES, stop=74, steps=126)
    (chunk,) = latest(run).read_state()["agent"]["replay"]["rows"]["chunks"]
    assert chunk.arrays["column.field.is_first"].sum() == len(metrics(run, "episode")) + 1
    assert latest(run).read_policy()["action.output.bias"].shape == (2 * 32,)


def test_debugging_a_fork_leaves_no_run(cli, run):
    assert "Finished" in cli("fork", run, "--base_dir", "new", "--allow_imports", "--steps", 305, "--debug").err
    assert not (cli.cwd / "new").exists()


@pytest.mark.thorough
def test_ppo_is_swept_and_exported(cli):
    with warm_variables() as warm:
        flags = ("--gin", "ppo.gin", *SHORT, "--grid", "PPO.clip=0.1,0.3", "--steps", 512)
        cli("sweep", *flags, "--base_dir", "all", env=warm)
    first, second = sorted(cli.cwd.glob("all/ppo-*"))
    assert latest(first).manifest.digest != latest(second).manifest.digest
    cli("export", first, "--out", "policy", "--episodes", 1, "--allow_imports")
    assert (cli.cwd / "policy" / "saved_model.pb").exists()


def test_debugging_is_eager_checks_numbers_and_leaves_the_run_alone(cli):
    cli(*QUANTILES, "--base_dir", "run", "--steps", 10)
    before, source = contents(cli.cwd / "run"), cli.cwd / "quantile_rainbow.py"
    look = "import threading; print('SEEN', errors.numpy().shape, threading.current_thread().name); errors /= 0.0"
    source.write_text(source.read_text().replace("        levels = ", f"        {look}\n        levels = "))

    result = cli(*QUANTILES, "--base_dir", "run", "--steps", 60, "--debug", expect=1)
    assert "SEEN (64, 32, 32) MainThread" in result.out
    assert "at step 10" in result.err and "Detected Infinity or NaN" in result.err and '"RealDiv"' in result.err
    assert contents(cli.cwd / "run") == before


@needing("torch")
def test_sac_resumes_exactly_and_takes_only_continuous_actions(cli):
    flags = ["--gin", "sac.gin", *SHORT, *bind("SAC.hidden=8", "SAC.batch_size=8", "SAC.warmup_steps=30")]
    stopped = rewound_twin_test(cli, flags, stop=50, steps=80)
    assert metrics(stopped, "train")[-1]["temperature"] < 1
    assert "needs continuous actions" in cli(*flags, "--env", "CartPole-v1", expect=2).err
