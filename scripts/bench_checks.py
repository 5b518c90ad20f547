"""Times the checks of what an environment returns, against a whole step of DQN on CartPole.

The checks are timed alone, on an environment that takes no time of its own. Run it on a machine that does nothing else.
"""

import statistics
import timeit
import types

import numpy as np
from gymnasium import spaces

from runner.envs.forms import ExactArrayReader, ObservationReader, read_flag, read_reward
from runner.envs.gym_simulator import CheckedLayer
from runner.interface.seeds import OwnGenerators
from scripts.support.bench_speed import WORKS, our_speed

CALLS, RUNS = 20_000, 5


def main() -> None:
    result: tuple = (np.zeros(4, np.float32), 1.0, False, False, {})
    env = CheckedLayer(types.SimpleNamespace(step=lambda _: result))
    reader, generators = ObservationReader(spaces.Box(-1, 1, (4,)), ExactArrayReader, None), OwnGenerators(0)

    def check() -> None:
        observation, reward, terminated, truncated, _ = env.step(0)
        reader.read(observation)
        read_reward(reward)
        read_flag(terminated, "terminated")
        read_flag(truncated, "truncated")

    def swap() -> None:
        with generators:
            pass

    work = WORKS["cartpole"]
    whole = 1 / statistics.median(our_speed(work.ours[0], work, []) for _ in range(RUNS))
    for name, part in (("The checks", check), ("The environment's own global generators", swap)):
        seconds = min(timeit.repeat(part, number=CALLS)) / CALLS
        print(f"{name}: {seconds * 1e6:.1f} of the {whole * 1e6:.0f} microseconds of a step, {seconds / whole:.1%}")


if __name__ == "__main__":
    main()
