"""One run in Weights & Biases, under the run's own id."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import wandb

from runner.interface.callback import Outcome, RunInfo

if TYPE_CHECKING:
    from runner.callbacks.uploader import Point


class Client:
    def __init__(self, run: RunInfo, project: str | None, entity: str | None, tags: Sequence[str]) -> None:
        self._run = wandb.init(
            id=run.id,
            resume="allow",
            # Its default is the name of the working folder's repository, which a move may change.
            project=project or os.environ.get("WANDB_PROJECT") or "rl-runner",
            entity=entity,
            tags=tags or None,
            name=run.path.name,
            group=run.name,
            dir=run.path,
            settings=wandb.Settings(console="off", symlink=False, quiet=True),
        )
        self._run.config.update(run.config, allow_val_change=True)
        # Offline that is 0, so the whole log is written again, and what earlier starts wrote can go.
        self.next_step: int = self._run.step
        if self._run.offline:
            own = Path(self._run.dir).parent
            for earlier in own.parent.glob(f"offline-run-*-{run.id}*"):
                if earlier != own:
                    shutil.rmtree(earlier, ignore_errors=True)

    def send(self, points: "list[Point]") -> None:
        for step, _, values in points:
            self._run.log(values, step=step, commit=True)

    def close(self, outcome: Outcome) -> None:
        if outcome == "stopped":
            self._run.mark_preempting()
        self._run.finish(exit_code=int(outcome != "finished"))
