"""Jobs and sweeps on a real Slurm.

Slurm takes up to a minute to act, so the scenarios all run at once, in one test. It fails with those that failed.
RUNNER_TEST_SCENARIO picks some by a part of their name.
"""

import concurrent.futures
import contextlib
import datetime
import functools
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from scripts import slurm_local
from tests.support import own_loops
from tests.support.clusters import (
    HELD,
    TOY,
    events,
    hold,
    is_held,
    release,
    states,
    wait_for,
    warm_variables,
    writer_pid,
)
from tests.support.harness import PROJECT, Cli, assert_twins, latest


class Site:
    """A user of the cluster, in a folder of their own."""

    def __init__(self, folder, env, twin):
        self.folder, self.env, self.twin, self.run = folder, env, twin, folder / "run"
        (folder / "logs").mkdir(parents=True)
        self.cli = Cli(folder, folder / "logs")

    def call(self, *command, env=None):
        options = {"cwd": self.folder, "env": os.environ | self.env | (env or {}), "text": True}
        return subprocess.check_output(list(map(str, command)), **options).strip()

    def submit(self, *options, flags=("--env", HELD), cold=False):
        """With `cold`, the job starts Python itself, as outside a test."""
        script = (PROJECT / "scripts" / "slurm.sbatch", *TOY, "--base_dir", "run", *flags)
        env = {"RUNNER_PYTHON": sys.executable} if cold else {}
        return self.call("sbatch", "--parsable", "--output=log", *options, *script, env=env)

    def submit_held(self, *options, **more):
        hold(self.folder, "run")
        job = self.submit(*options, **more)
        self.until(lambda: is_held(self.run))
        return job

    @property
    def log(self):
        logs = [*self.folder.glob("log"), *self.folder.glob("*/.sweep/logs/*")]
        return "".join(log.read_text() for log in logs)

    def until(self, condition):
        wait_for(condition, lambda: f"{self.log}{self.call('squeue', '--format=%i %T %r %S %Z')}")

    def ending(self, job):
        """Waits for the job, and returns its state and its number of restarts."""
        wait_for(lambda: not self.call("squeue", "--noheader", f"--jobs={job}"), lambda: self.log, pause=1)
        return self.shown(job, "JobState"), int(self.shown(job, "Restarts"))

    def shown(self, job, key):
        return re.search(rf"\b{key}=(\S+)", self.call("scontrol", "show", "job", job))[1]

    def start_now(self, job):
        """Skips a requeued job's wait. Slurm holds a job that it launches in the second in which it last ended."""
        self.until(lambda: self.shown(job, "JobState") == "PENDING")
        time.sleep(3)
        self.call("scontrol", "update", f"JobId={job}", "StartTime=now")

    def finishes_like_the_twin(self, job, after):
        """Lets the run go once its log says `after`."""
        self.until(lambda: re.search(after, self.log))
        release(self.folder, "run")
        state, restarts = self.ending(job)
        assert state == "COMPLETED" and restarts >= 1, self.log
        assert events(self.run)[:2] == ["start", "resume"], self.log
        assert "start 1," in self.log and "start 2," in self.log, "The output was not appended."
        assert_twins(self.twin, self.run)


def time_limit(site):
    hold(site.folder, "run")
    job = site.submit("--time=1")
    site.finishes_like_the_twin(job, after=r"Stopped by (SIGUSR1|--max_time) at step \d+, and saved")


def time_limit_without_warning(site):
    job = site.submit_held("--time=20", "--signal=B:CONT@1")
    site.call("scontrol", "update", f"JobId={job}", "TimeLimit=0:01", "EndTime=now+2seconds")
    site.finishes_like_the_twin(job, after="Stopped by SIGTERM")
    assert "DUE TO TIME LIMIT" in site.log


def warning_signal(site):
    job = site.submit_held(cold=True)
    site.call("scancel", "--batch", "--signal=USR1", job)
    site.finishes_like_the_twin(job, after=r"Stopped by SIGUSR1 at step \d+, and saved")


def requeued_by_scontrol(site):
    job = site.submit_held()
    site.call("scontrol", "requeue", job)
    site.finishes_like_the_twin(job, after="Stopped by SIGTERM")


def preempted(site):
    job = site.submit_held("--partition=preemptible", "--gres=token:1")
    site.call("sbatch", "--gres=token:1", "--output=/dev/null", "--wrap=true")
    site.finishes_like_the_twin(job, after="Stopped by SIGTERM")
    assert "DUE TO PREEMPTION" in site.log


def killed_outright(site):
    job = site.submit_held(cold=True)
    os.kill(writer_pid(site.run), signal.SIGKILL)
    site.finishes_like_the_twin(job, after="Exit status 137")


def killed_with_its_script(site):
    job = site.submit_held()
    rows = [line.split() for line in site.call("scontrol", "listpids", job).splitlines()[1:]]
    for pid, *_ in sorted(rows, key=lambda row: row[3] != "0"):  # The script first.
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    assert site.ending(job) == ("FAILED", 0)
    site.until(lambda: states(site.run) == {"run": "crashed"})
    release(site.folder, "run")
    assert site.ending(site.submit()) == ("COMPLETED", 0)
    assert_twins(site.twin, site.run)


def a_refusal_is_not_requeued(site):
    shutil.copytree(site.twin, site.run)
    assert site.ending(site.submit(flags=("--seed", 1))) == ("FAILED", 0)
    assert "Cannot resume" in site.log
    assert site.ending(site.submit(flags=("--fresh",))) == ("FAILED", 0)
    assert_twins(site.twin, site.run)


def a_crash_is_requeued_twice(site):
    assert site.ending(site.submit(flags=("--env", "toy_cluster:Killed-v0"))) == ("FAILED", 2)
    assert not list(site.folder.glob("*.crashes"))


def a_mirror_that_is_down_is_tried_again_later(site):
    (site.folder / "drive").mkdir()
    job = site.submit_held(flags=("--env", HELD, "--mirror", "drive/mirror"))
    (site.folder / "drive").rename(site.folder / "away")
    site.call("scontrol", "requeue", job)
    site.until(lambda: "It waits 1 min" in site.log and site.shown(job, "JobState") == "PENDING")
    submitted, due = (datetime.datetime.fromisoformat(site.shown(job, key)) for key in ("SubmitTime", "EligibleTime"))
    assert due - submitted >= datetime.timedelta(minutes=1) and "Cannot reach the mirror" in site.log
    (site.folder / "away").rename(site.folder / "drive")
    site.start_now(job)
    site.finishes_like_the_twin(job, after="start 3,")


def a_mirror_that_stays_down_ends_the_job(site):
    job = site.submit("--array=0", flags=("--mirror=drive/mirror",)) + "_0"
    site.until(lambda: "It waits 1 min" in site.log)
    (site.folder / f"slurm-{job}.crashes").write_text("4\n" * 9)
    site.start_now(job)
    assert site.ending(job) == ("FAILED", 1)


def a_gpu_job_does_not_fall_back(site):
    job = site.submit("--gres=gpu:1", "--export=ALL,CUDA_VISIBLE_DEVICES=", flags=("--device", "auto"))
    assert site.ending(job) == ("FAILED", 0)
    assert "--device gpu: " in site.log and not site.run.exists()


def max_time_follows_the_limit(site):
    echo = {"RUNNER_PYTHON": "echo"}
    script = PROJECT / "scripts" / "slurm.sbatch"
    site.ending(site.call("sbatch", "--parsable", "--output=log", "--time=4:00:00", script, env=echo))
    assert 3 * 3600 < int(re.search(r"-m runner --max_time (\d+)s", site.log)[1]) <= 4 * 3600 - 120


def a_script_with_its_own_loop(site):
    waits = "if step == 100 and not os.path.exists('go'):\n    open('held', 'w').close()\n    time.sleep(5)"
    script = own_loops.copy(site.cli, "own_numpy.py", before="import os", inside=waits)
    command = ("sbatch", "--parsable", "--output=log", PROJECT / "scripts" / "slurm.sbatch", script, "--seed", 1)
    job = site.call(*command, env={"RUNNER_PYTHON": sys.executable})
    site.until((site.folder / "held").exists)
    site.call("scancel", "--batch", "--signal=USR1", job)
    (site.folder / "go").touch()
    site.start_now(job)
    assert site.ending(job) == ("COMPLETED", 1) and own_loops.proofs(site.run) == ["verified"], site.log
    assert own_loops.weights(site.cli(own_loops.without_the_runner(site.cli, script), "--seed", 1)) in site.log


def a_sweep_cancelled_halfway(site):
    root, note = site.folder / "a %j $HOME 'sweep'", """it's "$HOME" `id`"""
    config = site.folder / "toy.gin"
    config.write_text(f"include {str(TOY[1])!r}\nEnvironment.kwargs = {{'note': {note!r}}}\n")
    flags = ("--gin", config, "--env", HELD, "--seed", "0-3", "--base_dir", root)
    sweep = functools.partial(site.cli, "sweep", *flags, "--slurm", "--time", "30", "--mem", "1G", env=site.env)
    names = [f"toy-toy_cluster-held-v0-seed{seed}" for seed in (0, 1, 2, 3)]
    hold(site.folder, names[0], names[2])

    job = re.search(r"Slurm job (\d+)", sweep("--jobs", 2).out)[1]
    site.until(lambda: is_held(root / names[0]) and is_held(root / names[2]))
    again = sweep("--json").json
    assert [each["action"] for each in again] == ["leave", "skip", "leave", "leave"]
    site.call("scancel", job)
    site.until(lambda: list(states(root).values()) == ["stopped", "finished", "stopped", "pending"])
    release(site.folder, names[0], names[2])

    # The last task has the array's own id. Its requeue must not touch the others, nor see an edit.
    hold(site.folder, names[3])
    job = re.search(r"Submitted 3 runs as Slurm job (\d+)", sweep().out)[1]
    config.write_text("Not gin any more.")
    site.until(lambda: is_held(root / names[3]) and list(states(root).values()).count("finished") == 3)
    site.call("scancel", "--batch", "--signal=USR1", f"{job}_2")
    site.until(lambda: "Stopped by SIGUSR1" in site.log)
    release(site.folder, names[3])
    site.ending(job)

    assert "Nothing to submit" in sweep().out
    logs = [(root / ".sweep" / "logs" / f"{name}.log").read_text() for name in names]
    assert [(log.count("Finished"), log.count("Job ")) for log in logs] == [(1, 2), (1, 1), (1, 2), (1, 2)], logs
    assert set(states(root).values()) == {"finished"}
    assert latest(root / names[0]).record.fingerprint["config.Environment.kwargs"] == {"note": note}
    assert_twins(site.twin, root / names[0])
    assert "Invalid partition" in sweep("--steps", 700, "--partition", "nowhere", expect=2).err


SCENARIOS = (
    time_limit,
    a_sweep_cancelled_halfway,
    a_mirror_that_is_down_is_tried_again_later,
    time_limit_without_warning,
    a_crash_is_requeued_twice,
    requeued_by_scontrol,
    preempted,
    killed_outright,
    killed_with_its_script,
    warning_signal,
    a_refusal_is_not_requeued,
    a_mirror_that_stays_down_ends_the_job,
    a_gpu_job_does_not_fall_back,
    max_time_follows_the_limit,
    a_script_with_its_own_loop,
)


@pytest.fixture
def slurm():
    """Never the machine's own Slurm. .ci/run names the folder of one that it has started, so it never skips."""
    if started := os.environ.get("RUNNER_TEST_SLURM"):
        yield {"SLURM_CONF": f"{started}/slurm.conf"}
    elif reason := slurm_local.obstacle():
        pytest.skip(f"Slurm cannot run here: {reason}")
    else:
        with tempfile.TemporaryDirectory() as folder:
            slurm_local.start(Path(folder))
            yield {"SLURM_CONF": f"{folder}/slurm.conf"}
            slurm_local.stop(Path(folder))


@pytest.mark.thorough
def test_jobs_and_sweeps_survive_slurm(slurm, twin, tmp_path):
    chosen = [each for each in SCENARIOS if os.environ.get("RUNNER_TEST_SCENARIO", "") in each.__name__]
    with warm_variables() as warm, concurrent.futures.ThreadPoolExecutor(len(chosen)) as pool:
        outcomes = {each: pool.submit(each, Site(tmp_path / each.__name__, slurm | warm, twin)) for each in chosen}
        if failures := [outcome.exception() for outcome in outcomes.values() if outcome.exception()]:
            raise ExceptionGroup("Some scenarios failed.", failures)
