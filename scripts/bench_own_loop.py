"""What `runner.learn` and `runner.resumable` cost. It needs stable-baselines3 and OpenCV.

bench_own_loop.py speed cartpole|pong|sac    plain and with the runner, in turns
bench_own_loop.py pause                      a save of SAC with a million rows
bench_own_loop.py step                       the cost for each step of a script's loop
bench_own_loop.py lander                     PPO at the zoo's settings, killed five times, beside a plain run
"""

import argparse
import csv
import hashlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

import runner
from runner.storage.saved_run import SavedRun

STEPS = {"cartpole": 100_000, "pong": 8192, "sac": 5000, "lander": 1_000_000}
KILLS = 5


def model_for(work: str, folder: Path) -> Any:
    import torch
    from stable_baselines3 import PPO, SAC
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env
    from stable_baselines3.common.vec_env import VecFrameStack

    torch.set_num_threads(1)
    if work == "pong":
        import ale_py  # noqa: F401

        env = VecFrameStack(make_atari_env("PongNoFrameskip-v4", 8, seed=0), 4)
        return PPO("CnnPolicy", env, n_steps=128, batch_size=256, n_epochs=4, seed=0)
    if work == "lander":
        env = make_vec_env("LunarLander-v3", 16, monitor_dir=str(folder))
        return PPO("MlpPolicy", env, n_steps=1024, n_epochs=4, gamma=0.999, gae_lambda=0.98, ent_coef=0.01, seed=0)
    return SAC("MlpPolicy", "Hopper-v5", seed=0) if work == "sac" else PPO("MlpPolicy", "CartPole-v1", seed=0)


def train(work: str, way: str, folder: Path) -> None:
    """Prints the processor time of training, that from its first rollout on, and a hash of the weights."""
    from stable_baselines3.common.callbacks import BaseCallback

    class Clock(BaseCallback):
        def _on_step(self) -> bool:
            self.first = getattr(self, "first", None) or time.process_time()
            return True

    model, clock = model_for(work, folder), Clock()
    began = time.process_time()
    if way == "plain":
        model.learn(STEPS[work], callback=clock)
    else:
        runner.learn(model, STEPS[work], base_dir=folder, callback=clock, checkpoint_every=50_000)
    ended = time.process_time()
    weights = b"".join(each.numpy().tobytes() for each in model.policy.state_dict().values())
    print(ended - began, ended - clock.first, hashlib.sha256(weights).hexdigest()[:16])


def start(work: str, way: str, folder: Path) -> subprocess.Popen[str]:
    command = [sys.executable, __file__, "train", work, "--way", way, "--folder", str(folder)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def speed(work: str, scratch: Path, runs: int) -> None:
    """Each pair takes turns on one core, so that both see the same drift of the machine."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    ratios, starts = [], []
    for number in range(runs):
        pair = [start(work, way, scratch / f"{way}{number}") for way in ("plain", "runner")]
        plain, ours = (each.communicate()[0].split() for each in pair)
        assert plain[2] == ours[2], "The weights differ."
        ratios.append(float(ours[1]) / float(plain[1]))
        starts.append(float(ours[0]) - float(ours[1]))
    spread = f"from {min(ratios) - 1:+.1%} to {max(ratios) - 1:+.1%}"
    print(f"{work}: {statistics.median(ratios) - 1:+.1%} of {float(plain[1]):.0f} s, {spread}.")
    print(f"Before its first step it takes {statistics.median(starts):.2f} s.")


def pause(scratch: Path) -> None:
    from runner.adapters.loop import OwnLoop

    model, pauses, save = model_for("sac", scratch), [], OwnLoop._save

    def timed(loop: OwnLoop, **options: bool) -> None:
        loop._writer.wait()  # At the default period, the last save is long done.
        began = time.perf_counter()
        save(loop, **options)
        pauses.append(time.perf_counter() - began)

    def fill(*_: object) -> bool:
        buffer = model.replay_buffer
        for rows in (
            () if buffer.full else (buffer.observations, buffer.next_observations, buffer.actions, buffer.rewards)
        ):
            rows[:] = np.random.default_rng(0).standard_normal(rows.shape)
        buffer.full = True
        return True

    OwnLoop._save = timed  # type: ignore[assignment]
    runner.learn(model, 800, base_dir=scratch / "run", checkpoint_every=100, callback=fill)
    print(f"A save pauses SAC on Hopper, with a million rows, for {statistics.median(pauses[2:]):.2f} s.")


class Idle(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return 0, {}

    def step(self, action: int) -> Any:
        return 0, 1.0, False, False, {}


def step(scratch: Path, steps: int = 2_000_000) -> None:
    def seconds(is_plain: bool) -> float:
        env = Idle() if is_plain else runner.record(Idle())
        env.reset()
        began = time.process_time()
        for _ in range(steps) if is_plain else runner.resumable(range(steps), globals(), base_dir=scratch / "run"):
            env.step(0)
        return time.process_time() - began

    print(f"Each step of a loop costs {(seconds(False) - seconds(True)) / steps * 1e6:.1f} microseconds more.")


def lander(scratch: Path) -> None:
    plain, run = start("lander", "plain", scratch / "plain"), SavedRun(scratch / "run")
    for kill in range(1, KILLS + 1):
        process = start("lander", "runner", run.path)
        while process.poll() is None and run.last_logged_step() < STEPS["lander"] * kill / (KILLS + 1):
            time.sleep(1)
        process.kill()
        process.wait()
    ours, theirs = (each.communicate()[0].split()[2] for each in (start("lander", "runner", run.path), plain))
    curves = [
        [[row[:2] for row in csv.reader(file.read_text().splitlines()[2:])] for file in sorted(folder.glob("*.csv"))]
        for folder in (run.path, scratch / "plain")
    ]
    last = statistics.fmean([line["return"] for line in run.lines() if line["kind"] == "episode"][-100:])
    print(f"Weights: {ours} after {KILLS} kills, and {theirs} without the runner.")
    print(f"The {sum(map(len, curves[1])):,} episodes are {'the same' if curves[0] == curves[1] else 'NOT the same'}.")
    print(f"The last 100 have a mean return of {last:.0f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=("speed", "pause", "step", "lander", "train"))
    parser.add_argument("work", nargs="?", choices=STEPS, default="cartpole")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--way", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        match flags.job:
            case "train":
                train(flags.work, flags.way, flags.folder)
            case "speed":
                speed(flags.work, Path(scratch), flags.runs)
            case job:
                {"pause": pause, "step": step, "lander": lander}[job](Path(scratch))


if __name__ == "__main__":
    main()
