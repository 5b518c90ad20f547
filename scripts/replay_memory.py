"""Fills a prioritized replay with random Atari play, and reports the memory that it takes. Linux only.

Usage: scripts/python scripts/replay_memory.py [--frames 1000000] GAME
"""

import argparse
import itertools
import os
from pathlib import Path

import numpy as np

from runner.envs.group import EnvGroup
from runner.envs.lookup import find_family
from runner.envs.settings import Environment
from runner.envs.simulator import FIRST_SEED
from runner.experience.buffer import Replay
from runner.interface.agent import TimeStep
from runner.interface.specs import DiscreteActions, EnvSpec
from scripts.support.trials import run_main

# Added over and over. Repeating gains nothing, as a frame is packed only against one at most 31 steps older.
RECORDED_STEPS = 8000


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def record(game: str) -> tuple[EnvSpec, list[TimeStep]]:
    envs = EnvGroup(find_family(Environment(game)), count=1, seed=0, restore_points=FIRST_SEED)
    envs.start()
    assert isinstance(envs.spec.actions, DiscreteActions)
    steps = []
    for action in np.random.default_rng(0).integers(envs.spec.actions.count, size=(RECORDED_STEPS, 1)):
        steps += [envs.waiting(), envs.step(action)[0]]
    envs.close()
    return envs.spec, [step for step in steps if step is not None]


def fill(game: str, frames: int) -> None:
    spec, steps = record(game)
    before = resident_bytes()
    replay = Replay(spec, n_step=3, gamma=0.99, reward_clip=1.0, prioritized=True, capacity=frames)
    for step in itertools.islice(itertools.cycle(steps), frames):
        replay.add(step)
    replay.sample((32,), 0, np.random.default_rng(0))
    used = resident_bytes() - before
    print(f"{game}: {frames:,} frames take {used / 1e6:,.0f} MB, {used / frames:,.0f} bytes each", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("game")
    parser.add_argument("--frames", type=int, default=1_000_000)
    flags = parser.parse_args()
    run_main(lambda: fill(flags.game, flags.frames))
