"""Measures how far other rounding moves the numbers of a witness, by resuming runs with oneDNN switched off."""

import json
import shutil
import tempfile
from pathlib import Path

from runner.storage.finding import open_checkpoint
from runner.storage.saved_run import SavedRun
from scripts.support.trials import RUNNER, flags_for, output_of, run_main

RUNS: dict[str, tuple[int, tuple[str, ...]]] = {
    "dqn": (1000, ("DQN.warmup_steps=400",)),
    "rainbow": (600, ("Rainbow.warmup_steps=400",)),
    "acktr": (3200, ()),
}


_NEAR_ZERO = 0.01  # A smaller value is judged as if it had this size.


def numbers_of(run: Path, step: int) -> dict[tuple[int, str], float]:
    """Of the witness's first three updates, by row and name."""
    witness = SavedRun(run).witness_of(open_checkpoint(run, step))
    assert witness
    updates = [(index, row) for index, row in enumerate(witness["rows"]) if row.get("logged")][:3]
    logged = {(index, name): value for index, row in updates for name, value in row["logged"].items()}
    return logged | {(index, "the weights' change"): row["moved"] for index, row in updates if "moved" in row}


def main() -> None:
    for config, (step, bindings) in RUNS.items():
        with tempfile.TemporaryDirectory() as folder:
            one, other = Path(folder, "one"), Path(folder, "other")
            flags = flags_for(config, "Evaluation.every=None", *bindings)
            output_of(*RUNNER, *flags, "--base_dir", one, "--steps", step)
            shutil.copytree(one, other)
            resumed = ("--base_dir", other, "--steps", 2 * step, "--gin_bindings=Numerics.onednn=False")
            output_of(*RUNNER, *flags, *resumed)
            history = json.loads(output_of(*RUNNER, "inspect", other, "--json"))["history"]
            ours, theirs = (numbers_of(run, history[-1]["step"]) for run in (one, other))
        both = ours.keys() & theirs.keys()
        changes = [(abs(theirs[key] - ours[key]) / max(abs(ours[key]), _NEAR_ZERO), key[1]) for key in both]
        print(f"{config}: {history[-1]['witness']}; the largest relative change is %.1e, in %s" % max(changes))


if __name__ == "__main__":
    run_main(main)
