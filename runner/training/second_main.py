"""The process that `second_process` starts."""

import contextlib
import dataclasses
import json
import math
import os
import shutil
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runner.config.reading import read_config
from runner.storage.checkpoint import recovery
from runner.storage.checkpoint.files import Checkpoint
from runner.system import interpreter, spared_files, stopping
from runner.system.errors import last_words
from runner.training import initial_state
from runner.training.experiment import Experiment
from runner.training.second_process import OUTCOME, TASK, Outcome
from runner.training.witnessing import Length, Player


def _play(experiment: Experiment, task: dict[str, Any], outcome: Outcome, move_clock: Callable[[], None]) -> None:
    step = 0
    if task["checkpoint"]:
        saved = recovery.recover(Checkpoint.open(Path(task["checkpoint"])))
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


def _end_with_the_runner(folder: str) -> None:
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def main(folder: Path) -> Outcome:
    task = json.loads((folder / TASK).read_text())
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
    stopping.ignore_signals()  # A scheduler signals every process of a job, and the runner then ends this one.
    threading.Thread(target=_end_with_the_runner, args=sys.argv[1:], daemon=True).start()
    with spared_files.discarded():
        found = main(Path(sys.argv[1]))
    Path(sys.argv[1], OUTCOME).write_text(json.dumps(dataclasses.asdict(found)))
    os._exit(0)  # The user's code may write files as Python exits.
