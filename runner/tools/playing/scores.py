"""Scores a loaded policy on seeded episodes."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from runner.envs.journal import Episode
from runner.interface import seeds
from runner.system.console import say
from runner.system.text import counted
from runner.tools.playing.loading import Loaded
from runner.training.episode_values import EpisodeValues
from runner.training.evaluation import Evaluator, Moment

_SECONDS_BETWEEN_LINES = 10


@dataclasses.dataclass(frozen=True)
class Scores:
    episodes: list[Episode]
    seed: int
    selection_score: float | None
    is_shaped: bool
    environment: str
    info: dict[str, float]  # The means of what the log would take from the episodes' info.

    def as_json(self) -> dict[str, Any]:
        returns = [episode.score for episode in self.episodes]
        return {
            "returns": returns,
            "mean": float(np.mean(returns)),
            "std": float(np.std(returns)),
            "lengths": [episode.length for episode in self.episodes],
            **({"shaped_returns": [episode.shaped for episode in self.episodes]} if self.is_shaped else {}),
            "info": {name: mean if math.isfinite(mean) else None for name, mean in self.info.items()},
            "environment": self.environment,
            "seed": self.seed,
            "selected": self.selection_score is not None,
        }

    def __str__(self) -> str:
        value, count = self.as_json(), len(self.episodes)
        text = (
            f"Return {value['mean']:,.2f} ± {value['std']:,.2f} (mean and standard deviation; "
            f"from {min(value['returns']):,g} to {max(value['returns']):,g}) "
            f"in {counted(count, 'episode')} of {np.mean(value['lengths']):,.0f} steps, with seed {self.seed}."
        )
        text += "".join(f"\nMean {name}: {mean:,.4g}" for name, mean in self.info.items())
        if self.selection_score is not None:
            text += (
                f"\nThis policy was selected as its run's best, for a return of {self.selection_score:,.2f} in other "
                "episodes. Do not compare it with final scores."
            )
        return text


def score(loaded: Loaded, episodes: int | None, seed: int, watch: Callable[[Moment], object] | None = None) -> Scores:
    experiment, family = loaded.experiment, loaded.evaluated_in
    settings = dataclasses.replace(experiment.evaluation, episodes=episodes or experiment.evaluation.episodes)
    done, last_line = 0, time.monotonic()

    def count_episode() -> None:
        nonlocal done, last_line
        done += 1
        if done < settings.episodes and time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            say(f"Played {done:,} of {settings.episodes:,} episodes.")
            last_line = time.monotonic()

    say(f"{loaded.fingerprint.values['agent']} on {experiment.device}. {family.protocol}.")
    evaluator = Evaluator(experiment.agent.policy, experiment.backend, family, settings)
    # A stream of its own, so that no episode is one on which the best policy was selected.
    own_seed = seeds.derive(seed, "eval command")
    played = evaluator.play(own_seed, loaded.statistics, on_episode=count_episode, watch=watch) or []
    if cut := sum(episode.length >= settings.max_episode_steps for episode in played):
        say(f"{cut:,} of the episodes ended at Evaluation.max_episode_steps = {settings.max_episode_steps:,}.")
    has_success = loaded.checkpoint.record.bookkeeping.get("has_success", False)
    info = EpisodeValues(experiment.environment, settings, has_success).info_means(played)
    return Scores(played, seed, loaded.selection_score, evaluator.shapes_rewards, family.facts["id"], info)
