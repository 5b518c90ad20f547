"""The published results that the shipped configs are held against, and the records of our runs."""

import dataclasses
import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

DOCS = Path(__file__).resolve().parents[2] / "docs"
# Used where a source gives no spread.
_LEAST_SHARE = 0.8


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """A run's score follows the source's protocol, which is one of `episodes`, `last_steps` and `last_games`.

    Attributes:
        spread: The lowest and highest score that the source gives.
        episodes: The mean of an evaluation of this many episodes, at the end.
        last_steps: The mean of the training games that ended in this many last steps.
        last_games: The mean of this many last training games.
    """

    config: str
    env: str
    steps: int
    published: float | None
    spread: tuple[float, float] | None = None
    episodes: int = 0
    last_steps: int = 0
    last_games: int = 0
    seeds: Sequence[int] = (0,)

    @property
    def name(self) -> str:
        return f"{self.config}-{self.env}".replace("/", "-").lower()

    def record(self, seed: int) -> Path:
        return DOCS / "scores" / f"{self.name}-seed{seed}.json"

    def results(self) -> list[dict[str, Any]]:
        return [json.loads(path.read_text()) for path in map(self.record, self.seeds) if path.exists()]

    def score(self) -> float:
        return statistics.fmean(result["score"] for result in self.results())

    def is_reached(self) -> bool:
        if self.published is None:
            return True
        return self.score() >= (self.spread[0] if self.spread else _LEAST_SHARE * self.published)


def _on_breakout(config: str, steps: int, published: float, spread: tuple[float, float]) -> Benchmark:
    """Against Dopamine's five seeds."""
    return Benchmark(config, "Breakout", steps, published, spread, last_steps=250_000)


BENCHMARKS = (
    _on_breakout("dqn", 500_000, 6.5, (6.4, 6.6)),
    _on_breakout("dqn_rmsprop", 1_000_000, 6.7, (5.9, 7.5)),
    _on_breakout("c51", 500_000, 2.9, (2.7, 3.1)),
    _on_breakout("qr_dqn", 250_000, 4.5, (4.4, 4.6)),
    _on_breakout("rainbow_compact", 500_000, 4.5, (4.1, 5.1)),
    # No run of the full Rainbow is published, so it is held against the best seed of the compact one.
    # Their score is from the steps 250,000 to 500,000. Seed 0 served to choose Adam's epsilon.
    Benchmark("rainbow", "Breakout", 340_000, 5.1, (5.1, 5.1), last_steps=90_000, seeds=(1,)),
    Benchmark("rainbow_100k", "Freeway", 100_000, published=27.9, episodes=10),
    Benchmark("rainbow_100k", "Hero", 100_000, published=6857, episodes=10),
    Benchmark("acktr", "Breakout", 1_000_000, published=11, last_games=100),
    Benchmark("acktr_lstm", "Breakout", 1_000_000, published=None, last_games=100),
    Benchmark("continuous/acktr_mujoco", "Hopper-v5", 1_000_000, published=2428, episodes=10),
    Benchmark("classic/dqn", "Acrobot-v1", 100_000, -76.6, (-88.4, -64.8), episodes=100, seeds=(0, 1, 2)),
    # Seeds 0 to 2 served to choose its schedule.
    Benchmark("classic/dqn_wide", "LunarLander-v3", 100_000, 154.4, (75.2, 233.6), episodes=100, seeds=(3, 4, 5)),
)
