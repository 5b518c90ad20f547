"""One writer at a time, and any number of readers."""

import os
import signal
import socket
import time
from pathlib import Path

from runner.storage.layout import CHECKPOINTS
from runner.storage.saved_run import SavedRun
from runner.storage.store import Store
from tests.support import faults
from tests.support.clusters import wait_for
from tests.support.harness import TOYS, assert_twins, latest

TOY = ("--gin", TOYS / "toy.gin", "--base_dir", "run")


def start_writer(cli, *flags, **options):
    process = cli.start(*TOY, "--steps", 10**9, *flags, **options)
    return process.until(lambda: len(SavedRun(cli.cwd / "run").entries()) > 1)


def test_a_second_writer_exits_5_and_names_the_first(cli):
    first = start_writer(cli)
    for flags in ((), ("--fresh",)):
        assert f"process {first.pid} on {socket.gethostname()}" in cli(*TOY, *flags, expect=5).err
    first.send(signal.SIGTERM)
    first.wait(expect=75)


def test_of_writers_that_start_together_one_wins(cli):
    processes = [cli.start(*TOY, "--steps", 10**9) for _ in range(3)]
    wait_for(lambda: sum(process.status is not None for process in processes) >= 2)
    (winner,) = [process for process in processes if process.status is None]
    winner.until(lambda: len(SavedRun(cli.cwd / "run").entries()) > 1).send(signal.SIGTERM)
    assert sorted(process.wait(None).status for process in processes) == [5, 5, 75]


def test_a_writer_on_another_node_is_seen_by_its_heartbeat(cli):
    first = start_writer(cli, inject=faults.another_node)
    assert f"process {first.pid} on node17" in cli(*TOY, expect=5).err


def test_a_dead_nodes_lock_needs_no_removing(cli):
    start_writer(cli, inject=faults.another_node).kill()
    assert "Resuming" in cli(*TOY, "--steps", latest(cli.cwd / "run").record.step + 10).err


def test_a_writer_that_wakes_up_after_a_takeover_commits_nothing(cli):
    run = cli.cwd / "run"
    sleeper = start_writer(cli, inject=faults.another_node)
    sleeper.send(signal.SIGSTOP)
    steps = latest(run).record.step + 250
    cli(*TOY, "--steps", steps)
    sleeper.send(signal.SIGCONT)
    assert "without saving" in sleeper.wait(expect=5).err
    cli(*TOY, "--base_dir", "straight", "--steps", steps)
    assert_twins(cli.cwd / "straight", run)


def gated_saves_on_another_node():
    faults.another_node()
    faults.gated_saves()


def test_a_writer_that_wakes_up_within_a_save_blames_the_takeover_and_not_the_disk(cli):
    sleeper = start_writer(cli, inject=gated_saves_on_another_node)
    (cli.cwd / "gate").touch()
    sleeper.until((cli.cwd / "saving").exists).send(signal.SIGSTOP)
    cli(*TOY, "--steps", latest(cli.cwd / "run").record.step + 250)
    (cli.cwd / "gate").unlink()
    sleeper.send(signal.SIGCONT)
    assert "without saving" in sleeper.wait(expect=5).err


def test_a_writer_that_wakes_up_within_a_prune_spares_the_save_of_its_successor(tmp_path):
    leftover, successors = (tmp_path / CHECKPOINTS / name for name in (".tmp-old", ".tmp-new"))
    leftover.mkdir(parents=True)
    # The takeover comes just after the check has passed.
    Store(SavedRun(tmp_path), keep=1, check_writer=successors.mkdir, latest=None).prune()
    assert successors.exists()
    assert not leftover.exists()


def fork_a_worker_once_locked():
    from runner.storage.lock import RunLock

    claim = RunLock.claim

    def claim_and_fork(self):
        claim(self)
        if os.fork() == 0:
            while Path("worker-lives").exists():
                time.sleep(0.05)
            os._exit(0)

    RunLock.claim = claim_and_fork


def test_an_orphaned_worker_keeps_no_lock(cli):
    (cli.cwd / "worker-lives").touch()
    try:
        start_writer(cli, inject=fork_a_worker_once_locked).kill()
        assert "Resuming" in cli(*TOY, "--steps", latest(cli.cwd / "run").record.step + 10).err
    finally:
        (cli.cwd / "worker-lives").unlink()


def test_readers_work_on_a_run_that_saves_and_prunes_all_the_time(cli):
    writer = start_writer(cli, "--checkpoint_every", 3, "--gin_bindings", "Checkpoints.keep=2")
    for attempt in range(3):
        assert cli("inspect", "run", "--json").json["step"] > 0
        assert cli("verify", "run", "--json").json["intact"]
        assert cli(*TOY, "--dry_run", "--json").json["verdict"] == "resume"
        cli("fork", "run", *TOY, "--base_dir", f"fork{attempt}", "--steps", 1)
    writer.send(signal.SIGTERM)
    writer.wait(expect=75)
