"""Signals and the time limit."""

import signal
from pathlib import Path

import pytest

from runner.storage.saved_run import SavedRun
from tests.support import faults
from tests.support.harness import TOYS, assert_twins, bind, latest, logged_step, metrics

TOY = ("--gin", TOYS / "toy.gin")
ENDLESS = (*TOY, "--base_dir", "run", "--steps", 10**9, "--checkpoint_every", "1h")
SIGNALS = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2]


def assert_resumes_like_a_twin(cli, *flags):
    steps = latest(cli.cwd / "run").record.step + 50
    for base_dir in ("run", "straight"):
        cli(*TOY, *flags, "--base_dir", base_dir, "--steps", steps)
    assert_twins(cli.cwd / "straight", cli.cwd / "run")


@pytest.mark.parametrize("number", [*SIGNALS, signal.SIGHUP], ids=lambda number: number.name)
def test_a_signal_saves_and_exits_75(cli, number):
    run = cli.cwd / "run"
    process = cli.start(*ENDLESS).until(lambda: logged_step(run) > 100)
    process.send(number)
    assert number.name in process.wait(expect=75).err
    assert latest(run).record.step >= logged_step(run) > 100
    assert_resumes_like_a_twin(cli)


def test_a_burst_of_signals_up_to_the_very_end(cli):
    run = cli.cwd / "run"
    process = cli.start(*ENDLESS, cold=True).until(lambda: logged_step(run) > 100)
    process.pester([signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2], pause=0.001).wait(expect=75)
    assert latest(run).record.step >= logged_step(run)
    assert_resumes_like_a_twin(cli)


@pytest.mark.skipif(not Path("/proc").exists(), reason="Watches the process through /proc.")
@pytest.mark.parametrize("loading", ["numpy", "tensorflow"])
def test_a_signal_during_start_up(cli, run, twin, loading):
    process = cli.start(*ENDLESS, *bind("import agents"), cold=True)
    process.until(lambda: f"/{loading}/" in Path(f"/proc/{process.pid}/maps").read_text())
    process.send(signal.SIGUSR1)
    assert "during start-up" in process.wait(expect=75).err
    cli(*TOY, "--base_dir", "run")
    assert_twins(twin, run)


def test_an_evaluation_is_dropped_on_a_signal_and_redone(cli):
    flags = (*TOY, "--steps", 140, *bind("Evaluation.every=140"))
    run = cli.cwd / "run"
    process = cli.start(*flags, "--base_dir", run, *bind("Evaluation.episodes=1000000"))
    process.until(lambda: any(line["step"] == 140 for line in metrics(run, "train")))
    process.send(signal.SIGTERM)
    process.wait(expect=75)
    assert latest(run).record.step == 140 and not metrics(run, "eval")

    limited = cli(*flags, "--base_dir", run, "--max_time", "3s", *bind("Evaluation.episodes=1000000"), expect=2)
    assert "no progress" in limited.err

    for base_dir in ("run", "straight"):
        cli(*flags, "--base_dir", base_dir)
    assert len(metrics(run, "eval")) == 1
    assert_twins(cli.cwd / "straight", run)


def start_held_in_a_save(cli):
    process = cli.start(*ENDLESS, "--checkpoint_every", 100, inject=faults.gated_saves)
    process.until(lambda: len(SavedRun(cli.cwd / "run").entries()) > 1)
    (cli.cwd / "gate").touch()
    return process.until((cli.cwd / "saving").exists)


def test_a_signal_during_a_save(cli):
    process = start_held_in_a_save(cli)
    process.send(signal.SIGTERM)
    (cli.cwd / "gate").unlink()
    process.wait(expect=75)
    assert latest(cli.cwd / "run").record.step >= logged_step(cli.cwd / "run")
    assert_resumes_like_a_twin(cli)


def test_a_second_ctrl_c_leaves_without_waiting_for_the_save(cli):
    process = start_held_in_a_save(cli).pester([signal.SIGINT], pause=0.1)
    assert "Exited without saving" in process.wait(expect=75).err
    assert list((cli.cwd / "run" / "checkpoints").glob(".tmp-*"))
    assert_resumes_like_a_twin(cli)
    assert not list((cli.cwd / "run" / "checkpoints").glob(".tmp-*"))


def test_a_signal_does_not_wait_for_a_stuck_step_when_little_is_lost(cli):
    moody = ("--env", "toy_envs:Moody-v0")
    process = cli.start(*ENDLESS, *moody).until(lambda: logged_step(cli.cwd / "run") > 100)
    (cli.cwd / "hang").touch()
    process.until((cli.cwd / "hanging").exists).send(signal.SIGTERM)
    assert "in a long step" in process.wait(expect=75).err
    (cli.cwd / "hang").unlink()
    assert_resumes_like_a_twin(cli, *moody)


def test_max_time(cli):
    # Doubled until it outlasts start-up, however slow the machine is.
    seconds = 2
    while (result := cli(*ENDLESS, "--max_time", f"{seconds}s", expect=(2, 75))).status == 2:
        seconds *= 2
    assert "Stopped by --max_time" in result.err
    assert latest(cli.cwd / "run").record.step >= logged_step(cli.cwd / "run")


def test_a_time_limit_too_short_for_any_progress_is_an_error(cli):
    assert "no progress" in cli(*ENDLESS, "--max_time", "0.001s", expect=2).err
    assert not (cli.cwd / "run").exists()
