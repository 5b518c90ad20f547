"""The published results that the shipped configs are held against, and the records of our runs."""

import dataclasses
import json
import statistics
from pathlib import Path
from typing import Any

DOCS = Path(__file__).resolve().parents[2] / "docs"
# Used where a source gives no spread.
_LEAST_SHARE = 0.8


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """A run's score follows the source's protocol, which is one of the last three attributes.

    Attributes:
        spread: The lowest and highest score that the source gives.
        episodes: The mean of an evaluation of this many episodes, at the end.
        last_steps: The mean of the training games that ended in this many last steps.
        last_games: The mean of this many last training games.
    """

    config: str
    env: str
    steps: int
    seeds: int
    published: float
    spread: tuple[float, float] | None = None
    episodes: int = 0
    last_steps: int = 0
    last_games: int = 0

    @property
    def name(self) -> str:
        return f"{self.config}-{self.env}".replace("/", "-").lower()

    def record(self, seed: int) -> Path:
        return DOCS / "scores" / f"{self.name}-seed{seed}.json"

    def results(self) -> list[dict[str, Any]]:
        return [json.loads(path.read_text()) for path in map(self.record, range(self.seeds)) if path.exists()]

    def score(self) -> float:
        return statistics.fmean(result["score"] for result in self.results())

    def is_reached(self) -> bool:
        return self.score() >= (self.spread[0] if self.spread else _LEAST_SHARE * self.published)


BENCHMARKS = (
    Benchmark("classic/dqn", "Acrobot-v1", 100_000, 3, published=-76.6, spread=(-88.4, -64.8), episodes=100),
    Benchmark("classic/dqn_wide", "LunarLander-v3", 100_000, 3, published=154.4, spread=(75.2, 233.6), episodes=100),
    Benchmark("continuous/acktr_mujoco", "Hopper-v5", 1_000_000, 1, published=2428, episodes=10),
    Benchmark("acktr", "Breakout", 1_000_000, 1, published=11, last_games=100),
    Benchmark("rainbow_100k", "Freeway", 100_000, 1, published=27.9, episodes=10),
    Benchmark("rainbow_100k", "Hero", 100_000, 1, published=6857, episodes=10),
    Benchmark("dqn", "Breakout", 1_000_000, 1, published=6.7, spread=(5.9, 7.5), last_steps=250_000),
    Benchmark("rainbow_compact", "Breakout", 1_000_000, 1, published=15.6, spread=(15.3, 16.0), last_steps=250_000),
)
