"""Times the runner's own work for a NumPy agent on CartPole: each step against a plain loop, and the start.

Run it on a machine that does nothing else.
"""

import statistics
import tempfile
import time
from pathlib import Path

import gymnasium

import runner
from scripts.support.idle_agent import balance
from scripts.support.trials import RUNNER, output_of

STEPS, RUNS = 100_000, 5
CONFIG = "import scripts.support.idle_agent\nRun.agent = @Idle\nEnvironment.id = 'CartPole-v1'\n"


def plain_step_seconds() -> float:
    env = gymnasium.make("CartPole-v1")
    observation, _ = env.reset(seed=0)
    began = time.perf_counter()
    for _ in range(STEPS):
        observation, _, terminated, truncated, _ = env.step(int(balance(observation)))
        if terminated or truncated:
            observation, _ = env.reset()
    return (time.perf_counter() - began) / STEPS


def start_and_step_seconds() -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        config, run = Path(folder, "idle.gin"), Path(folder, "run")
        config.write_text(CONFIG)
        began = time.time()
        acted = float(output_of(*RUNNER, "--gin", config, "--steps", STEPS, "--base_dir", run))
        first, *_, last = runner.read_metrics(run, "train")
    return acted - began, (last["time"] - first["time"]) / (last["step"] - first["step"])


def main() -> None:
    runs = [(*start_and_step_seconds(), plain_step_seconds()) for _ in range(RUNS)]
    start, ours, plain = map(statistics.median, zip(*runs, strict=True))
    print(f"From the command to the first step: {start:.2f} s")
    print(f"A step: {ours * 1e6:.1f} microseconds, and {plain * 1e6:.1f} in a plain Gymnasium loop")
    print(f"The runner's own work: {(ours - plain) * 1e6:.1f} microseconds a step")


if __name__ == "__main__":
    main()
