"""Checks that self-play on Hanabi-Small scores clearly above random play, and that the score rises with training.

Usage: scripts/python scripts/check_hanabi.py [--jobs N] [SEED...]
"""

import argparse
import contextlib
import functools
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from runner.envs.group import EnvGroup
from runner.envs.lookup import find_family
from runner.envs.settings import Environment
from runner.envs.simulator import FIRST_SEED
from scripts.support import trials

CONFIG = ["--gin", "configs/hanabi/rainbow_small.gin"]
STEPS = 200_000
RANDOM_GAMES = 5000
# In points of the game's 10. The standard error of one evaluation is about 0.1.
ABOVE_RANDOM = 2.0
RISE = 1.0


def random_score() -> float:
    """The mean score of players who choose evenly among the legal moves."""
    rng = np.random.default_rng(0)
    scores: list[float] = []
    with contextlib.closing(EnvGroup(find_family(Environment("Hanabi-Small")), 1, 0, FIRST_SEED)) as envs:
        envs.start()
        while len(scores) < RANDOM_GAMES:
            _, episodes = envs.step(np.array([rng.choice(np.flatnonzero(envs.waiting().mask))]))
            scores += episodes.score.tolist() if episodes else []
    return statistics.fmean(scores)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=[0, 1])
    parser.add_argument("--jobs", type=trials.positive, default=1)
    flags = parser.parse_args()
    baseline = random_score()
    print(f"random play: {baseline:.3f} in {RANDOM_GAMES:,} games", flush=True)
    passed = True
    with ThreadPoolExecutor(flags.jobs) as pool:
        curves = pool.map(functools.partial(trials.train, CONFIG, steps=STEPS), flags.seeds)
        for seed, curve in zip(flags.seeds, curves, strict=True):
            scores = list(curve.values())
            early, late = statistics.fmean(scores[:3]), statistics.fmean(scores[-3:])
            has_learned = late >= max(baseline + ABOVE_RANDOM, early + RISE)
            listed = " ".join(f"{score:.2f}" for score in scores)
            print(f"seed {seed}: {listed}: {'passes' if has_learned else 'FAILS'}", flush=True)
            passed &= has_learned
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
