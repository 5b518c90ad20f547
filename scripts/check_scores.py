"""Trains the shipped configs to published results, and kills and resumes each run twice along the way.

Usage: scripts/python scripts/check_scores.py [--jobs N] [--base_dir DIR] [NAME]...

It takes hours. Stop it at will: the same command goes on. A finished run is recorded in docs/scores/ and is not
trained again, unless its record is deleted along with its folder.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import runner
from runner.storage.saved_run import SavedRun
from scripts import score_page
from scripts.support.published import BENCHMARKS, Benchmark
from scripts.support.trials import RUNNER, flags_for, kill_at, output_of, positive, run_main

KILL_AT_SHARES = (1 / 3, 2 / 3)
CHECKPOINTS_PER_RUN = 200
CURVE_POINTS = 20


def train(benchmark: Benchmark, seed: int, run: Path) -> None:
    command = [
        *(*RUNNER, *flags_for(benchmark.config, "Evaluation.every=None"), "--env", benchmark.env, "--seed", str(seed)),
        *("--steps", str(benchmark.steps), "--checkpoint_every", str(benchmark.steps // CHECKPOINTS_PER_RUN)),
        *("--base_dir", str(run)),
    ]
    marks = [share * benchmark.steps for share in KILL_AT_SHARES]
    run.parent.mkdir(parents=True, exist_ok=True)
    messages = run.parent / f"{run.name}.log"
    with messages.open("a") as log:
        for mark in (mark for mark in marks if mark > SavedRun(run).last_logged_step()):
            kill_at(mark, command, run, log)
        if subprocess.run(command, stderr=log, check=False).returncode:
            sys.exit(f"{run} stopped before its end. See {messages}, then start this script again.")


def measure(benchmark: Benchmark, seed: int, run: Path) -> dict[str, Any]:
    games = [(line["step"], line["return"]) for line in runner.read_metrics(run, "episode")]
    if benchmark.episodes:
        returns = _ask("eval", run, "--episodes", benchmark.episodes, "--seed", seed)["returns"]
    elif benchmark.last_steps:
        returns = [score for step, score in games if step > benchmark.steps - benchmark.last_steps]
    else:
        returns = [score for _, score in games[-benchmark.last_games :]]
    periods = itertools.groupby(
        games, lambda game: min(1 + (game[0] - 1) * CURVE_POINTS // benchmark.steps, CURVE_POINTS)
    )
    saved = _ask("inspect", run)
    return {
        "score": round(statistics.fmean(returns), 2),
        "games": len(returns),
        "resumed_at": [event["step"] for event in saved["history"] if event["event"] == "resume"],
        "cpu": saved["fingerprint"]["cpu"],
        "curve": {
            period * benchmark.steps // CURVE_POINTS: round(statistics.fmean(score for _, score in played), 2)
            for period, played in periods
        },
    }


def _ask(*arguments: object) -> Any:
    return json.loads(output_of(*RUNNER, *arguments, "--json"))


def complete(benchmark: Benchmark, seed: int, base_dir: Path) -> None:
    record = benchmark.record(seed)
    if not record.exists():
        run = base_dir / record.stem
        print(f"Training {run}.", flush=True)
        train(benchmark, seed, run)
        record.write_text(json.dumps(measure(benchmark, seed, run), indent=1) + "\n")


def main() -> int:
    by_name = {benchmark.name: benchmark for benchmark in BENCHMARKS}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", metavar="NAME", nargs="*", default=by_name, help=f"of {', '.join(by_name)}")
    parser.add_argument("--jobs", type=positive, default=1, help="runs at a time")
    parser.add_argument("--base_dir", type=Path, default=Path("runs/scores"))
    flags = parser.parse_args()
    if unknown := set(flags.names) - set(by_name):
        parser.error(f"there is no benchmark {', '.join(sorted(unknown))}. Choose from {', '.join(by_name)}.")
    chosen = [by_name[name] for name in flags.names]
    with ThreadPoolExecutor(flags.jobs) as pool:
        runs = [pool.submit(complete, each, seed, flags.base_dir) for each in chosen for seed in each.seeds]
    for run in runs:
        run.result()
    score_page.write()
    print(score_page.table(chosen))
    return 0 if all(each.is_reached() for each in chosen) else 1


if __name__ == "__main__":
    run_main(main)
