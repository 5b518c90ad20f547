"""Submits a sweep's jobs as Slurm arrays, and asks which of them Slurm still has."""

import os
import re
import shlex
import shutil
import subprocess
import time
import uuid
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from runner.commands.cluster.jobs import Job
from runner.storage.run_folder import SWEEP
from runner.system import disk
from runner.system.console import say
from runner.system.errors import UsageError, require

MAX_ARRAY_SIZE = 1000  # Within Slurm's default.

_JOB_SCRIPT = Path(__file__).with_name("slurm.sbatch")
_SECONDS_TO_COMPLETE = 90
# The job script reads these variables. If the sweep is submitted from inside another job, that job's values would
# mislead the script.
_OF_ANOTHER_JOB = re.compile(r"SLURM_(JOB_(GPUS|END_TIME)|GPUS.*|RESTART_COUNT)")


def require_installed() -> None:
    require(shutil.which("sbatch"), "--slurm: there is no sbatch here. Use a login node, or leave out --slurm.")


def new_array_name(root: Path) -> str:
    """A unique array name. Jobs are tracked by name, not by id, so that they can be recorded before submission."""
    return f"{re.sub(r'[^A-Za-z0-9_]+', '-', root.resolve().name)[:30].strip('-') or 'sweep'}-{uuid.uuid4().hex[:8]}"


def submit(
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


def queued(arrays: Collection[str]) -> dict[tuple[str, int], str]:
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
