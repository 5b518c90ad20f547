"""Scores a loaded policy on seeded episodes."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from runner.envs.streams import Episode
from runner.fingerprint.tasks import CUT, title_of
from runner.interface import seeds
from runner.playing.loading import Loaded
from runner.system.console import say
from runner.system.text import counted, printable
from runner.training.episode_log import EpisodeValues
from runner.training.evaluation import Evaluator, Moment, Played, arenas_of

_SECONDS_BETWEEN_LINES = 10


@dataclasses.dataclass(frozen=True)
class Scores:
    played: Played
    seed: int
    selection_score: float | None
    info: dict[str, float]  # The means of what the log would take from the episodes' info.

    @property
    def episodes(self) -> list[Episode]:
        return self.played.episodes

    def as_json(self) -> dict[str, Any]:
        """Without the task's kwargs and wrappers, whose values an export must not give away."""
        returns = [episode.score for episode in self.episodes]
        shaped = [episode.shaped for episode in self.episodes]
        return {
            "returns": returns,
            "mean": float(np.mean(returns)),
            "std": float(np.std(returns)),
            "lengths": [episode.length for episode in self.episodes],
            **({"shaped_returns": shaped} if self.played.shapes_rewards else {}),
            CUT: len(self.played.cut),
            "info": {name: mean if math.isfinite(mean) else None for name, mean in self.info.items()},
            "environment": self.played.arena.family.facts["id"],
            "seed": self.seed,
            "selected": self.selection_score is not None,
        }

    def __str__(self) -> str:
        value, count, arena = self.as_json(), len(self.episodes), self.played.arena
        text = (
            f"{title_of(arena.source)} on {printable(arena.task)}\n"
            f"Return {value['mean']:,.2f} ± {value['std']:,.2f} (mean and standard deviation; "
            f"from {min(value['returns']):,g} to {max(value['returns']):,g}) "
            f"in {counted(count, 'episode')} of {np.mean(value['lengths']):,.0f} steps, with seed {self.seed}."
            f"{self.played.warning}"
        )
        text += "".join(f"\nMean {name}: {mean:,.4g}" for name, mean in self.info.items())
        if self.selection_score is not None and arena.source == "eval":
            text += (
                f"\nThis policy was selected as its run's best, for a return of {self.selection_score:,.2f} in other "
                "episodes. Do not compare it with final scores."
            )
        return text


def score(loaded: Loaded, episodes: int | None, seed: int) -> Scores:
    """On the task of the run's usual evaluation."""
    return scores_on(loaded, ["eval"], episodes, seed)[0]


def scores_on(
    loaded: Loaded,
    sources: Iterable[str],
    episodes: int | None,
    seed: int,
    watch: Callable[[Moment], object] | None = None,
) -> list[Scores]:
    """`sources` are keys of `Experiment.evaluations`."""
    experiment = loaded.experiment
    arenas = [
        each._replace(settings=dataclasses.replace(each.settings, episodes=episodes or each.settings.episodes))
        for each in arenas_of(experiment, loaded.statistics, sources)
    ]
    done, total, last_line = 0, sum(each.settings.episodes for each in arenas), time.monotonic()

    def count_episode() -> None:
        nonlocal done, last_line
        done += 1
        if done < total and time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            say(f"Played {done:,} of {total:,} episodes.")
            last_line = time.monotonic()

    protocols = ". ".join(dict.fromkeys(each.family.protocol for each in arenas))
    say(f"{loaded.fingerprint.values['agent']} on {experiment.device}. {protocols}.")
    # A stream of its own, so that no episode is one on which the best policy was selected.
    own_seed = seeds.derive(seed, "eval command")
    evaluator = Evaluator(experiment)
    results = evaluator.play(arenas, own_seed, loaded.statistics, on_episode=count_episode, watch=watch) or []
    values = EpisodeValues(experiment.environment, loaded.checkpoint.record.bookkeeping.get("has_success", False))
    return [Scores(played, seed, loaded.selection_score, values.info_means(played)) for played in results]
