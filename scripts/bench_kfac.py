"""Times a K-FAC update against an A2C update on the Atari network, decompositions included.

Both agents play the same game in turns with batches of equal size, so other load on the machine falls on both.
Only `Agent.learn` is timed, over whole periods of KFAC.invert_every.

Usage: scripts/python scripts/bench_kfac.py [--gin configs/acktr_lstm.gin] [--periods N]
"""

import argparse
import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from runner.backends.base import Setup
from runner.backends.lookup import prepare
from runner.config import binding
from runner.config.reading import read_config
from runner.envs.group import EnvGroup
from runner.envs.lookup import find_family
from runner.envs.settings import Environment
from runner.envs.simulator import FIRST_SEED
from runner.interface.agent import Agent
from runner.system import machine
from runner.system.errors import UsageError
from runner.training.stepping import take_step


def clocks() -> np.ndarray:
    return np.array([time.process_time(), time.perf_counter()])


def timed_updates(agent: Agent, envs: EnvGroup) -> Iterator[np.ndarray]:
    """Trains for ever, and yields the CPU and wall seconds of each update."""
    learn, spent = agent.learn, np.zeros(2)

    def timed_learn() -> Mapping[str, float]:
        start = clocks()
        learned = learn()
        spent[:] = clocks() - start
        return learned

    vars(agent)["learn"] = timed_learn
    envs.start()
    agent.observe(envs.waiting())
    while True:
        if take_step(agent, envs, envs.waiting()).learned:
            yield spent.copy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gin", default="configs/acktr.gin")
    parser.add_argument("--periods", type=int, default=2)
    flags = parser.parse_args()
    if flags.periods < 1:
        parser.error("--periods must be above 0.")

    prepare(Setup("cpu"))
    import agents
    from agents.kfac.optimizer import KFAC

    try:
        config = binding.bind(read_config([flags.gin]))
    except UsageError as error:
        parser.error(error.message)
    bound = config.bindings.get("KFAC.invert_every")
    period = bound.value if bound else KFAC.invert_every
    environment = Environment()
    optimizers: dict[str, Callable[..., Any]] = {
        "K-FAC": KFAC,
        "A2C": functools.partial(agents.RMSProp, max_gradient_norm=0.5),
    }
    with contextlib.ExitStack() as stack:
        updates = []
        for optimizer in optimizers.values():
            envs = EnvGroup(find_family(environment), environment.count, 0, FIRST_SEED)
            stack.callback(envs.close)
            updates.append(timed_updates(agents.ACKTR(envs.spec, 0, optimizer=optimizer), envs))
        seconds = np.array([[next(each) for each in updates] for _ in range((1 + flags.periods) * period)])

    # The first period holds the compilation and the extra decompositions of a run's start.
    kfac, a2c = means = seconds[period:].mean(axis=0)
    print(f"{flags.gin}, {flags.periods * period} updates on {machine.cores()} cores of {machine.cpu_model()}")
    for name, (cpu, wall) in zip(optimizers, means, strict=True):
        print(f"{name}: {cpu * 1000:,.0f} ms of CPU time and {wall * 1000:,.0f} ms of wall time for an update")
    cpu_ratio, wall_ratio = kfac / a2c
    print(f"Ratio: {cpu_ratio:.2f} in CPU time, {wall_ratio:.2f} in wall time.")


if __name__ == "__main__":
    main()
