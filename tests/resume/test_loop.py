"""What a run does and leaves, from the outside."""

import os
import pty
import termios
import threading
from functools import partial

import pytest

from runner.storage.finding import locate
from runner.storage.saved_run import SavedRun
from runner.system import console
from tests.support.harness import PATIENCE_SECONDS, TOYS, assert_twins, bind, contents, latest, metrics

TOY = ("--gin", TOYS / "toy.gin")


@pytest.mark.thorough
def test_the_shipped_rainbow_learns_cartpole(cli):
    cli("--gin", "configs/classic/rainbow.gin", "--steps", 6000, *bind("Evaluation.every=2000"), env={"XLA_FLAGS": ""})
    run = cli.cwd / "runs" / "classic-rainbow-cartpole-v1-seed0"
    # Random play lasts 22 steps.
    assert max(line["return"] for line in metrics(run, "eval")) > 120
    assert "Rainbow.dueling = True" in (run / "config.gin").read_text()


def test_a_run_ends_at_the_first_boundary_past_its_steps(cli):
    result = cli(*TOY, "--steps", 50, "--json", *bind("Environment.count=4", "Toy.chatty=True"))
    assert (result.json["step"], result.json["base_dir"]) == (52, "runs/toy-cartpole-v1-seed0")
    assert "Hello from the agent" in result.err


def test_a_finished_run_is_left_alone(cli, run):
    before = contents(run)
    assert "finished" in cli(*TOY, "--base_dir", run, "--steps", 200).err
    assert contents(run) == before


def test_the_resolved_config_gives_the_same_run(cli, twin):
    cli("--gin", twin / "config.gin", "--base_dir", "again")
    assert_twins(twin, cli.cwd / "again")


def test_fresh_moves_the_old_run_aside(cli, run):
    before = contents(run)
    cli(*TOY, "--base_dir", run, "--fresh", "--seed", 5, "--steps", 20)
    assert contents(cli.cwd / "run.old") == before
    assert latest(run).record.step == 20


def test_retention_keeps_recent_checkpoints_the_best_and_milestones(cli):
    cli(*TOY, "--base_dir", "run", *bind("Evaluation.every=100", "Checkpoints.milestone_every=250"))
    run = cli.cwd / "run"
    best = max(metrics(run, "eval"), key=lambda line: line["return"])["step"]
    kept = {("step", 400), ("step", 500), ("step", 600), ("milestone", 250), ("milestone", 500), ("best", best)}
    assert {(entry.kind, entry.step) for entry in SavedRun(run).entries()} == kept
    assert len(os.listdir(run / "checkpoints")) == len(kept)
    assert sorted(os.listdir(locate(run, "best").path)) == ["manifest.json", "policy.safetensors"]


def test_saves_link_the_replay_chunks_that_exist_also_after_a_resume(cli, run):
    before = {path.name: path.stat().st_ino for path in latest(run).path.glob("blob-*")}
    cli(*TOY, "--base_dir", run, "--steps", 310)
    after = {path.name: path.stat().st_ino for path in latest(run).path.glob("blob-*")}
    assert len(after.items() & before.items()) == len(after) - 1 == 3


def test_evaluation_resets_the_carry_and_clips_actions(cli):
    evaluation = bind("Evaluation.every=10", "Evaluation.episodes=7", "Environment.max_episode_steps=13")
    cli("--gin", TOYS / "walker.gin", "--env", "toy_envs:Echo-v0", "--base_dir", "run", "--steps", 10, *evaluation)
    (line,) = metrics(cli.cwd / "run", "eval")
    assert (line["return"], line["return_std"], line["length"]) == (sum(range(11)) + 10 + 10, 0, 13)


def test_a_crash_shows_its_traceback_and_keeps_the_checkpoint(cli):
    flags = (*TOY, "--env", "toy_envs:Moody-v0", "--base_dir", "run")
    process = cli.start(*flags, "--steps", 10**9).until(lambda: len(SavedRun(cli.cwd / "run").entries()) > 1)
    (cli.cwd / "crash").touch()
    assert "RuntimeError: The simulator fell over." in process.wait(expect=1).err
    (cli.cwd / "crash").unlink()
    assert "Resuming" in cli(*flags, "--steps", latest(cli.cwd / "run").record.step + 10).err


def report_progress_at_once():
    console._SECONDS_BETWEEN_LINES = 0.001


def test_progress_is_plain_lines_in_a_file(cli):
    result = cli(*TOY, inject=report_progress_at_once)
    assert " of 600, " in result.err and "steps/s" in result.err and " left" in result.err
    assert "\r" not in result.err and "\x1b" not in result.err


def write_stderr_to(terminal):
    os.dup2(os.open(terminal, os.O_WRONLY | os.O_NOCTTY), 2)


def test_progress_is_a_bar_on_a_terminal(cli):
    controller, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    shown = bytearray()

    def read():
        while b"Finished" not in shown:
            shown.extend(os.read(controller, 4096))

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    cli(*TOY, inject=partial(write_stderr_to, os.ttyname(terminal)))
    reader.join(PATIENCE_SECONDS)
    assert b"%|" in shown and b"/600 steps" in shown and b" left" in shown
