"""Has a fresh process build the run, restore it and play some steps. This module is also that process.

A fork would share all hidden state with the runner, and so prove nothing.
"""

import contextlib
import dataclasses
import json
import math
import os
import shutil
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runner.config.reading import read_config
from runner.fingerprint.witness import Witness
from runner.storage.checkpoint import Checkpoint
from runner.storage.saved_run import Recovered
from runner.system import interpreter, spared_files
from runner.system.audit import AUDIT
from runner.system.errors import last_words
from runner.system.helper_process import Helper, Orders
from runner.training import initial_state
from runner.training.experiment import Experiment
from runner.training.stepping import Length, Player
from runner.walk.held import Held
from runner.walk.putting_back import Losses

_OUTCOME = "outcome.json"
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
    with AUDIT.paused(), tempfile.TemporaryDirectory(prefix="rehearsal-") as scratch, tempfile.TemporaryFile() as said:
        process = Helper(__name__, task | {"scratch": scratch}, cwd=experiment.folder, stdout=said, stderr=said)
        try:
            while process.status(_POLL_SECONDS) is None and not should_stop():
                pass
        finally:
            process.end()
        if not Path(scratch, _OUTCOME).exists():
            said.seek(0)
            last_line = said.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise NoOutcomeError(last_line if (process.status() or 0) > 0 else "it was killed")
        return Outcome.read(json.loads(Path(scratch, _OUTCOME).read_text()))


def _play(experiment: Experiment, task: dict[str, Any], outcome: Outcome, move_clock: Callable[[], None]) -> None:
    step = 0
    if task["checkpoint"]:
        saved = Recovered.read(Checkpoint.open(Path(task["checkpoint"])))
        restored = initial_state.restore(experiment, saved.policy, saved.state, patience=task["patience"] or math.inf)
        if experiment.envs.gave_up_replay:
            sys.exit("replaying the environments would take too long")
        step, outcome.losses, outcome.is_replayed = saved.checkpoint.record.step, restored.losses, not restored.notes
    else:
        experiment.envs.set_recording(False)
        initial_state.begin(experiment)
    move_clock()
    player = Player(experiment, step)
    recorder = player.record(Length(least=task["rows"]))
    outcome.played = recorder.witness
    player.play(recorder)


def _end_with_the_runner(task: dict[str, Any]) -> None:
    shutil.rmtree(task["scratch"], ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def _build_and_play(task: dict[str, Any]) -> Outcome:
    move_clock = interpreter.make_clocks_movable() if task["moves_clock"] else lambda: None
    move_clock()
    try:
        experiment = Experiment(read_config((), stored=task["config"]), task["device"])
    except Exception as error:
        sys.exit(f"building it again failed with: {last_words(error)}")
    outcome = Outcome(experiment.held)
    with contextlib.closing(experiment.envs):
        try:
            if task["rows"]:
                _play(experiment, task, outcome, move_clock)
        except Exception as error:
            if isinstance(error, MemoryError) or "out of memory" in str(error).lower():
                sys.exit("there is not enough memory for two copies of the run")
            place = traceback.extract_tb(error.__traceback__)[-1]
            outcome.failure = f"{last_words(error)} ({os.path.basename(place.filename)}, line {place.lineno})"
    return outcome


if __name__ == "__main__":
    orders = Orders(_end_with_the_runner)
    with spared_files.discarded():
        found = _build_and_play(orders.task)
    Path(orders.task["scratch"], _OUTCOME).write_text(json.dumps(dataclasses.asdict(found)))
    os._exit(0)  # The user's code may write files as Python exits.
