"""Times us and stable-baselines3 in alternation, on the same work, and prints the medians in steps per second.

Both have the same network, batch, updates per step, environment count and precision, and act greedily, as they do
for most of a run. Start-up and compilation are left out. Run it on a machine that does nothing else.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from runner.storage.metrics_reader import read_lines
from runner.system import machine
from runner.system.console import say
from scripts.support.trials import flags_for, output_of, positive

SUPPORT = Path(__file__).resolve().parent
PEER_PACKAGES = ("stable-baselines3==2.9.2", "torch==2.13.0", "ale-py==0.12.1", "opencv-python-headless")
# An update of the Nature CNN on 32 rows for every four steps, and one row's forward pass for each.
PONG_DQN_FLOP_PER_STEP = 2.18e9 / 4 + 18.7e6


class Ours(NamedTuple):
    name: str
    config: str
    bindings: tuple[str, ...]


class Work(NamedTuple):
    """Our runs that are compared with one run of the peer, and the steps between which all are timed."""

    ours: tuple[Ours, ...]
    first_step: int
    last_step: int


_GREEDY = ("DQN.warmup_steps=1000", "DQN.epsilon_start=0.01", "DQN.epsilon_end=0.01")
_PONG_DQN = Ours("Pong DQN", "dqn", _GREEDY)
_BFLOAT16 = Ours("Pong DQN in bfloat16, against float32", "dqn", (*_GREEDY, "Torso.bfloat16=True"))
WORKS = {
    "pong": Work((_PONG_DQN, Ours("Pong Rainbow, against DQN", "rainbow", ("Rainbow.warmup_steps=1000",))), 1200, 2400),
    "cartpole": Work((Ours("CartPole DQN", "classic/dqn", _GREEDY),), 2048, 12_288),
    # Whole periods of KFAC.invert_every, after the first with its extra decompositions.
    "breakout": Work((Ours("Breakout ACKTR, against A2C", "acktr", ()),), 6400, 12_800),
}


def peer_python(venv: Path) -> Path:
    python, stamp = venv / "bin" / "python", venv / "built-from"
    if not stamp.exists() or stamp.read_text() != repr(PEER_PACKAGES):
        say(f"Installing stable-baselines3 into {venv}.")
        output_of(sys.executable, "-m", "venv", venv)
        output_of(python, "-m", "pip", "install", *PEER_PACKAGES)
        stamp.write_text(repr(PEER_PACKAGES))
    return python


def our_speed(ours: Ours, work: Work, extra_bindings: list[str]) -> float:
    """Through the command line, by the clock readings in its log."""
    bindings = (*ours.bindings, f"Run.log_every={work.first_step}", "Evaluation.every=None", *extra_bindings)
    flags = flags_for(ours.config, *bindings)
    with tempfile.TemporaryDirectory() as run:
        output_of(sys.executable, "-m", "runner", *flags, "--device=cpu", "--steps", work.last_step, "--base_dir", run)
        first, *_, last = (line for line in read_lines(Path(run)) if line["kind"] == "train")
    return (last["step"] - first["step"]) / (last["time"] - first["time"])


def compare(name: str, work: Work, python: Path, flags: argparse.Namespace) -> list[dict]:
    def peer_speed(threads: int) -> float:
        speed = float(output_of(python, SUPPORT / "bench_peer.py", name, threads, work.first_step, work.last_step))
        say(f"stable-baselines3, {name}, {threads} threads: {speed:,.1f} steps/s")
        return speed

    cores = machine.cores()
    tried = {threads: peer_speed(threads) for threads in sorted({cores, *(2**n for n in range(cores.bit_length()))})}
    best_threads = max(tried, key=tried.__getitem__)
    peer = [tried[best_threads]]
    ours: dict[Ours, list[float]] = {each: [] for each in work.ours}
    for repeat in range(flags.runs):
        if repeat:
            peer.append(peer_speed(best_threads))
        for each, speeds in ours.items():
            speeds.append(our_speed(each, work, flags.gin_bindings))
            say(f"{each.name}: {speeds[-1]:,.1f} steps/s")
    theirs = statistics.median(peer)
    medians = {each.name: statistics.median(speeds) for each, speeds in ours.items()}
    return [{"name": name, "ours": speed, "peer": theirs, "ratio": speed / theirs} for name, speed in medians.items()]


def matrix_product_peak() -> float:
    """The best of many large float32 products on all cores, in FLOP per second."""
    side = 1024 * round(machine.cores() ** (1 / 3) + 1)
    matrix, seconds = np.ones((side, side), np.float32), []
    other, result = matrix.copy(), matrix.copy()
    for _ in range(20):
        start = time.perf_counter()
        np.matmul(matrix, other, out=result)
        seconds.append(time.perf_counter() - start)
    return 2 * side**3 / min(seconds)


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    parser.add_argument("--work", action="append", choices=list(WORKS), help="may be repeated (default: all)")
    parser.add_argument("--runs", type=positive, default=3, help="of each side (default: 3)")
    parser.add_argument("--bfloat16", action="store_true", help="add Pong DQN with Torso.bfloat16")
    parser.add_argument("--gin_bindings", action="append", default=[], help="for our runs")
    parser.add_argument("--peer_venv", type=Path, default=SUPPORT.parents[1] / ".venv-peer", help="built if missing")
    parser.add_argument("--json", action="store_true", help="print one list of {name, ours, peer, ratio}")
    flags = parser.parse_args()
    if flags.bfloat16:
        WORKS["pong"] = WORKS["pong"]._replace(ours=(*WORKS["pong"].ours, _BFLOAT16))

    python = peer_python(flags.peer_venv)
    rows = [row for name in flags.work or WORKS for row in compare(name, WORKS[name], python, flags)]
    say(f"Medians of {flags.runs} runs on {machine.cores()} cores of {machine.cpu_model()}.")
    for row in rows:
        if row["name"] == _PONG_DQN.name:
            used, peak = row["ours"] * PONG_DQN_FLOP_PER_STEP, matrix_product_peak()
            say(f"Pong DQN does {used / 1e9:.0f} GFLOP/s, {used / peak:.0%} of the peak of {peak / 1e9:.0f}.")
    table = [f"{row['name']:40}{row['ours']:9,.0f}{row['peer']:9,.0f}{row['ratio']:7.2f}" for row in rows]
    print(json.dumps(rows, indent=2) if flags.json else "\n".join([f"{'ours':>49}{'peer':>9}{'ratio':>7}", *table]))


if __name__ == "__main__":
    main()
