"""Times training, a stop on a signal and a resume, in this checkout and in another, in turns.

Run it on a machine that does nothing else:  git worktree add OTHER COMMIT; scripts/python scripts/bench_resume.py OTHER
"""

import argparse
import signal
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import runner
from runner.storage.finding import open_checkpoint
from runner.storage.saved_run import SavedRun
from runner.system import machine
from runner.system.errors import EXIT_STOPPED
from runner.system.project import ROOT
from scripts.support.trials import RUNNER, flags_for, positive, run_main


class Work(NamedTuple):
    """It is timed from step `first` to `last`, which have four saves between them."""

    flags: list[str]
    first: int
    last: int


_QUIET = ("Evaluation.every=None", "Run.log_every=100")
WORK = {
    "CartPole": Work(flags_for("classic/dqn", *_QUIET), 5000, 85_000),
    "Pong": Work(flags_for("dqn", *_QUIET, "DQN.warmup_steps=400"), 1000, 7000),
}
# A resume is timed until the log is this far beyond the save, which is further than any witness.
_BEYOND = {"CartPole": 5000, "Pong": 600}


def seconds_until(step: int, command: list[str], checkout: Path, run: Path) -> tuple[float, float]:
    """From the command to that step, and from a SIGTERM there to the exit."""
    began = time.monotonic()
    with subprocess.Popen(command, cwd=checkout, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and SavedRun(run).last_logged_step() < step:
            time.sleep(0.05)
        reached = time.monotonic()
        process.send_signal(signal.SIGTERM)
        messages = process.communicate()[1]
    if process.returncode != EXIT_STOPPED or "ehears" in messages:
        raise SystemExit(messages)
    return reached - began, time.monotonic() - reached


def measure(name: str, checkout: Path) -> tuple[float, float, float]:
    flags, first, last = WORK[name]
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        command = [
            *RUNNER,
            *flags,
            f"--base_dir={run}",
            "--steps=10000000",
            f"--checkpoint_every={(last - first) // 4}",
        ]
        _, stopping = seconds_until(last, command, checkout, run)
        times = {line["step"]: line["time"] for line in runner.read_metrics(run, "train")}
        saved = open_checkpoint(run).record.step
        resuming, _ = seconds_until(saved + _BEYOND[name], command, checkout, run)
    return (last - first) / (times[last] - times[first]), stopping, resuming


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the checkout to compare with")
    parser.add_argument("--runs", type=positive, default=5)
    flags = parser.parse_args()
    print(f"On {machine.cores()} cores of {machine.cpu_model()}, as the median of {flags.runs} runs")
    for name in WORK:
        pairs = [(measure(name, flags.other), measure(name, ROOT)) for _ in range(flags.runs)]
        for label, results in zip(("other", "here"), zip(*pairs, strict=True), strict=True):
            speeds, stops, resumes = zip(*results, strict=True)
            speed = f"{statistics.median(speeds):,.0f} steps/s ({min(speeds):,.0f} to {max(speeds):,.0f})"
            times = f"a stop {statistics.median(stops):.1f} s, a resume {statistics.median(resumes):.1f} s"
            print(f"{name}, {label}: {speed}, {times}", flush=True)


if __name__ == "__main__":
    run_main(main)
