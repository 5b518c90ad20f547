"""Trains one peer. It prints its steps a second between two steps, or without them "STEP SCORE" for each game."""

import argparse
import importlib
import sys
import time
from collections.abc import Sequence

import torch

from scripts.peers import Report


def print_games(step: int, scores: Sequence[float]) -> None:
    for score in scores:
        print(step, score, flush=True)


def stopwatch(first: int, last: int) -> Report:
    start: list[float] = []

    def report(step: int, _: Sequence[float]) -> None:
        if step > first and not start:
            start[:] = step, time.perf_counter()
        if step > last:
            print((step - start[0]) / (time.perf_counter() - start[1]))
            sys.exit()

    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer", help="a module of this folder and its function, such as baselines.zoo_ppo")
    parser.add_argument("game", help="CartPole, or an Atari game")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--between", type=int, nargs=2, metavar="STEP")
    flags = parser.parse_args()
    torch.set_num_threads(flags.threads)
    torch.manual_seed(flags.seed)
    module, function = flags.trainer.split(".")
    train = getattr(importlib.import_module(f"scripts.peers.{module}"), function)
    train(flags.game, flags.seed, stopwatch(*flags.between) if flags.between else print_games)


if __name__ == "__main__":
    main()
