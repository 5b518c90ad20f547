"""Measures how far other rounding moves the numbers of a witness, by resuming runs with oneDNN switched off."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from runner.storage import witnesses
from runner.storage.checkpoint import locate
from scripts.support.trials import RUNNER, flags_for, output_of, run_main

RUNS: dict[str, tuple[int, tuple[str, ...]]] = {
    "dqn": (1000, ("DQN.warmup_steps=400",)),
    "rainbow": (600, ("Rainbow.warmup_steps=400",)),
    "acktr": (3200, ()),
}


def updates_of(run: Path, step: int) -> list[dict[str, Any]]:
    witness = witnesses.read(locate.open_checkpoint(run, step))
    assert witness
    return [
        row["logged"] | {"the weights' change": row["moved"]}
        for row in witness["rows"]
        if {"logged", "moved"} <= row.keys()
    ]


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
            pairs = zip(*(updates_of(run, history[-1]["step"]) for run in (one, other)), strict=False)
        changes = [(abs(theirs[name] / ours[name] - 1), name) for ours, theirs in pairs for name in ours if ours[name]]
        print(f"{config}: {history[-1]['witness']}; the largest relative change is %.1e, in %s" % max(changes))


if __name__ == "__main__":
    run_main(main)
