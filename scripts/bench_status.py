"""Times `status` on 1,000 copies of a run, each with a log of at least 1 MB.

scripts/python scripts/bench_status.py RUN
"""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from runner.storage.finding import find_runs
from runner.storage.layout import METRICS, Location
from scripts.support.trials import RUNNER, run_main

COPIES = 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    run = find_runs([Location(parser.parse_args().run)])[0].path
    if not (log := (run / METRICS).read_bytes()):
        parser.error(f"{run} has logged nothing yet. Train it for some steps first.")
    with tempfile.TemporaryDirectory() as folder:
        model = Path(shutil.copytree(run, Path(folder, "model")))
        (model / METRICS).write_bytes(log * (1 + 10**6 // len(log)))
        root = Path(folder, "runs")
        for number in range(COPIES):
            shutil.copytree(model, root / f"run{number}", copy_function=os.link)
        for _ in range(3):
            start, cpu_start = time.monotonic(), sum(os.times()[2:4])
            rows = json.loads(subprocess.check_output([*RUNNER, "status", root, "--json"]))
            print(
                f"{len(rows):,} runs: {time.monotonic() - start:.2f} s, {sum(os.times()[2:4]) - cpu_start:.2f} s of CPU"
            )


if __name__ == "__main__":
    run_main(main)
