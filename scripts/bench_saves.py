"""Measures what checkpoints cost a run with a full replay: time, memory and disk. Linux only.

It trains each RUN on for a few thousand steps. scripts/filled_run.py makes such runs.
"""

import argparse
import contextlib
import importlib
import io
import multiprocessing
import os
import resource
import statistics
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from runner.storage.finding import open_checkpoint
from runner.storage.saved_run import SavedRun

os.environ |= {"OPENBLAS_NUM_THREADS": "1", "TF_ENABLE_ONEDNN_OPTS": "1", "TF_CPP_MIN_LOG_LEVEL": "2"}

from runner.commands import main as cli
from runner.envs.group import EnvGroup
from runner.system import machine
from runner.training.loop import Loop
from scripts.support.trials import in_own_process, run_main

# Periods with a save take turns with periods without one. The first two hold the compilation.
PERIOD_STEPS = 160
PERIODS = 2 + 12


def train_on(run: Path, steps: int, *flags: str) -> None:
    target = open_checkpoint(run).record.step + steps
    with contextlib.redirect_stderr(io.StringIO()) as messages:
        status = cli.main(["--base_dir", str(run), "--steps", str(target), "--device=cpu", *flags])
    if status:
        raise SystemExit(f"{messages.getvalue()}Resuming {run} gave the exit status {status}.")


def timed(owner: type, name: str, spans: dict[str, list[tuple[float, float]]]) -> None:
    method = getattr(owner, name)

    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        start = time.time()
        result = method(*arguments, **keywords)
        spans[name].append((start, time.time() - start))
        return result

    setattr(owner, name, wrapper)


def measure(run: Path) -> None:
    importlib.import_module("tensorflow")
    spans: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for owner, name in ((Loop, "save"), (Loop, "__init__"), (EnvGroup, "restore")):
        timed(owner, name, spans)
    start, step = time.time(), open_checkpoint(run).record.step
    steps = PERIODS * PERIOD_STEPS + -step % (2 * PERIOD_STEPS)
    train_on(run, steps, f"--checkpoint_every={2 * PERIOD_STEPS}", f"--gin_bindings=Run.log_every={PERIOD_STEPS}")

    lines = [line for line in SavedRun(run).lines() if "loss" in line]
    seconds = [PERIOD_STEPS / line["time_steps_per_second"] for line in lines[2 - PERIODS :]]
    saving, plain = statistics.median(seconds[::2]), statistics.median(seconds[1::2])
    pauses, replaying = [length for _, length in spans["save"][1:]], spans["restore"][0][1]
    resuming = spans["__init__"][0][0] - start - replaying
    print(f"  {PERIOD_STEPS / plain:.1f} steps/s")
    print(f"  a save pauses the loop {statistics.median(pauses) * 1000:.0f} ms, at most {max(pauses) * 1000:.0f} ms")
    print(f"  a save costs {saving - plain:.2f} s in all, or {(saving - plain) / 60:.2%} at one a minute")
    print(f"  resuming takes {resuming:.1f} s, and the open episode {replaying:.1f} s")
    print(f"  peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB", flush=True)


def disk_use(run: Path) -> str:
    blocks = {found.st_ino: found.st_blocks for found in map(Path.lstat, run.rglob("*"))}
    return f"{sum(blocks.values()) * 512 / 1e9:.2f} GB and {len(blocks)} inodes on disk"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", metavar="RUN", nargs="+", type=Path)
    parser.add_argument("--restarts", type=int, help="time nothing, but restart this often and show the disk use")
    flags = parser.parse_args()
    print(f"On {machine.cores()} cores of {machine.cpu_model()}")
    multiprocessing.set_forkserver_preload(["tensorflow"])
    for run in flags.runs:
        print(f"{run}, at step {open_checkpoint(run).record.step:,}", flush=True)
        if flags.restarts is None:
            in_own_process("spawn", measure, run)
        for _ in range(flags.restarts or 0):
            in_own_process("forkserver", train_on, run, 1)
        print(f"  {disk_use(run)}")


if __name__ == "__main__":
    run_main(main)
