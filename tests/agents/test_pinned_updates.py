"""Each shipped agent's first updates are pinned, so that no release changes them unnoticed.

A run that is resumed under a release that changes them is refused. If that is meant, say so in CHANGELOG.md, and write
the new values with PIN=1.
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from runner.storage.finding import open_checkpoint
from tests.support.harness import bind, metrics, thorough
from tests.support.small_runs import SMALL, SMALL_ACKTR, small

PINNED = Path(__file__).parents[1] / "fixtures" / "pinned_updates"
# Where a truncated factor is singular, each processor's rounding picks other eigenvectors. The LSTM's are at any rank.
# The damping keeps the updates from amplifying other rounding.
ACKTR = [*SMALL, *SMALL_ACKTR, *bind("KFAC.statistics_rows=9", "KFAC.rank=2", "KFAC.damping=0.3")]
FLAGS = {name: small(name, 2) for name in ("classic/dqn", "classic/c51", "classic/rainbow", "qr_dqn")} | {
    "classic/acktr": ["--gin", "configs/classic/acktr.gin", *ACKTR],
    "classic/acktr_lstm": ["--gin", "configs/classic/acktr_lstm.gin", *ACKTR, *bind("KFAC.rank=100")],
    "a2c": ["--gin", "configs/a2c.gin", "--env", "CartPole-v1", *SMALL],
}


@pytest.mark.parametrize(
    "name", [name if name in ("classic/rainbow", "classic/acktr") else thorough(name) for name in FLAGS]
)
def test_the_first_updates(cli, name):
    often = bind("Run.log_every=10", "Evaluation.every=None", "Checkpoints.every=1000")
    cli(*FLAGS[name], *often, "--base_dir", "run", "--steps", 80)
    first, last = (open_checkpoint(cli.cwd / "run", step).read_policy() for step in (0, None))
    found = {f"{key} moved": float(np.linalg.norm(last[key] - first[key])) for key in first}
    for line in metrics(cli.cwd / "run", "train"):
        found |= {f"{key} at {line['step']}": value for key, value in line.items() if key not in ("step", "kind")}
    file = PINNED / f"{Path(name).name}.json"
    if os.environ.get("PIN"):
        file.write_text(json.dumps({key: float(f"{value:.6g}") for key, value in found.items()}, indent=1) + "\n")
    assert any("loss" in key for key in found)
    assert found == pytest.approx(json.loads(file.read_text()), rel=2e-3, abs=1e-5)
