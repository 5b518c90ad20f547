"""Times our configs and the peers to a score, one after the other, from the start of each process.

The score is the mean of the last 20 training games. On Pong it must then stay above 16 for 100,000 steps. Breakout has
no goal, and compares the scores after equal minutes. No side has sticky actions, and all compute in float32. Each run
is recorded in docs/scores/, and is not made again unless its record is deleted. Run it on a machine that does nothing
else.
"""

import argparse
import collections
import contextlib
import json
import math
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from runner.storage.layout import METRICS
from runner.storage.saved_run import SavedRun
from runner.system import machine
from scripts.support.peer_setup import PLAIN, SB3, SBX, Peer, add_venv_flag
from scripts.support.published import DOCS
from scripts.support.trials import RUNNER, flags_for, run_main

GAMES_IN_A_SCORE, CURVE_POINTS = 20, 100


class Goal(NamedTuple):
    """Once it is `score`, the score must stay above `floor` for `holds_for` steps."""

    score: float
    floor: float = -math.inf
    holds_for: int = 0


class Ours(NamedTuple):
    config: str
    bindings: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return f"rl-runner, {self.config}.gin"


class Race(NamedTuple):
    goal: Goal
    seeds: dict[Ours | Peer, Sequence[int]]  # No config was chosen on them.


class Game(NamedTuple):
    seconds: float
    step: int
    score: float


_SB3_PPO, _SB3_DQN = Peer(f"{SB3} PPO", "baselines.zoo_ppo"), Peer(f"{SB3} DQN", "baselines.zoo_dqn")
_SBX_PPO, _PLAIN_PQN = Peer(f"{SBX} PPO", "baselines.sbx_ppo"), Peer(f"{PLAIN} PQN", "plain_pqn.train")
_BREAKOUT = (
    "Environment.id='BreakoutNoFrameskip-v4'",
    *(
        "Atari.sticky_actions=False",
        "Atari.noop_max=30",
        "Atari.fire_on_reset=True",
        "Atari.terminal_on_life_loss=True",
    ),
)
RACES = {
    "Pong": Race(Goal(18, 16, 100_000), {Ours("pqn"): (10, 11, 12), _PLAIN_PQN: [10], _SB3_PPO: [10], _SB3_DQN: [10]}),
    "Breakout": Race(Goal(math.inf), {Ours("pqn", _BREAKOUT): [10], Ours("dqn", _BREAKOUT): [10]}),
    "CartPole": Race(Goal(475), dict.fromkeys((Ours("classic/pqn"), _SB3_PPO, _SBX_PPO), range(10, 15))),
}


def our_games(ours: Ours, seed: int) -> Generator[Game]:
    with tempfile.TemporaryDirectory() as folder:
        flags = flags_for(ours.config, *ours.bindings, "Evaluation.every=None")
        flags += ["--device=cpu", "--seed", str(seed), "--base_dir", folder]
        began, seen, has_ended = time.time(), 0, False
        with _running([*RUNNER, *flags], stderr=subprocess.DEVNULL) as process:
            while not has_ended:
                time.sleep(5)  # The log has each game's time, so looking seldom costs no precision.
                has_ended = process.poll() is not None
                if not Path(folder, METRICS).exists():
                    continue
                lines = [line for line in SavedRun(Path(folder)).lines() if line["kind"] == "episode"]
                yield from (Game(line["time"] - began, line["step"], line["return"]) for line in lines[seen:])
                seen = len(lines)


def peers_games(command: list[str]) -> Generator[Game]:
    began = time.time()
    with _running(command, stdout=subprocess.PIPE) as process:
        for step, score in map(str.split, process.stdout or ()):
            yield Game(time.time() - began, int(step), float(score))


@contextlib.contextmanager
def _running(command: list[str], **streams: Any) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(command, text=True, **streams) as process:
        try:
            yield process
            if process.wait():
                raise SystemExit(f"{' '.join(command)} failed.")
        finally:
            process.kill()


def follow(games: Iterable[Game], goal: Goal, max_seconds: float) -> tuple[Game | None, list[Game]]:
    """Where the goal was reached for good, if it was, and the score after each game."""
    recent, curve, reached = collections.deque[float](maxlen=GAMES_IN_A_SCORE), list[Game](), None
    for game in games:
        recent.append(game.score)
        curve.append(now := game._replace(score=statistics.fmean(recent)))
        if now.score <= goal.floor:
            reached = None
        elif now.score >= goal.score and len(recent) == GAMES_IN_A_SCORE:
            reached = reached or now
        if reached and now.step >= reached.step + goal.holds_for:
            return reached, curve
        if now.seconds >= max_seconds:
            break
    return None, curve


def record_of(game: str, side: Ours | Peer, seed: int, flags: argparse.Namespace) -> dict[str, Any]:
    file = DOCS / "scores" / (re.sub(r"\W+", "-", f"time {game} {side.name} seed{seed}").lower() + ".json")
    if not file.exists():
        if isinstance(side, Ours):
            games = our_games(side, seed)
        else:
            threads = 1 if game == "CartPole" else machine.cores()  # More only slow a small network down.
            games = peers_games(side.command(flags.peer_venv, game, threads, "--seed", seed))
        with contextlib.closing(games):
            reached, curve = follow(games, RACES[game].goal, flags.minutes * 60)
        points = [*curve[: -1 : math.ceil(len(curve) / CURVE_POINTS)], curve[-1]]
        record = {"cpu": machine.cpu_model(), "reached": reached and reached._asdict()}
        file.write_text(json.dumps(record | {"curve": [[round(n, 1) for n in each] for each in points]}) + "\n")
    return dict(json.loads(file.read_text()))


def summary(records: Sequence[dict[str, Any]]) -> str:
    times = [each["reached"]["seconds"] if each["reached"] else math.inf for each in records]
    ends = [Game(*each["curve"][-1]) for each in records]
    by_seed = (
        f"{took:.1f} s"
        if took < math.inf
        else f"a score of {end.score} after {end.seconds:.0f} s and {end.step:,} steps"
        for took, end in zip(times, ends, strict=True)
    )
    median = statistics.median(times)
    return ", ".join(by_seed) + (f"; the median is {median:.1f} s" if median < math.inf else "")


def draw(game: str, sides: dict[str, list[dict[str, Any]]]) -> None:
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.add_subplot(xlabel="minutes", ylabel=f"{game}, mean of the last {GAMES_IN_A_SCORE} games")
    axes.axhline(RACES[game].goal.score, color="black", linestyle="--", linewidth=1)
    for colour, (name, records) in enumerate(sides.items()):
        for index, record in enumerate(records):
            seconds, _, scores = zip(*record["curve"], strict=True)
            axes.plot([each / 60 for each in seconds], scores, color=f"C{colour}", label=None if index else name)
    axes.set_xlim(0)
    axes.legend()
    figure.savefig(DOCS / "images" / f"time-{game.lower()}.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("game", choices=RACES)
    parser.add_argument("--minutes", type=float, default=60, help="after which a run is given up (default: 60)")
    add_venv_flag(parser)
    flags = parser.parse_args()
    sides = {}
    for side, seeds in RACES[flags.game].seeds.items():
        sides[side.name] = [record_of(flags.game, side, seed, flags) for seed in seeds]
        print(f"{side.name}: {summary(sides[side.name])}", flush=True)
    if flags.game == "Pong":
        draw(flags.game, sides)


if __name__ == "__main__":
    run_main(main)
