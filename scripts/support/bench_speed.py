"""Times us and our peers in alternation, on the same work, and prints the medians in steps per second.

Both have the same network, batch, updates per step, environment count and precision. The DQNs act greedily, as they
do for most of a run. Start-up and compilation are left out. Run it on a machine that does nothing else.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

from runner.storage.saved_run import SavedRun
from runner.system import machine
from runner.system.console import say
from scripts.support.peer_setup import PLAIN, SB3, SBX, Peer, add_venv_flag
from scripts.support.trials import RUNNER, flags_for, output_of, positive

GAMES = ("Pong", "Breakout", "Qbert", "Seaquest", "MsPacman", "SpaceInvaders")


class Ours(NamedTuple):
    name: str
    config: str
    bindings: tuple[str, ...]


class Work(NamedTuple):
    """Our runs that are compared with the fastest of the peers, and the steps between which all are timed."""

    game: str
    ours: tuple[Ours, ...]
    peers: tuple[Peer, ...]
    first_step: int
    last_step: int


_GREEDY = ("DQN.warmup_steps=1000", "DQN.epsilon_start=0.01", "DQN.epsilon_end=0.01")
_BFLOAT16 = Ours("Pong DQN in bfloat16, against float32", "dqn", (*_GREEDY, "Torso.bfloat16=True"))
_SB3_DQN, _SBX_DQN, _SB3_A2C = Peer(SB3, "baselines.dqn"), Peer(SBX, "baselines.sbx_dqn"), Peer(SB3, "baselines.a2c")
_PLAIN_PQN, _PLAIN_RAINBOW = Peer(PLAIN, "plain_pqn.train"), Peer(PLAIN, "plain_rainbow.train")
_RAINBOW = Ours("Pong Rainbow", "rainbow", ("Rainbow.warmup_steps=1000",))


def _dqn_on(game: str) -> Work:
    return Work(game, (Ours(f"{game} DQN", "dqn", (*_GREEDY, f"Environment.id={game!r}")),), (_SB3_DQN,), 1200, 2400)


def _pqn_on(game: str) -> Work:
    return Work(game, (Ours(f"{game} PQN", "pqn", (f"Environment.id={game!r}",)),), (_PLAIN_PQN,), 4096, 16_384)


WORKS = {
    **{game: _dqn_on(game) for game in GAMES},
    **{f"pqn-{game}": _pqn_on(game) for game in GAMES},
    "rainbow": Work("Pong", (_RAINBOW,), (_PLAIN_RAINBOW,), 1200, 2400),
    "cartpole": Work("CartPole", (Ours("CartPole DQN", "classic/dqn", _GREEDY),), (_SB3_DQN, _SBX_DQN), 2048, 12_288),
    # Whole periods of KFAC.invert_every, after the first with its extra decompositions.
    "acktr": Work("Breakout", (Ours("Breakout ACKTR, against A2C", "acktr", ()),), (_SB3_A2C,), 6400, 12_800),
}


def our_speed(ours: Ours, work: Work, extra_bindings: list[str]) -> float:
    """Through the command line, by the clock readings in its log."""
    bindings = (*ours.bindings, f"Run.log_every={work.first_step}", "Evaluation.every=None", *extra_bindings)
    flags = flags_for(ours.config, *bindings)
    with tempfile.TemporaryDirectory() as run:
        output_of(*RUNNER, *flags, "--device=cpu", "--steps", work.last_step, "--base_dir", run)
        first, *_, last = (line for line in SavedRun(Path(run)).lines() if line["kind"] == "train")
    return (last["step"] - first["step"]) / (last["time"] - first["time"])


def compare(work: Work, flags: argparse.Namespace) -> list[dict]:
    def peer_speed(which: Peer, threads: int) -> float:
        between = ("--between", work.first_step, work.last_step)
        speed = float(output_of(*which.command(flags.peer_venv, work.game, threads, *between)))
        say(f"{which.name}, {work.game}, {threads} threads: {speed:,.1f} steps/s")
        return speed

    cores = machine.cores()
    counts = [flags.threads] if flags.threads else sorted({cores, *(2**n for n in range(cores.bit_length()))})
    # SBX computes in JAX, which chooses its own threads.
    setups = [(which, threads) for which in work.peers for threads in ([cores] if which.name == SBX else counts)]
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
        {"name": name, "ours": speed, "peer": theirs, "ratio": speed / theirs, "peer_name": best[0].name}
        for name, speed in medians.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    parser.add_argument(
        "--work", action="append", choices=[name.lower() for name in WORKS], help="may be repeated (default: all)"
    )
    parser.add_argument("--runs", type=positive, default=3, help="of each side (default: 3)")
    parser.add_argument("--threads", type=positive, help="of PyTorch (default: the fastest)")
    parser.add_argument("--bfloat16", action="store_true", help="add Pong DQN with Torso.bfloat16")
    parser.add_argument("--gin_bindings", action="append", default=[], help="for our runs")
    add_venv_flag(parser)
    parser.add_argument("--json", action="store_true", help="print one list of {name, ours, peer, ratio, peer_name}")
    flags = parser.parse_args()
    if flags.bfloat16:
        WORKS["Pong"] = WORKS["Pong"]._replace(ours=(*WORKS["Pong"].ours, _BFLOAT16))

    rows = [
        row for name in WORKS if not flags.work or name.lower() in flags.work for row in compare(WORKS[name], flags)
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
