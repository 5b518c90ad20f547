"""Checks that each classic config reaches an evaluation return of 475 on CartPole-v1 within 100,000 steps.

Usage: scripts/python scripts/check_learning.py [--jobs N] [AGENT...]
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TARGET_RETURN = 475
MAX_STEPS = 100_000
SEEDS = range(5)
SEEDS_NEEDED = 4


def first_success(run: Path) -> int | None:
    with contextlib.suppress(FileNotFoundError):
        # The last line may still be being written.
        for line in map(json.loads, (run / "metrics.jsonl").read_text().split("\n")[:-1]):
            if line["kind"] == "eval" and line["return"] >= TARGET_RETURN:
                return line["step"]
    return None


def steps_to_target(agent: str, seed: int) -> int | None:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--gin", f"configs/classic/{agent}.gin", "--seed", str(seed), "--steps", str(MAX_STEPS)]
        command = [sys.executable, "-m", "runner", *flags, "--base_dir", folder]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            assert process.stderr is not None
            messages = []
            for message in process.stderr:
                messages.append(message)
                if first_success(Path(folder)):
                    process.terminate()
        if process.returncode not in (0, 75):
            sys.exit(f"{agent} with seed {seed} failed:\n{''.join(messages)}")
        return first_success(Path(folder))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agents", nargs="*", default=["dqn", "c51", "rainbow"])
    parser.add_argument("--jobs", type=int, default=1)
    flags = parser.parse_args()
    passed = True
    with ThreadPoolExecutor(flags.jobs) as pool:
        for agent in flags.agents:
            steps = list(pool.map(steps_to_target, [agent] * len(SEEDS), SEEDS))
            reached = sum(step is not None for step in steps)
            passed &= reached >= SEEDS_NEEDED
            by_seed = ", ".join("never" if step is None else f"{step:,}" for step in steps)
            print(f"{agent}: {reached} of {len(SEEDS)} seeds reach {TARGET_RETURN}, at steps {by_seed}", flush=True)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
