"""Times resumes of runs that have grown: in their log, in their agent's episodes, and in their environments' past.

Each figure is the processor time of a command that resumes a run on CartPole, trains one step on, and saves.
"""

import argparse
import json
import os
import resource
import shutil
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

from runner.storage.layout import METRICS
from runner.system.project import ROOT
from scripts.support import hoarding_agents
from scripts.support.trials import RUNNER, output_of, positive, run_main

EPISODES, ENVS = 10_000, 1024


class Run:
    """A new one in the working folder, trained by the code in `checkout`."""

    def __init__(self, checkout: Path, steps: int, *bindings: str) -> None:
        self.path, self._checkout, self._steps = Path(tempfile.mkdtemp(dir=".")), checkout, steps
        common = ("import hoarding_agents", "Environment.id = 'CartPole-v1'")
        Path("run.gin").write_text("\n".join([*common, "Checkpoints.every = '1h'", *bindings]))
        self.train_on()

    def train_on(self) -> float:
        began = _children_seconds()
        flags = ("--gin", "run.gin", "--base_dir", self.path, "--steps", self._steps + 1, "--json")
        result = output_of(*RUNNER, *flags, variables={"PYTHONPATH": str(self._checkout)})
        self._steps = json.loads(result)["step"]
        return _children_seconds() - began

    def seconds(self, runs: int, before: Callable[[], object] = lambda: None) -> str:
        times = []
        for _ in range(runs):
            before()
            times.append(self.train_on())
        return f"{statistics.median(times):.1f} s"


def _children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def log(checkout: Path, runs: int) -> None:
    for count in (1000, 1_000_000):
        run = Run(checkout, 1000, "Run.agent = @Found")
        path, line = run.path / METRICS, {"kind": "episode", "time": 1.8e9, "return": 21.0, "length": 21}
        earlier = (json.dumps({"step": 1000 * index // count} | line) + "\n" for index in range(count))
        path.write_text("".join(earlier) + path.read_text())
        first, stopped = run.seconds(1), run.seconds(runs)
        touched = run.seconds(runs, path.touch)  # It then takes the same way as after a kill.
        print(f"{count:,} lines: {first} without an index, {stopped} after a stop, {touched} after a kill", flush=True)


def episodes(checkout: Path, runs: int) -> None:
    for agent in ("Given", "InBlobs", "Found"):
        run = Run(checkout, 100, f"Run.agent = @{agent}", f"{agent}.episodes = {EPISODES}")
        seconds = run.seconds(runs)
        files = len(os.listdir(max(run.path.glob("checkpoints/step-*"))))
        print(f"{EPISODES:,} episodes, {agent}: {seconds}, {files:,} files in a checkpoint", flush=True)


def envs(checkout: Path, runs: int) -> None:
    for steps in (190, 1990):
        run = Run(checkout, ENVS * steps, "Run.agent = @Found", f"Environment.count = {ENVS}")
        print(f"{ENVS:,} environments of {steps:,} steps each: {run.seconds(runs)}", flush=True)


def main() -> None:
    works = {each.__name__: each for each in (log, episodes, envs)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkout", type=Path, default=ROOT, help="another checkout to time")
    parser.add_argument("--work", choices=works)
    parser.add_argument("--runs", type=positive, default=3)
    flags = parser.parse_args()
    checkout = flags.checkout.resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        shutil.copy(hoarding_agents.__file__, folder)  # There it counts as a user's code in any checkout.
        for name in [flags.work] if flags.work else works:
            works[name](checkout, flags.runs)


if __name__ == "__main__":
    run_main(main)
