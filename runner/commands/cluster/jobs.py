"""What it takes to start one run of a sweep, here or on Slurm."""

import os
import sys
from pathlib import Path
from typing import NamedTuple

from runner.storage.run_folder import SWEEP

MAX_RUNS = 100_000


class Job(NamedTuple):
    """One run to start. `flags` are the training flags other than gin bindings."""

    run: Path
    flags: list[str]
    mirror: str | None = None  # The sweep's, in which each run has its own.

    @property
    def config(self) -> Path:
        return self.run.parent / SWEEP / "configs" / f"{self.run.name}.gin"

    @property
    def log(self) -> Path:
        return self.run.parent / SWEEP / "logs" / f"{self.run.name}.log"

    @property
    def arguments(self) -> list[str]:
        mirror = [f"--mirror={self.mirror}/{self.run.name}"] if self.mirror else []
        return ["--gin", str(self.config.absolute()), "--base_dir", str(self.run.absolute()), *mirror, *self.flags]


def variables(code: Path) -> dict[str, str]:
    """The environment variables that make a job's `$RUNNER_PYTHON -m runner` import from `code` first."""
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return {
        "RUNNER_PYTHON": os.environ.get("RUNNER_PYTHON") or sys.executable,
        "PYTHONPATH": os.pathsep.join([str(code), ".", *inherited]),
        "PYTHONSAFEPATH": "1",  # Or the working folder, which may be the checkout, would come first.
    }
