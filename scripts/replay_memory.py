"""Fills a prioritized replay with random Atari play, and reports the memory that it takes. Linux only.

Usage: scripts/python scripts/replay_memory.py [--frames 1000000] GAME...
"""

import argparse
import os
from pathlib import Path

import numpy as np

from agents.replay.buffer import Replay
from runner.envs.group import EnvGroup
from runner.envs.lookup import find_family
from runner.envs.settings import Environment
from runner.specs import DiscreteActions

ENVS = 4


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def fill(game: str, frames: int) -> Replay:
    envs = EnvGroup(find_family(Environment(game)), ENVS, seed=0, reseed_after_steps=frames)
    envs.start()
    assert isinstance(envs.spec.actions, DiscreteActions)
    rng = np.random.default_rng(0)
    before = resident_bytes()
    replay = Replay(envs.spec, n_step=3, gamma=0.99, reward_clip=1.0, prioritized=True, capacity=frames)
    for _ in range(frames // ENVS):
        replay.add(envs.waiting())
        closing, _ = envs.step(rng.integers(envs.spec.actions.count, size=ENVS))
        if closing is not None:
            replay.add(closing)
    replay.sample((32,), 0, rng)
    used = resident_bytes() - before
    print(f"{game}: {frames:,} frames take {used / 1e6:,.0f} MB, {used / frames:,.0f} bytes each", flush=True)
    return replay


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games", nargs="+")
    parser.add_argument("--frames", type=int, default=1_000_000)
    flags = parser.parse_args()
    # All are kept, or a later one would reuse freed memory and seem smaller.
    replays = [fill(game, flags.frames) for game in flags.games]
