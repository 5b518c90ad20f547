"""Times DQN's learning on given frames, with only the distinct patches convolved and with all of them.

The two take turns in one process, so the ratio holds even on a machine whose speed drifts.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
from ale_py.vector_env import AtariVectorEnv

import runner
from runner.backends import lookup
from runner.backends.base import Setup
from scripts.support.trials import run_main

SOURCES = ("pong", "breakout", "qbert", "seaquest", "ms_pacman", "space_invaders", "beam_rider", "enduro", "noise")
FRAMES, STACK, ROUND, REPEATS = 2500, 4, (4, 32), 25


def played(run: str) -> Iterator[np.ndarray]:
    policy, env = runner.load_policy(run), runner.make_env(run)
    for seed in itertools.count():
        (observation, _), carry, is_over = env.reset(seed=seed), None, False
        while not is_over:
            yield observation[..., -1]
            action, carry, _ = policy(observation, carry=carry)
            observation, _, terminated, truncated, _ = env.step(action)
            is_over = terminated or truncated


def frames_of(source: str, rng: np.random.Generator) -> np.ndarray:
    if source == "noise":
        return rng.integers(256, size=(FRAMES, 84, 84), dtype=np.uint8)
    if Path(source).is_dir():
        return np.array(list(itertools.islice(played(source), FRAMES)))
    env = AtariVectorEnv(source, num_envs=1, stack_num=1, repeat_action_probability=0.25)
    env.reset(seed=0)
    return np.array([env.step(rng.integers(len(env.ale.get_action_set()), size=1))[0][0, 0] for _ in range(FRAMES)])


def gain(frames: np.ndarray, rng: np.random.Generator) -> float:
    from agents import DQN
    from agents.networks import distinct_patches

    def batches() -> runner.Transitions:
        starts = rng.integers(len(frames) - STACK, size=ROUND)
        now, then = (np.stack([frames[starts + shift + age] for age in range(STACK)], -1) for shift in (0, 1))
        ones = np.ones(ROUND, np.float32)
        return runner.Transitions(now, ones.astype(np.int32), ones, ones, then, np.ones((*ROUND, 4), bool), ones)

    def seconds(agent: DQN, sample: runner.Transitions) -> float:
        seed, start = np.zeros(2, np.int32), time.process_time()
        agent._learner.update(sample, agent._learner.target_outputs(sample, seed), seed, 1e-6)
        return time.process_time() - start

    spec = runner.EnvSpec(runner.ArraySpec((84, 84, STACK), "uint8"), runner.DiscreteActions(tuple("abcd")))
    shipped, dense = DQN(spec, 0), DQN(spec, 0)
    seconds(shipped, batches())  # The first call traces.
    with mock.patch.object(distinct_patches, "convolve", lambda images, _, __, densely: densely(images)):
        seconds(dense, batches())
    samples = (batches() for _ in range(REPEATS))
    return statistics.median(seconds(dense, each) / seconds(shipped, each) for each in samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sources",
        nargs="*",
        default=SOURCES,
        help="a game's ROM, for random play; an Atari run, for its policy's play; or noise",
    )
    lookup.prepare(Setup("cpu"))
    for source in parser.parse_args().sources:
        rng = np.random.default_rng(0)
        print(f"{source}: {gain(frames_of(source, rng), rng):.2f} times as fast as dense convolutions", flush=True)


if __name__ == "__main__":
    run_main(main)
