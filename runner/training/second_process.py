"""Has a fresh process build the run, restore it and play some steps. `second_main` is that process.

A fork would share all hidden state with this process, and so prove nothing.
"""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runner.fingerprint.witness import Witness
from runner.system.audit import AUDIT
from runner.system.helper_process import start_helper
from runner.training.experiment import Experiment
from runner.walk.held import Held
from runner.walk.putting_back import Losses

TASK, OUTCOME = "task.json", "outcome.json"
_POLL_SECONDS = 0.05


class NoOutcomeError(Exception):
    """The second process showed nothing about the run, as when only one copy of a simulator may be open."""


@dataclasses.dataclass
class Outcome:
    """What the second process found.

    Attributes:
        held: By the agent and the environment that it built.
        is_replayed: Whether the environments came back as they were saved.
        failure: The exception that ended its restoring or playing.
    """

    held: Held
    losses: Losses = dataclasses.field(default_factory=Losses)
    is_replayed: bool = True
    played: Witness | None = None
    failure: str = ""

    @classmethod
    def read(cls, fields: dict[str, Any]) -> "Outcome":
        played = fields["played"] and Witness(**fields["played"])
        return cls(fields["held"], Losses(**fields["losses"]), fields["is_replayed"], played, fields["failure"])


def run_second_process(
    experiment: Experiment,
    checkpoint: Path | None = None,
    rows: int = 0,
    *,
    config: str | None = None,
    patience: float | None = None,
    moves_clock: bool = False,
    should_stop: Callable[[], object] = lambda: False,
) -> Outcome:
    """Plays `rows` steps of the environments, from the checkpoint or else from the run's start.

    Args:
        config: Its text, if not the experiment's.
        patience: The seconds that replaying the environments may take.
        moves_clock: Whatever depends on the time then differs, however coarsely it is rounded.
    """
    task: dict[str, Any] = {
        "config": config or experiment.config.text(),
        "device": experiment.asked_device,
        "rows": rows,
    }
    task |= {"checkpoint": checkpoint and str(checkpoint), "patience": patience, "moves_clock": moves_clock}
    with AUDIT.paused(), tempfile.TemporaryDirectory(prefix="rehearsal-") as name, tempfile.TemporaryFile() as said:
        Path(name, TASK).write_text(json.dumps(task))
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": said, "stderr": said}
        with start_helper("runner.training.second_main", name, cwd=experiment.folder, **pipes) as process:
            try:
                while process.poll() is None and not should_stop():
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(_POLL_SECONDS)
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
        if not Path(name, OUTCOME).exists():
            said.seek(0)
            last_line = said.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise NoOutcomeError(last_line if process.returncode > 0 else "it was killed")
        return Outcome.read(json.loads(Path(name, OUTCOME).read_text()))
