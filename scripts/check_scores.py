"""Trains the shipped configs to published results, and kills and resumes each run twice along the way.

Usage: scripts/python scripts/check_scores.py [--jobs N] [--base_dir DIR] [NAME]...

It takes hours. Stop it at will: the same command goes on. A finished run is recorded in docs/scores/ and is not
trained again, unless its record is deleted along with its folder.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from published import BENCHMARKS, Benchmark

RECORDS = Path(__file__).parents[1] / "docs" / "scores"
RUNNER = (sys.executable, "-m", "runner")
KILL_AT_SHARES = (1 / 3, 2 / 3)
CHECKPOINTS_PER_RUN = 200
CURVE_POINTS = 20


def train(benchmark: Benchmark, seed: int, run: Path) -> None:
    command = [
        *(*RUNNER, "--gin", f"configs/{benchmark.config}.gin", "--env", benchmark.env, "--seed", str(seed)),
        *("--steps", str(benchmark.steps), "--checkpoint_every", str(benchmark.steps // CHECKPOINTS_PER_RUN)),
        *("--gin_bindings", "Evaluation.every=None", "--base_dir", str(run)),
    ]
    # Between two checkpoints, so that each kill loses work.
    marks = [share * benchmark.steps for share in KILL_AT_SHARES]
    run.parent.mkdir(parents=True, exist_ok=True)
    messages = run.parent / f"{run.name}.log"
    with messages.open("a") as log:
        for mark in (mark for mark in marks if mark > _step(run)):
            with subprocess.Popen(command, stderr=log) as process:
                while process.poll() is None and _step(run) < mark:
                    time.sleep(0.5)
                process.kill()
        if subprocess.run(command, stderr=log, check=False).returncode:
            sys.exit(f"{run} stopped before its end. See {messages}, then start this script again.")


def _step(run: Path) -> int:
    try:
        with (run / "metrics.jsonl").open("rb") as log:
            log.seek(max(0, log.seek(0, 2) - 4096))
            return json.loads(log.read().split(b"\n")[-2])["step"]
    except (FileNotFoundError, IndexError):
        return 0
