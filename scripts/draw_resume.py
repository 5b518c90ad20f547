"""Draws the README's picture: the curve of a run that was killed four times, on top of an unbroken run's.

Usage: scripts/python scripts/draw_resume.py
"""

import sys
import tempfile
from pathlib import Path

from matplotlib.figure import Figure

import runner
from scripts.support.published import DOCS
from scripts.support.trials import RUNNER, flags_for, kill_at, output_of, run_main

STEPS, KILLS = 20_000, (4000, 8000, 12_000, 16_000)
COMMAND = [*RUNNER, *flags_for("classic/rainbow", "Evaluation.every=None"), f"--steps={STEPS}"]


def curve(run: Path) -> tuple[list[int], list[float]]:
    episodes = runner.read_metrics(run, "episode")
    return [line["step"] for line in episodes], [line["return"] for line in episodes]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        unbroken, killed = Path(folder, "unbroken"), Path(folder, "killed")
        output_of(*COMMAND, "--base_dir", unbroken)
        command = [*COMMAND, "--checkpoint_every=1500", f"--base_dir={killed}"]
        for step in KILLS:
            kill_at(step, command, killed, sys.stderr)
        output_of(*command)
        figure = Figure(figsize=(8, 2.4), layout="constrained")
        axes = figure.subplots()
        axes.plot(*curve(unbroken), color="#9ecae1", linewidth=5, label="never stopped")
        axes.plot(*curve(killed), color="#a50f15", linewidth=1, label="killed four times, and started again")
    axes.vlines(KILLS, 0, 1, "grey", "dotted", label="kill -9", transform=axes.get_xaxis_transform())
    axes.set(xlabel="steps of Rainbow on CartPole", ylabel="episode return", xlim=(0, STEPS))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", framealpha=1)
    figure.savefig(DOCS / "images" / "resume.png", dpi=110)


if __name__ == "__main__":
    run_main(main)
