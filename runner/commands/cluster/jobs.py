"""Starts the runs of a sweep: on this machine some at a time, or as Slurm arrays."""

import collections
import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from runner.commands.cluster.survey import Survey
from runner.storage.layout import SWEEP, Failure
from runner.storage.run_folder import RunFolder
from runner.storage.saved_run import SavedRun
from runner.system import disk
from runner.system.console import say
from runner.system.errors import EXIT_STOPPED, BusyError, UsageError, require
from runner.system.stopping import Stop

MAX_RUNS = 100_000

_POLL_SECONDS = 0.05

MAX_ARRAY_SIZE = 1000  # Within Slurm's default.

_JOB_SCRIPT = Path(__file__).with_name("slurm.sbatch")
_SECONDS_TO_COMPLETE = 90
# The job script reads these variables. If the sweep is submitted from inside another job, that job's values would
# mislead the script.
_OF_ANOTHER_JOB = re.compile(r"SLURM_(JOB_(GPUS|END_TIME)|GPUS.*|RESTART_COUNT)")


class Job(NamedTuple):
    """One run to start. `flags` are the training flags other than gin bindings."""

    run: Path
    flags: list[str]
    mirror: str | None = None  # The sweep's, in which each run has its own.

    @property
    def config(self) -> Path:
        return self.run.parent / SWEEP / "configs" / f"{self.run.name}.gin"

    @property
    def log(self) -> Path:
        return self.run.parent / SWEEP / "logs" / f"{self.run.name}.log"

    @property
    def arguments(self) -> list[str]:
        mirror = [f"--mirror={self.mirror}/{self.run.name}"] if self.mirror else []
        return ["--gin", str(self.config.absolute()), "--base_dir", str(self.run.absolute()), *mirror, *self.flags]


def variables_for(code: Path) -> dict[str, str]:
    """The environment variables that make a job's `$RUNNER_PYTHON -m runner` import from `code` first."""
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return {
        "RUNNER_PYTHON": os.environ.get("RUNNER_PYTHON") or sys.executable,
        "PYTHONPATH": os.pathsep.join([str(code), ".", *inherited]),
        "PYTHONSAFEPATH": "1",  # Or the working folder, which may be the checkout, would come first.
    }


def run_here(jobs: Sequence[Job], slots: int, variables: Mapping[str, str], stop: Stop) -> None:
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
    if exit_status not in (0, EXIT_STOPPED, BusyError.exit_status) and not SavedRun(job.run).last_failure():
        how = f"killed: {signal.strsignal(-exit_status)}" if exit_status < 0 else f"exit status {exit_status}"
        RunFolder(job.run).note_failure(Failure(exit_status if exit_status > 0 else 1, how))
    status = Survey().status(SavedRun(job.run))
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


def new_array_name(root: Path) -> str:
    """A unique array name. Jobs are tracked by name, not by id, so that they can be recorded before submission."""
    return f"{re.sub(r'[^A-Za-z0-9_]+', '-', root.resolve().name)[:30].strip('-') or 'sweep'}-{uuid.uuid4().hex[:8]}"


def submit_array(
    name: str, jobs: Sequence[Job], variables: Mapping[str, str], options: Sequence[str], limit: int | None
) -> str:
    """Submits the jobs as one array, and returns its id. `limit` is how many of its tasks may run at once."""
    folder = (jobs[0].run.parent / SWEEP / "slurm").absolute()
    script = folder / f"{name}.sbatch"
    with disk.writing(folder):
        disk.make_folder(folder)
        disk.replace_file(script, os.fsencode(_script(jobs, {**variables, "RUNNER_CRASH_NOTES": str(folder)})))
    array = f"0-{len(jobs) - 1}{f'%{limit}' if limit else ''}"
    # In this path Slurm expands % and drops backslashes.
    output = os.devnull if "\\" in str(folder) else f"{str(folder).replace('%', '%%')}/%A_%a.out"
    ours = [f"--job-name={name}", f"--array={array}", f"--output={output}", "--parsable"]
    return _call("sbatch", *options, *ours, str(script)).strip().rpartition("\n")[2].partition(";")[0]


def _script(jobs: Sequence[Job], variables: Mapping[str, str]) -> str:
    """The job script, with lines after its directives that give each task its arguments."""
    lines = _JOB_SCRIPT.read_text().splitlines()
    body = 1 + max(number for number, line in enumerate(lines) if line.startswith("#SBATCH"))
    prelude = ["", "case $SLURM_ARRAY_TASK_ID in"]
    for task, job in enumerate(jobs):
        prelude += [
            f"{task}) exec >>{shlex.quote(str(job.log.absolute()))} 2>&1; set -- {shlex.join(job.arguments)} ;;"
        ]
    prelude += ["esac", f"cd {shlex.quote(os.getcwd())} || exit 2"]
    prelude += [f"export {key}={shlex.quote(value)}" for key, value in variables.items()]
    return "\n".join([*lines[:body], *prelude, *lines[body:], ""])


def queued_tasks(arrays: Collection[str]) -> dict[tuple[str, int], str]:
    """A description of each pending or running task, by its array's name and its index."""
    deadline, is_announced = time.monotonic() + _SECONDS_TO_COMPLETE, False
    while True:
        query = ["--noheader", "--all", "--array", f"--name={','.join(arrays)}", "--states=all"]
        rows = [line.split("|", 4) for line in _call("squeue", *query, "--format=%j|%K|%t|%i|%r").splitlines()]
        # Until a job has ended, one that was cancelled looks like one that is being requeued.
        if all(row[2] != "CG" for row in rows) or time.monotonic() > deadline:
            break
        if not is_announced:
            say("Waiting for jobs that are just ending.")
        is_announced = True
        time.sleep(2)
    ended = ("BF", "CA", "CD", "DL", "F", "NF", "OOM", "PR", "TO")
    return {
        (name, int(task)): f"Slurm job {job}" if reason == "None" else f"Slurm job {job} ({reason})"
        for name, task, state, job, reason in rows
        if state not in ended and task.isdigit()
    }


def _call(*command: str) -> str:
    # SQUEUE_* would narrow the listing, and a job that is not seen is submitted again.
    env = {
        key: value
        for key, value in os.environ.items()
        if not key.startswith("SQUEUE_") and not _OF_ANOTHER_JOB.fullmatch(key)
    }
    try:
        done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    except OSError as error:
        raise UsageError(f"Cannot start {command[0]}: {error.strerror}.") from None
    require(not done.returncode, f"{command[0]} failed:\n{done.stderr.strip()}\nFix this, and run the command again.")
    return done.stdout
