"""Life without Slurm: the manual's recipes, a signal to a whole job, and file systems that will not do."""

import contextlib
import errno
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from runner.storage.saved_run import SavedRun
from runner.system import disk, stopping
from tests.support.clusters import HELD, TOY, events, hold, is_held, release, wait_for, warm_variables, writer_pid
from tests.support.harness import PATIENCE_SECONDS, PROJECT, assert_twins, bind
from tests.support.small_runs import RANDOM


@pytest.fixture(scope="module")
def shell():
    """Starts the manual's code block that opens with a comment, as written, with a quick `python`."""
    page = (PROJECT / "docs" / "cluster.md").read_text()
    with warm_variables() as warm:
        env = os.environ | warm | {"PATH": f"{Path(warm['RUNNER_PYTHON']).parent}:{os.environ['PATH']}"}

        def start(comment, cwd, *arguments, **variables):
            (code,) = re.findall(rf"```sh\n(# {comment}.*?)```", page, re.DOTALL)
            return subprocess.Popen(["sh", "-c", code, "sh", *map(str, arguments)], cwd=cwd, env=env | variables)

        yield start


def test_the_retry_loop(shell, tmp_path, twin):
    run = tmp_path / "run"
    hold(tmp_path, "run")
    loop = shell("retry.sh", tmp_path, *TOY, "--env", HELD, "--base_dir", "run")
    wait_for(lambda: is_held(run))
    os.kill(writer_pid(run), signal.SIGUSR1)
    release(tmp_path, "run")
    assert loop.wait(PATIENCE_SECONDS) == 0 and events(run) == ["start", "resume"]
    assert_twins(twin, run)
    assert shell("retry.sh", tmp_path, "--gin", "missing.gin").wait(PATIENCE_SECONDS) == 2


@pytest.mark.skipif(not shutil.which("rsync"), reason="rsync is not installed")
def test_moving_a_live_run(shell, cli, twin):
    run, moved = cli.cwd / "run", cli.cwd / "far away"
    hold(cli.cwd, "run")
    live = cli.start(*TOY, "--env", HELD, "--base_dir", "run").until(lambda: is_held(run))

    mover = shell("Move", cli.cwd, source="run", target=str(moved))

    live.wait(75)
    assert mover.wait(PATIENCE_SECONDS) == 0
    assert sorted(os.listdir(moved / "checkpoints")) == sorted(os.listdir(run / "checkpoints"))
    cli("--base_dir", moved, "--allow_imports")
    assert_twins(twin, moved)


def on_a_slow_machine():
    stopping._SIGNAL_WAIT_SECONDS = stopping._SLOW_STEP_SECONDS = PATIENCE_SECONDS


@pytest.mark.parametrize("in_workers", [False, True])
def test_a_signal_that_also_ends_the_simulators_helpers_is_a_stop(cli, in_workers):
    flags = (
        *RANDOM,
        "--base_dir",
        "run",
        "--checkpoint_every",
        100,
        "--env",
        "toy_cluster:Remote-v0",
        "--steps",
        10**9,
    )
    flags += (*bind("Environment.reseed_after_steps=1e9", f"Environment.in_workers={in_workers}"),)
    process = cli.start(*flags, inject=on_a_slow_machine).until(lambda: is_held(cli.cwd / "run"))

    # The runner is the last to hear of it.
    for pid in {*map(int, (cli.cwd / "processes").read_text().split())} - {process.pid}:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    process.until(lambda: (cli.cwd / "helper-is-gone").exists())
    time.sleep(0.5)
    process.send(signal.SIGTERM)

    assert "as SIGTERM arrived" in process.wait(75).err


def on_s3fs():
    disk._MOUNTS = Path("mounts").absolute()
    disk._MOUNTS.write_text(f"/dev/vda / ext4 rw 0 0\ns3fs {os.getcwd()} fuse.s3fs rw 0 0\n")


def without_renames():
    def unsupported(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    os.rename = unsupported


@pytest.mark.parametrize(("fault", "command"), [(on_s3fs, ()), (without_renames, ()), (without_renames, ["sweep"])])
def test_an_unfit_file_system_is_refused(cli, fault, command):
    result = cli(*command, *TOY, "--base_dir", "run", inject=fault, expect=4)
    assert "Train on a local disk, NFS or Lustre" in result.err and not SavedRun(cli.cwd / "run").entries()
