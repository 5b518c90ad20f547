"""One run in Weights & Biases, under the run's own id."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import wandb

from runner.interface.callback import Outcome, RunInfo
from runner.system.console import say

if TYPE_CHECKING:
    from runner.callbacks.trackers import Point


class Client:
    def __init__(self, run: RunInfo, project: str | None, entity: str | None, tags: Sequence[str]) -> None:
        self._run = _init(
            run,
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


def _init(run: RunInfo, **options: Any) -> wandb.Run:
    """W&B refuses the id of a run that was deleted there, so such a run goes on as ID-2, then as ID-3, and so on."""
    number = 1
    while True:
        tracked_id = f"{run.id}-{number}" if number > 1 else run.id
        # Its client takes 90 seconds to give up on an id, which the next start is spared.
        note = run.path / "wandb" / f"deleted-{tracked_id}"
        if not note.exists():
            try:
                return wandb.init(id=tracked_id, **options)
            except wandb.errors.CommError as error:
                if "previously created and deleted" not in str(error):
                    raise
            say(f"The run {tracked_id} was deleted in W&B. Sending the whole log again, as a new run.")
            note.parent.mkdir(exist_ok=True)
            note.touch()
        number += 1
