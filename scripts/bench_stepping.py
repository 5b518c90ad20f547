"""Times the runner with an agent that does nothing, in turns with a plain loop over the same environments.

The runner saves and logs as by default. A step in which a copy only resets counts for neither side.
Run it on a machine that does nothing else.
"""

import argparse
import importlib.util
import shlex
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from runner.storage.saved_run import SavedRun
from scripts.support.idle_agent import drawn_actions
from scripts.support.trials import RUNNER

WARM_UP_SECONDS = 1.5  # A run begins with a save and its witness.
OWN = "scripts.support.bench_envs"


class Work(NamedTuple):
    env: str
    copies: int
    plain: Callable[[str, int], Any]
    is_batched: bool = False


def one_by_one(env: str, count: int) -> Any:
    return gymnasium.make_vec(env, count, "sync")


def in_a_batch(env: str, count: int) -> Any:
    return gymnasium.make_vec(env, count, "vector_entry_point")


def in_ale(_: str, count: int) -> Any:
    return importlib.import_module("ale_py.vector_env").AtariVectorEnv("pong", count)


def in_envpool(_: str, count: int) -> Any:
    return importlib.import_module("envpool").make("Pong-v5", "gymnasium", num_envs=count)


WORKS = {
    **{f"cartpole-{count}": Work("CartPole-v1", count, one_by_one) for count in (1, 64, 1024)},
    "batch-4096": Work("CartPole-v1", 4096, in_a_batch, is_batched=True),
    "pong-64": Work("PongNoFrameskip-v4", 64, in_ale),
    "envpool-pong-64": Work("envpool:Pong-v5", 64, in_envpool),
    "images-64": Work(f"{OWN}:Images-v0", 64, one_by_one),
    "dict-64": Work(f"{OWN}:Dict-v0", 64, one_by_one),
    "images-batch-256": Work(f"{OWN}:Images-v0", 256, in_a_batch, is_batched=True),
    "dict-batch-4096": Work(f"{OWN}:Dict-v0", 4096, in_a_batch, is_batched=True),
}


def plain_speed(work: Work, seconds: float) -> float:
    envs = work.plain(work.env, work.copies)
    actions = drawn_actions(int(envs.single_action_space.n), work.copies).astype(np.int64)
    envs.reset()
    began, steps, resets = time.perf_counter(), 0, 0
    while time.perf_counter() < began + seconds:
        _, _, terminated, truncated, _ = envs.step(actions[steps % len(actions)])
        steps, resets = steps + 1, resets + int(np.count_nonzero(terminated | truncated))
    took = time.perf_counter() - began
    envs.close()
    return (steps * work.copies - resets) / took


def our_speed(work: Work, seconds: float) -> float:
    """Through the command line, by the clock readings in its log."""
    with tempfile.TemporaryDirectory() as folder:
        config, run = Path(folder, "blind.gin"), SavedRun(Path(folder, "run"))
        config.write_text(
            "import scripts.support.idle_agent\nRun.agent = @Blind\nRun.steps = 1_000_000_000_000\n"
            f"Environment.id = {work.env!r}\nEnvironment.count = {work.copies}\n"
            f"Environment.batched = {work.is_batched}\n"
        )
        command = [*RUNNER, "--gin", str(config), "--base_dir", str(run.path)]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            while not run.last_logged_step():
                assert process.poll() is None, f"{shlex.join(command)} failed."
                time.sleep(0.1)
            time.sleep(WARM_UP_SECONDS + seconds)
            process.kill()
        lines = [line for line in run.lines() if line["kind"] == "train"]
    first, *_, last = (line for line in lines if line["time"] >= lines[0]["time"] + WARM_UP_SECONDS)
    return float((last["step"] - first["step"]) / (last["time"] - first["time"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"among {', '.join(WORKS)} (default: all)")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5, help="for which each run is timed")
    parser.add_argument("--times", type=int, default=1, help="as many copies")
    flags = parser.parse_args()
    for name in flags.works or [each for each in WORKS if "envpool" not in each or importlib.util.find_spec("envpool")]:
        work, pairs = WORKS[name]._replace(copies=WORKS[name].copies * flags.times), []
        for _ in range(flags.runs):
            plain = plain_speed(work, flags.seconds)
            pairs.append((our_speed(work, flags.seconds), plain))
        ours, plain = map(statistics.median, zip(*pairs, strict=True))
        print(f"{name:18} {ours:12,.0f} steps/s, and {plain:12,.0f} in a plain loop: {ours / plain:.2f}", flush=True)


if __name__ == "__main__":
    main()
