"""`eval`: scores of a saved policy."""

import shutil
import signal
import statistics

import pytest

from runner.storage.finding import locate
from runner.storage.saved_run import SavedRun
from runner.system import machine
from runner.system.errors import UsageError
from tests.support.harness import TOYS, bind, contents, latest, metrics

TOY = ("--gin", TOYS / "toy.gin")


def evaluate(cli, *arguments, **options):
    return cli("eval", *arguments, "--allow_imports", "--json", **options)


def test_scores_repeat_and_need_neither_replay_nor_room_for_it(cli, run):
    first = evaluate(cli, "run", "--episodes", 7).json
    assert len(first["returns"]) == 7 and first["returns"] == first["lengths"]  # CartPole pays 1 a step.
    assert first["mean"] == pytest.approx(statistics.mean(first["returns"]))
    assert first["std"] == pytest.approx(statistics.pstdev(first["returns"])) and first["std"] > 0
    assert (first["step"], first["selected"], first["differences"]) == (300, False, [])

    checkpoint = latest(run).path
    for file in (*checkpoint.glob("blob-*"), *checkpoint.glob("state.*")):
        file.unlink()
    before = contents(run)
    # A row takes 100 bytes, so training would be refused.
    huge = bind(f"Replay.capacity = {machine.memory_bytes() // 50}", "Environment.count = 4096")
    again = evaluate(cli, checkpoint / "policy.safetensors", "--episodes", 7, *huge).json
    assert again["returns"] == first["returns"]
    assert evaluate(cli, "run", "--episodes", 7, "--seed", 1).json["returns"] != first["returns"]
    assert contents(run) == before


def test_a_live_run_is_not_disturbed_and_its_best_is_labelled(cli):
    flags = (*TOY, *bind("Evaluation.every = 150", "Evaluation.episodes = 2", "Checkpoints.milestone_every = 100"))
    live = cli.cwd / "live"
    training = cli.start(*flags, "--base_dir", live, "--steps", 10**9).until(lambda: SavedRun(live).best())
    # Held still with its lock, so that any change to the folder would be the evaluation's.
    training.send(signal.SIGSTOP)
    training.until(lambda: contents(live) == contents(live))
    before = contents(live)
    milestone = evaluate(cli, "live", "--step", 100).json
    assert milestone["step"] == 100 and len(milestone["returns"]) == 2 and not milestone["selected"]
    assert contents(live) == before
    training.send(signal.SIGTERM)
    training.send(signal.SIGCONT)
    training.wait(75)

    best = cli("eval", "live", "--step", "best", "--allow_imports").out
    score = max(line["return"] for line in metrics(live, "eval"))
    assert f"selected as its run's best, for a return of {score:,.2f}" in best


def test_a_folder_of_runs_is_scored_although_one_is_damaged(cli, run, twin):
    shutil.copytree(twin, cli.cwd / "deep" / "twin")
    (latest(shutil.copytree(run, cli.cwd / "bad")).path / "policy.safetensors").write_text("x")
    flags = ("--episodes", 2, "--seed", 3, *bind("old/Evaluation.id='CartPole-v0'"))
    bad, deep, near = evaluate(cli, ".", *flags, "--jobs", 2, expect=4).json
    assert (bad["run"], bad["exit_status"]) == ("bad", 4) and "policy.safetensors" in bad["error"]
    assert (deep["run"], deep["step"], near["step"]) == ("deep/twin", 600, 300)
    alone = evaluate(cli, "run", *flags, "--task", "old").json
    assert (near["tasks"]["old"]["returns"], alone["task"], alone["tasks"]) == (alone["returns"], "CartPole-v0", {})


@pytest.mark.thorough
def test_a_changed_world_is_refused_or_noted(cli):
    cli(*TOY, "--base_dir", "walk", "--env", "toy_envs:Walk-v0", "--steps", 0)
    refusal = evaluate(cli, "walk", env={"TOY_ACTIONS": "LEFT RIGHT"}, expect=3).err
    assert "saved 3 (LEFT STAY RIGHT), here 2 (LEFT RIGHT)" in refusal
    assert "saved float32[2, 3], here float32[2, 2]" in refusal
    noted = evaluate(cli, "walk", "--episodes", 1, env={"TOY_STRIDE": "0.2"})
    assert [each["key"] for each in noted.json["differences"]] == ["env.probe"] and "env.probe" in noted.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("eval", "run"), "imports toy_agent, which runs that code. If you trust it, add --allow_imports ("),
        (("eval", "run", "--episodes", 0), "--episodes must be 1 or more"),
        (("eval", ".", "--video", "film.gif"), "--video films one run"),
        (("eval", "run", "--allow_imports", "--task", "hard"), "the run has no such task. It has: eval."),
        (("eval", "run", "--video", "film.avi"), "must end in .mp4 or .gif"),
        (("eval", "run", "--video", "run/config.gin/film.mp4"), "run/config.gin is not a folder"),
        (("export", "run", "--out", "run"), "is not empty, so nothing was written"),
        (("export", "run", "--out", "run/checkpoints/mine"), "among its checkpoints"),
    ],
)
def test_bad_requests_write_nothing(cli, run, arguments, message):
    before = contents(cli.cwd)
    assert message in cli(*arguments, expect=2).err
    assert contents(cli.cwd) == before


def test_a_lone_checkpoint_has_no_other_steps(run, tmp_path):
    (tmp_path / "far" / "away").mkdir(parents=True)
    lone = latest(run).path.rename(tmp_path / "far" / "away" / "lone")
    with pytest.raises(UsageError, match="Leave out --step"):
        locate(lone, "best")
