"""Times us and our peers in alternation, on the same work, and prints the medians in steps per second.

Both have the same network, batch, updates per step, environment count and precision, and act greedily, as they do
for most of a run. Start-up and compilation are left out. Run it on a machine that does nothing else.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from runner.storage.saved_run import SavedRun
from runner.system import machine
from runner.system.console import say
from scripts.support.trials import RUNNER, flags_for, output_of, positive

SUPPORT = Path(__file__).resolve().parent
PEER_PACKAGES = (
    "stable-baselines3==2.9.2",
    "torch==2.13.0",
    "ale-py==0.12.1",
    "opencv-python-headless",
    "sbx-rl==0.28.0",
)
SB3, SBX = "stable-baselines3", "SBX"
GAMES = ("Pong", "Breakout", "Qbert", "Seaquest", "MsPacman", "SpaceInvaders")


class Ours(NamedTuple):
    name: str
    config: str
    bindings: tuple[str, ...]


class Work(NamedTuple):
    """Our runs that are compared with the fastest of the peers, and the steps between which all are timed."""

    ours: tuple[Ours, ...]
    first_step: int
    last_step: int
    peers: tuple[str, ...] = (SB3,)


_GREEDY = ("DQN.warmup_steps=1000", "DQN.epsilon_start=0.01", "DQN.epsilon_end=0.01")
_BFLOAT16 = Ours("Pong DQN in bfloat16, against float32", "dqn", (*_GREEDY, "Torso.bfloat16=True"))
_RAINBOW = Ours("Pong Rainbow, against DQN", "rainbow", ("Rainbow.warmup_steps=1000",))
WORKS = {
    game: Work((Ours(f"{game} DQN", "dqn", (*_GREEDY, f"Environment.id={game!r}")),), 1200, 2400) for game in GAMES
}
WORKS |= {
    "Pong": WORKS["Pong"]._replace(ours=(*WORKS["Pong"].ours, _RAINBOW)),
    "cartpole": Work((Ours("CartPole DQN", "classic/dqn", _GREEDY),), 2048, 12_288, (SB3, SBX)),
    # Whole periods of KFAC.invert_every, after the first with its extra decompositions.
    "acktr": Work((Ours("Breakout ACKTR, against A2C", "acktr", ()),), 6400, 12_800),
}


def peer_python(venv: Path) -> Path:
    python, stamp = venv / "bin" / "python", venv / "built-from"
    if not stamp.exists() or stamp.read_text() != repr(PEER_PACKAGES):
        say(f"Installing stable-baselines3 and SBX into {venv}.")
        output_of(sys.executable, "-m", "venv", venv)
        output_of(python, "-m", "pip", "install", *PEER_PACKAGES)
        stamp.write_text(repr(PEER_PACKAGES))
    return python


def our_speed(ours: Ours, work: Work, extra_bindings: list[str]) -> float:
    """Through the command line, by the clock readings in its log."""
    bindings = (*ours.bindings, f"Run.log_every={work.first_step}", "Evaluation.every=None", *extra_bindings)
    flags = flags_for(ours.config, *bindings)
    with tempfile.TemporaryDirectory() as run:
        output_of(*RUNNER, *flags, "--device=cpu", "--steps", work.last_step, "--base_dir", run)
        first, *_, last = (line for line in SavedRun(Path(run)).lines() if line["kind"] == "train")
    return (last["step"] - first["step"]) / (last["time"] - first["time"])


def compare(name: str, work: Work, python: Path, flags: argparse.Namespace) -> list[dict]:
    def peer_speed(which: str, threads: int) -> float:
        steps = (work.first_step, work.last_step)
        speed = float(output_of(python, SUPPORT / "bench_peer.py", which, name, threads, *steps))
        say(f"{which}, {name}, {threads} threads: {speed:,.1f} steps/s")
        return speed

    cores = machine.cores()
    counts = [flags.threads] if flags.threads else sorted({cores, *(2**n for n in range(cores.bit_length()))})
    # SBX computes in JAX, which chooses its own threads.
    setups = [(which, threads) for which in work.peers for threads in (counts if which == SB3 else [cores])]
    tried = {setup: peer_speed(*setup) for setup in setups}
    best = max(tried, key=tried.__getitem__)
    peer = [tried[best]]
    ours: dict[Ours, list[float]] = {each: [] for each in work.ours}
    for repeat in range(flags.runs):
        if repeat:
            peer.append(peer_speed(*best))
        for each, speeds in ours.items():
            speeds.append(our_speed(each, work, flags.gin_bindings))
            say(f"{each.name}: {speeds[-1]:,.1f} steps/s")
    theirs = statistics.median(peer)
    medians = {each.name: statistics.median(speeds) for each, speeds in ours.items()}
    return [
        {"name": name, "ours": speed, "peer": theirs, "ratio": speed / theirs, "peer_name": best[0]}
        for name, speed in medians.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    parser.add_argument(
        "--work", action="append", choices=[name.lower() for name in WORKS], help="may be repeated (default: all)"
    )
    parser.add_argument("--runs", type=positive, default=3, help="of each side (default: 3)")
    parser.add_argument("--threads", type=positive, help="of stable-baselines3 (default: the fastest)")
    parser.add_argument("--bfloat16", action="store_true", help="add Pong DQN with Torso.bfloat16")
    parser.add_argument("--gin_bindings", action="append", default=[], help="for our runs")
    parser.add_argument("--peer_venv", type=Path, default=SUPPORT.parents[1] / ".venv-peer", help="built if missing")
    parser.add_argument("--json", action="store_true", help="print one list of {name, ours, peer, ratio, peer_name}")
    flags = parser.parse_args()
    if flags.bfloat16:
        WORKS["Pong"] = WORKS["Pong"]._replace(ours=(*WORKS["Pong"].ours, _BFLOAT16))

    python = peer_python(flags.peer_venv)
    rows = [
        row
        for name in WORKS
        if not flags.work or name.lower() in flags.work
        for row in compare(name, WORKS[name], python, flags)
    ]
    say(f"Medians of {flags.runs} runs on {machine.cores()} cores of {machine.cpu_model()}.")
    if len(ratios := [row["ratio"] for row in rows if row["name"].removesuffix(" DQN") in GAMES]) == len(GAMES):
        say(f"The median ratio of DQN over the games is {statistics.median(ratios):.2f}.")
    table = [
        f"{row['name']:40}{row['ours']:9,.0f}{row['peer']:9,.0f}{row['ratio']:7.2f}  {row['peer_name']}" for row in rows
    ]
    print(json.dumps(rows, indent=2) if flags.json else "\n".join([f"{'ours':>49}{'peer':>9}{'ratio':>7}", *table]))


if __name__ == "__main__":
    main()
