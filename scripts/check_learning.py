"""Checks that each classic config reaches an evaluation return of 475 on CartPole-v1 within 100,000 steps.

Usage: scripts/python scripts/check_learning.py [--jobs N] [AGENT...]
AGENT is a classic config, such as dqn, or the framework of an example: pytorch, jax or keras.
"""

import argparse
import functools
import sys
from concurrent.futures import ThreadPoolExecutor

from runner.system.project import ROOT
from scripts.support import trials

TARGET_RETURN = 475
MAX_STEPS = 100_000
SEEDS = range(5)
SEEDS_NEEDED = 4
EXAMPLES = {name: ["--gin", str(ROOT / "examples" / f"{name}_dqn.gin")] for name in ("pytorch", "jax", "keras")}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agents", nargs="*", default=["dqn", "c51", "rainbow", "pqn"])
    parser.add_argument("--jobs", type=trials.positive, default=1)
    flags = parser.parse_args()
    passed = True
    with ThreadPoolExecutor(flags.jobs) as pool:
        for agent in flags.agents:
            config = EXAMPLES.get(agent) or trials.flags_for(f"classic/{agent}")
            curves = pool.map(functools.partial(trials.train, config, steps=MAX_STEPS, target=TARGET_RETURN), SEEDS)
            passed &= trials.print_successes(agent, curves, TARGET_RETURN) >= SEEDS_NEEDED
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
