"""Checks on three seeds that ACKTR learns small tasks, uses its memory, and is ahead of A2C at equal steps.

Usage: scripts/python scripts/check_acktr.py [--jobs N] [cartpole|pendulum|memory|a2c]...
"""

import argparse
import functools
import math
import statistics
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from scripts.support import trials
from scripts.support.trials import flags_for

SEEDS = range(3)
A2C_LEARNING_RATES = (7e-4, 3e-3)


class Checks:
    """Each public method prints its figures and returns whether it passed."""

    def __init__(self, pool: ThreadPoolExecutor) -> None:
        self._pool = pool

    def cartpole(self) -> bool:
        configs = ("classic/acktr", "classic/acktr_lstm")
        passed = [self._reaches(f"CartPole, {config}", flags_for(config), 100_000, 475) for config in configs]
        return all(passed)

    def pendulum(self) -> bool:
        return self._reaches("Pendulum", flags_for("continuous/acktr", "Evaluation.episodes=20"), 150_000, -250)

    def memory(self) -> bool:
        def flags(memory: str | None, *more: str) -> list[str]:
            bindings = (f"ActorCritic.memory={memory!r}", "Evaluation.episodes=100", "Evaluation.every=2500", *more)
            return [*flags_for("classic/acktr_lstm", *bindings), "--env", "memory_task:Recall-v0"]

        steps = 40_000
        solved = [self._reaches(f"Recall, {kind}", flags(kind), steps, 0.9) for kind in ("lstm", "layer_norm_lstm")]
        as_on_atari = ("ActorCritic.memory_bypass=True", "KFAC.backtrack=False", "KFAC.max_kl=5e-4")
        solved.append(self._reaches("Recall, as acktr_lstm.gin", flags("layer_norm_lstm", *as_on_atari), steps, 0.9))
        best = [max(curve.values()) for curve in self._train(flags(None), steps)]
        print(f"Recall, no memory: the best evaluations in {steps:,} steps are {_listed(best, 2)}", flush=True)
        # Guessing scores 0, with a standard error of 0.1.
        return all(solved) and max(best) < 0.5

    def a2c(self) -> bool:
        cartpole = self._lead("CartPole", "classic/acktr", 20_000)
        pendulum = self._lead("Pendulum", "continuous/acktr", 50_000)
        # CartPole ends at 500, which both can reach, so a tie passes there.
        return cartpole >= 0 and pendulum > 0

    def _lead(self, task: str, config: str, steps: int) -> float:
        """ACKTR's mean return less A2C's. Only the optimizer differs, and A2C gets its better learning rate."""
        optimizers: dict[str, tuple[str, ...]] = {"ACKTR": ()}
        for rate in A2C_LEARNING_RATES:
            settings = (f"RMSProp.learning_rate={rate}", "RMSProp.decay=0.99", "RMSProp.max_gradient_norm=0.5")
            optimizers[f"A2C at {rate}"] = ("ACKTR.optimizer=@RMSProp", *settings)
        means = {}
        for name, bindings in optimizers.items():
            flags = flags_for(config, f"Evaluation.every={steps}", "Evaluation.episodes=20", *bindings)
            scores = [curve[max(curve)] for curve in self._train(flags, steps)]
            means[name] = statistics.fmean(scores)
            print(f"{task} at {steps:,} steps, {name}: mean {means[name]:.0f} of {_listed(scores, 0)}", flush=True)
        return means.pop("ACKTR") - max(means.values())

    def _reaches(self, name: str, flags: Sequence[str], steps: int, target: float) -> bool:
        return trials.print_successes(name, self._train(flags, steps, target), target) == len(SEEDS)

    def _train(self, flags: Sequence[str], steps: int, target: float = math.inf) -> list[trials.Curve]:
        return list(self._pool.map(functools.partial(trials.train, flags, steps=steps, target=target), SEEDS))


def _listed(scores: Sequence[float], digits: int) -> str:
    return ", ".join(f"{score:.{digits}f}" for score in scores)


def main() -> int:
    names = [name for name in vars(Checks) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", default=names)
    parser.add_argument("--jobs", type=trials.positive, default=1)
    flags = parser.parse_args()
    if unknown := set(flags.checks) - set(names):
        parser.error(f"there is no check {', '.join(sorted(unknown))}. Choose from {', '.join(names)}.")
    with ThreadPoolExecutor(flags.jobs) as pool:
        failed = [name for name in flags.checks if not getattr(Checks(pool), name)()]
    print(f"Failed: {', '.join(failed)}" if failed else "All passed.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
