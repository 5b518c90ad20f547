"""The published results that the shipped configs are held against."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """A run's score is an evaluation at its end, or a mean of its last training games.

    Attributes:
        least: The low end of the reference's spread.
        spread: What that spread is.
        episodes: Of the evaluation, if that is the score.
        last_steps: Otherwise, the games that ended in this many last steps.
        last_games: Or else this many last games.
    """

    config: str
    env: str
    steps: int
    seeds: int
    published: float
    least: float
    spread: str
    source: str
    episodes: int = 0
    last_steps: int = 0
    last_games: int = 0

    @property
    def name(self) -> str:
        return f"{self.config}-{self.env}".replace("/", "-").lower()


def _without_spread(published: float) -> dict:
    return {"published": published, "least": 0.8 * published, "spread": "none given; 80% stands in"}


_DER = "van Hasselt et al. (2019)"
_ZOO = "RL Baselines3 Zoo"

BENCHMARKS = (
    Benchmark("classic/dqn", "Acrobot-v1", 100_000, 3, -76.6, -88.4, "±11.8 over episodes", _ZOO, episodes=100),
    Benchmark("classic/dqn", "LunarLander-v3", 100_000, 3, 154.4, 75.2, "±79.2 over episodes", _ZOO, episodes=100),
    Benchmark(
        "continuous/acktr_mujoco", "Hopper-v5", 1_000_000, 3, **_without_spread(2428), source="Fujimoto et al. (2018)", episodes=10
    ),
    Benchmark("rainbow_100k", "Freeway", 100_000, 1, **_without_spread(27.9), source=_DER, episodes=10),
    Benchmark("rainbow_100k", "Hero", 100_000, 1, **_without_spread(6857), source=_DER, episodes=30),
    Benchmark("acktr", "Breakout", 1_000_000, 1, **_without_spread(11), source="OpenAI Baselines", last_games=100),
    Benchmark("dqn", "Breakout", 1_000_000, 1, 6.7, 5.9, "5.9 to 7.5 over 5 seeds", "Dopamine", last_steps=250_000),
    Benchmark(
        "rainbow_compact", "Breakout", 1_000_000, 1, 15.6, 15.3, "15.3 to 16.0 over 5 seeds", "Dopamine", last_steps=250_000
    ),
)
