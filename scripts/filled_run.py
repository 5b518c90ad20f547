"""Makes a Rainbow run whose replay is full of a saved policy's play, without the hours of training. For benchmarks.

Usage: scripts/python scripts/filled_run.py PLAYER FOLDER FRAMES...
"""

import contextlib
import dataclasses
import itertools
import statistics
import sys
from pathlib import Path

from runner import load_policy
from runner.envs.group import EnvGroup
from runner.envs.lookup import find_family
from runner.envs.settings import Environment
from runner.envs.simulator import FIRST_SEED
from runner.interface.agent import TimeStep
from runner.interface.packing import pack, unpack
from runner.storage.finding import open_checkpoint
from runner.storage.record import Record
from runner.storage.saved_run import SavedRun
from runner.system import stopping
from runner.system.console import say
from runner.training.experiment import Experiment
from runner.training.initial_state import Origin, Start, begin
from runner.training.launch import launch
from runner.training.request import Request
from scripts.support.trials import in_own_process, run_main

# Added over and over. That gains nothing, as frames are compressed within chunks of at most 16,384.
RECORDED_STEPS = 17_000


def record(player: Path, game: str) -> list[TimeStep]:
    policy, steps, scores, carry = load_policy(player), [], list[float](), None
    with contextlib.closing(EnvGroup(find_family(Environment(game)), 1, 0, FIRST_SEED)) as envs:
        envs.start()
        for _ in range(RECORDED_STEPS):
            steps.append(envs.waiting())
            action, carry, _ = policy(steps[-1].observation, carry=None if steps[-1].first[0] else carry)
            closing, episodes = envs.step(action)
            steps += filter(None, [closing])
            scores += episodes.score.tolist() if episodes else []
    say(f"The player scores {statistics.fmean(scores or [0]):.1f} on {game} in {len(scores)} games.")
    return steps


@dataclasses.dataclass
class Filled(Origin):
    steps: list[TimeStep]
    frames: int

    def require_made(self, run: SavedRun, record: Record) -> None:
        say(f"{run} is there already.")

    def start(self, experiment: Experiment) -> Start:
        agent = experiment.agent
        for step in itertools.islice(itertools.cycle(self.steps), self.frames):
            agent.observe(step)
        steps = dict.fromkeys(("steps", "last_round_step"), self.frames)
        agent.set_state(unpack(pack(agent.get_state())) | steps)
        return Start(self.frames, begin(experiment).event)


def fill(steps: list[TimeStep], game: str, run: Path, frames: int) -> None:
    bindings = [f"Environment.id={game!r}", f"Replay.capacity={frames}", f"Run.steps={frames}", "Evaluation.every=None"]
    with stopping.Stop(None) as stop:
        launch(Request(["configs/rainbow.gin"], bindings, base_dir=run, device="cpu"), stop, Filled(steps, frames))


def main(player: str, folder: str, *sizes: str) -> None:
    game = open_checkpoint(Path(player)).record.fingerprint["env.id"]
    steps = record(Path(player), game)
    for frames in sizes:
        in_own_process("spawn", fill, steps, game, Path(folder, frames), int(frames))


if __name__ == "__main__":
    if len(sys.argv) < 4 or not all(map(str.isdecimal, sys.argv[3:])):
        sys.exit(__doc__)
    run_main(lambda: main(*sys.argv[1:]))
