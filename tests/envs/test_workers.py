"""Environments in worker processes."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from runner.storage.saved_run import SavedRun
from tests.support import small_runs
from tests.support.harness import PATIENCE_SECONDS, assert_twins, bind, latest, metrics, rewound_twin_test
from tests.support.small_runs import SMALL, SMALL_ACKTR

RANDOM = (*small_runs.RANDOM, "--base_dir", "run", "--checkpoint_every", 100)
WORKERS = bind("Environment.in_workers=True")
FRAGILE = (*RANDOM, "--env", "toy_envs:Fragile-v0", *WORKERS, *bind("Environment.count=2"))


def with_a_path_object():
    sys.path.append(Path("library"))


def test_workers_change_no_bit(cli):
    flags = (*RANDOM, "--env", "toy_envs:Maze-v0", *bind("Environment.count=2", "Environment.reseed_after_steps=30"))
    flags += (*bind("Environment.wrappers=[@ShrinkImages]", "ShrinkImages.factor=3", "Torso.convolutions=()"),)
    cli(*flags, "--base_dir", "straight", "--steps", 300)
    cli(*flags, "--steps", 150)
    for module in ("tensorflow", "torch", "jax"):  # The runner has loaded its own already, and a worker needs none.
        (cli.cwd / f"{module}.py").write_text("import os\nos._exit(99)\n")
    cli(*flags, "--steps", 300, "--strict", *WORKERS, inject=with_a_path_object)
    assert_twins(cli.cwd / "straight", cli.cwd / "run")


def start_fragile(cli, *flags):
    """Returns the run's process, and the ids of each worker with its helper, in the order of the environments."""
    process = cli.start(*FRAGILE, "--steps", 10**9, *bind("Environment.reseed_after_steps=1e9"), *flags)
    process.until(lambda: len(SavedRun(cli.cwd / "run").entries()) > 1)
    return process, [list(map(int, line.split())) for line in (cli.cwd / "processes").read_text().splitlines()[-2:]]


def give_order(cli, worker, text):
    (cli.cwd / "order").write_text(text)
    return (cli.cwd / "order").rename(cli.cwd / f"order-{worker}")


def assert_all_end(pairs):
    command = ["ps", "-o", "stat=", "-p", ",".join(str(pid) for pair in pairs for pid in pair)]
    deadline = time.monotonic() + PATIENCE_SECONDS / 4
    while any(state[0] != "Z" for state in subprocess.run(command, capture_output=True, text=True).stdout.split()):
        assert time.monotonic() < deadline, "A worker or its helper lives on."
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [("raise", "RuntimeError: The simulator fell over."), ("hang", "gave no answer in 4s"), ("die", "by SIGSEGV")],
)
def test_a_failing_worker_is_named_and_the_checkpoint_is_intact(cli, fault, expected):
    process, pairs = start_fragile(cli, *bind("Environment.worker_timeout='4s'") * (fault == "hang"))
    worker = pairs[1][0]
    os.kill(worker, signal.SIGSEGV) if fault == "die" else give_order(cli, worker, fault)

    message = process.wait(expect=1).err

    assert f"Environment 1 failed. The worker of Fragile-v0 (process {worker})" in message and expected in message
    assert "BrokenPipe" not in message and "EOFError" not in message
    assert_all_end(pairs)
    cli("verify", "run")


def test_no_worker_outlives_a_killed_run_even_if_it_hangs(cli):
    process, pairs = start_fragile(cli)
    order = give_order(cli, pairs[0][0], "hang")
    process.until(lambda: not order.exists()).kill()
    assert_all_end(pairs)


def test_workers_sit_out_a_signal_sent_to_the_whole_job(cli):
    process, pairs = start_fragile(cli)
    for worker, _ in pairs[:2]:
        os.kill(worker, signal.SIGTERM)
    step = latest(cli.cwd / "run").record.step
    process.until(lambda: SavedRun(cli.cwd / "run").entries()[0].step > step + 200).send(signal.SIGTERM)
    assert "and saved" in process.wait(expect=75).err
    assert_all_end(pairs)


def test_bad_input_that_only_a_worker_finds(cli):
    assert "colour" in cli(*RANDOM, *WORKERS, *bind("Environment.kwargs={'colour': 1}"), expect=2).err


@pytest.mark.parametrize("config", ["vizdoom/acktr", "continuous/acktr_mujoco"])
@pytest.mark.thorough
def test_twins_on_doom_and_hopper(cli, config):
    stopped = rewound_twin_test(cli, ["--gin", f"configs/{config}.gin", *SMALL, *SMALL_ACKTR], stop=154, steps=230)
    assert metrics(stopped, "episode") and "new_episodes_in_envs" not in latest(stopped).record.history[-1]
