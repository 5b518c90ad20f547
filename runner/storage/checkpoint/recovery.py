"""Chooses the checkpoint from which a run resumes. Nothing here writes."""

import dataclasses
import os
import shlex
from pathlib import Path
from typing import Any

import numpy as np

from runner.config.binding import allow_imports_flag
from runner.interface.state import State
from runner.storage.checkpoint import catalog
from runner.storage.checkpoint.files import Checkpoint
from runner.system.console import say
from runner.system.errors import DamageError


@dataclasses.dataclass
class Recovered:
    checkpoint: Checkpoint
    policy: dict[str, np.ndarray]
    state: State  # Empty if the run was pruned.
    damaged: dict[Path, str]  # Newer checkpoints, with what is wrong with each.
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)  # For the run's history.


def is_pruned(history: list[dict[str, Any]]) -> bool:
    return any(event.get("event") == "prune" for event in history)


def recover(checkpoint: Checkpoint) -> Recovered:
    """Reads all of it, or raises DamageError."""
    policy = checkpoint.read_policy()
    return Recovered(checkpoint, policy, {} if is_pruned(checkpoint.record.history) else checkpoint.read_state(), {})


def damage_of(folder: Path) -> list[str]:
    try:
        return Checkpoint.open(folder).damage()
    except DamageError as error:
        return [error.message]


def newest_intact(run: Path) -> Recovered:
    damaged: dict[Path, str] = {}
    for entry in catalog.entries(run, "step"):
        try:
            recovered = recover(Checkpoint.open(entry.path))
        except DamageError as error:
            if not os.path.lexists(entry.path):  # Pruned by the live run that a dry run is looking at.
                return newest_intact(run)
            damaged[entry.path] = error.message
            continue
        if damaged:
            say("\n".join(f"Damaged: {problem}" for problem in damaged.values()))
            say(f"Falling back to the newest intact checkpoint, {entry.path}.")
        return dataclasses.replace(recovered, damaged=damaged)
    raise _none_intact(run, list(damaged.values()))


def _none_intact(run: Path, problems: list[str]) -> DamageError:
    lines = [f"Cannot resume {run}: no intact checkpoint is left. Nothing was deleted."]
    lines += [f"  {problem}" for problem in problems or [f"It has logs, but no {catalog.CHECKPOINTS}/step-*."]]
    for checkpoint in catalog.readable(run):
        try:
            checkpoint.read_policy()
        except DamageError:
            continue
        lines.append(
            f"The weights of step {checkpoint.record.step:,} are intact. To train on from them:\n"
            f"  python -m runner fork {shlex.quote(str(checkpoint.path))} --weights_only --base_dir NEW"
            + allow_imports_flag(checkpoint.record.config)
        )
        break
    lines.append("Or restore the files from a copy, or start again with --fresh, which moves this run aside.")
    return DamageError("\n".join(lines))
