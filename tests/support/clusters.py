"""What the tests of sweeps, Slurm and the recipes share."""

import contextlib
import json
import multiprocessing
import shlex
import sys
import tempfile
import time
from pathlib import Path

from runner.commands.cluster.survey import statuses
from runner.storage.layout import Location
from runner.storage.saved_run import SavedRun
from tests.support import warm_python
from tests.support.harness import PATIENCE_SECONDS, PROJECT, TOYS, latest

TOY = ("--gin", TOYS / "toy.gin")
HELD = "toy_cluster:Held-v0"


@contextlib.contextmanager
def warm_variables():
    """The environment under which jobs start quickly, and find the project and the toys."""
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        address, python = Path(folder, "socket"), Path(folder, "python")
        server = multiprocessing.get_context("forkserver").Process(target=warm_python.serve, args=[str(address)])
        server.start()
        try:
            command = shlex.join([sys.executable, "-IS", warm_python.__file__, str(address)])
            python.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            python.chmod(0o755)
            wait_for(address.exists)
            yield {"RUNNER_PYTHON": str(python), "PYTHONPATH": f"{PROJECT}:{TOYS}"}
        finally:
            server.kill()


def wait_for(condition, explain=lambda: "", pause=0.2):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"It hangs. {explain()}"
        time.sleep(pause)
    return result


def hold(folder, *names):
    """Makes these runs crawl soon after their checkpoint of step 100, until `release`."""
    for name in names:
        (folder / f"hold-{name}").touch()


def release(folder, *names):
    for name in names:
        (folder / f"hold-{name}").unlink()


def is_held(run):
    """Whether a run is under way, and has saved at step 100."""
    return any(entry.step >= 100 for entry in SavedRun(run).entries("step")) and (run / ".writer").exists()


def writer_pid(run):
    return json.loads((run / ".writer").read_text())["pid"]


def events(run):
    return [event["event"] for event in latest(run).record.history]


def states(root):
    return {status.run.path.name: status.state for status in statuses([Location(root)])}
