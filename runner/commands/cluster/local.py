"""Runs a sweep's jobs on this machine, some at a time."""

import collections
import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence

from runner.commands.cluster.jobs import Job
from runner.commands.cluster.status import Survey
from runner.storage import exit_notes
from runner.system import disk
from runner.system.console import say
from runner.system.errors import EXIT_STOPPED, BusyError, UsageError
from runner.system.stopping import Stop

_POLL_SECONDS = 0.05


def run_all(jobs: Sequence[Job], slots: int, variables: Mapping[str, str], stop: Stop) -> None:
    """Runs the jobs, `slots` at a time. After a signal it starts no more, and returns once running jobs have saved."""
    waiting, gpus = collections.deque(jobs), _visible_gpus()
    active: dict[int, tuple[Job, subprocess.Popen[bytes]]] = {}
    try:
        while (waiting or active) and not stop.reason:
            for slot, (job, process) in list(active.items()):
                if process.poll() is not None:
                    _say_ended(job, process.returncode)
                    del active[slot]
            if waiting and len(active) < slots:
                job, slot = waiting.popleft(), min(set(range(len(active) + 1)) - active.keys())
                gpu = {"CUDA_VISIBLE_DEVICES": gpus[slot % len(gpus)]} if gpus else {}
                active[slot] = job, _start(job, {**os.environ, **variables, **gpu})
            else:
                time.sleep(_POLL_SECONDS)
    finally:
        for _, process in active.values():
            process.terminate()
        for job, process in active.values():
            # The signal may have come before Python could catch it.
            is_early = -process.wait() in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
            _say_ended(job, EXIT_STOPPED if is_early else process.returncode)


def _start(job: Job, env: dict[str, str]) -> subprocess.Popen[bytes]:
    say(f"Starting {job.run}.")
    command = [env["RUNNER_PYTHON"], "-m", "runner", *job.arguments]
    with disk.writing(job.log), job.log.open("ab") as log:
        try:
            return subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        except OSError as error:
            raise UsageError(f"Cannot start {command[0]}: {error.strerror}. Check RUNNER_PYTHON.") from None


def _say_ended(job: Job, exit_status: int) -> None:
    if exit_status not in (0, EXIT_STOPPED, BusyError.exit_status) and not exit_notes.last_failure(job.run):
        how = f"killed: {signal.strsignal(-exit_status)}" if exit_status < 0 else f"exit status {exit_status}"
        exit_notes.note_failure(job.run, exit_notes.Failure(exit_status if exit_status > 0 else 1, how))
    status = Survey().status(job.run)
    say(f"{job.run}: {status.state} at step {status.step:,}. {status.why}".strip())


def _visible_gpus() -> list[str]:
    """The GPUs to share out among the jobs. A run uses the first GPU that it sees, so each job is shown only one."""
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        # CUDA ignores the first invalid entry and all that follow it.
        return re.findall(r"[^,\s]+", re.split(r"(?:^|,)\s*-", os.environ["CUDA_VISIBLE_DEVICES"])[0])
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True, timeout=60).stdout
        return [str(index) for index in range(len(re.findall(r"^GPU \d+", listing, re.MULTILINE)))]
    return []
