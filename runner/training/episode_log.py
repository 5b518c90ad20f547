"""Picks the numbers that are logged of episodes, and keeps their lines few."""

import math
import statistics
from collections.abc import Mapping, Sequence

import numpy as np

from runner.envs.lookup import rules_of
from runner.envs.settings import MANY_COPIES, Environment
from runner.envs.streams import Episodes
from runner.fingerprint.tasks import CUT, SUCCESS, log_key
from runner.interface.callback import logged_name
from runner.storage.record import Bookkeeping
from runner.system.console import say
from runner.system.text import listing
from runner.training.evaluation import Played

_COUNT = "episodes"
_OURS = ("return", "return_std", "shaped_return", "length", CUT)
_ONE_BY_ONE, _ONE_BY_ONE_OF_MANY = 100_000, 10_000
_LATER_SHARE = 1000


class EpisodeLines:
    """The first episodes get a line each. Later, a line has the means of a thousandth of all episodes so far."""

    def __init__(self, bookkeeping: Bookkeeping, copies: int) -> None:
        self._bookkeeping = bookkeeping
        self._one_by_one = _ONE_BY_ONE_OF_MANY if copies >= MANY_COPIES else _ONE_BY_ONE

    def of(self, steps: np.ndarray, columns: Mapping[str, np.ndarray]) -> list[tuple[int, dict[str, float]]]:
        """The lines that these episodes complete, each with its step. In `columns`, NaN stands for no number."""
        kept = self._bookkeeping
        done = max(0, min(len(steps), self._one_by_one - kept.logged_episodes))
        lines = []
        if done:
            for step, *values in zip(
                steps[:done].tolist(), *(each.tolist() for each in columns.values()), strict=False
            ):
                lines.append(
                    (step, {name: each for name, each in zip(columns, values, strict=True) if not math.isnan(each)})
                )
            kept.logged_episodes += done
        while done < len(steps):
            totals, size = kept.episode_totals, kept.logged_episodes // _LATER_SHARE
            missing = max(1, size - int(totals.get("return", (0, 0))[1]))
            for name, column in columns.items():
                given = column[done : done + missing]
                given = given if name in _OURS else given[~np.isnan(given)]
                total, count = totals.get(name, (0.0, 0))
                totals[name] = [total + float(given.sum()), count + len(given)]
            if (done := done + missing) <= len(steps):
                count = int(totals["return"][1])
                means = {name: total / count for name, (total, count) in totals.items() if count}
                lines.append((int(steps[done - 1]), {_COUNT: count} | means))
                kept.logged_episodes, kept.episode_totals = kept.logged_episodes + count, {}
        return lines


class EpisodeValues:
    """Picks the numbers to log. `sources` are those of the evaluations that share a line.

    Attributes:
        has_success: Whether an episode's info has had `is_success`. Some environments give it only on a success, so
            from then on an episode without it counts as a failure.
    """

    def __init__(self, environment: Environment, has_success: bool, sources: Sequence[str] = ()) -> None:
        self.has_success = has_success
        self._shaped_key = rules_of(environment).shaped_key
        self._unchecked = set(environment.log_info)
        keys = (*_OURS, SUCCESS, *environment.log_info)
        ours = {*_OURS, *(log_key(source, key) for source in sources for key in keys if source != "eval")}
        self._logged_names = {key: logged_name(key, "info", ours) for key in environment.log_info}

    def of(self, episodes: Episodes, *, is_shaped: bool) -> dict[str, np.ndarray]:
        """NaN stands for no number."""
        columns = {"return": episodes.score, "length": episodes.length}
        if is_shaped:
            columns[self._shaped_key] = episodes.shaped
        info = episodes.info
        if self._unchecked:
            self._name_missing_keys(info)
        if self.has_success or SUCCESS in info:
            success = info.get(SUCCESS, np.full(len(episodes.score), math.nan))
            counts = self.has_success | np.logical_or.accumulate(~np.isnan(success))
            columns[SUCCESS] = np.where(counts & np.isnan(success), 0.0, success)
            self.has_success = bool(counts[-1])
        return columns | {name: info[key] for key, name in self._logged_names.items() if key in info}

    def means(self, played: Played) -> dict[str, float]:
        """For an evaluation, which leaves `has_success` as it was. That says nothing of a held-out environment."""
        episodes, had_success, is_held_out = (
            Episodes.of(played.episodes),
            self.has_success,
            played.arena.settings.held_out,
        )
        self.has_success = SUCCESS in episodes.info or (had_success and not is_held_out)
        columns = self.of(episodes, is_shaped=played.shapes_rewards)
        self.has_success = had_success
        means = {name: _mean(column[~np.isnan(column)].tolist()) for name, column in columns.items()}
        spread = math.sqrt(statistics.fmean((each - means["return"]) ** 2 for each in columns["return"].tolist()))
        return (
            {"return": means["return"], "return_std": spread} | means | ({CUT: len(played.cut)} if played.cut else {})
        )

    def info_means(self, played: Played) -> dict[str, float]:
        means = self.means(played)
        return {name: mean for name, mean in means.items() if name in (SUCCESS, *self._logged_names.values())}

    def _name_missing_keys(self, info: Mapping[str, np.ndarray]) -> None:
        given = [key for key, column in info.items() if not np.isnan(column).any()]
        if missing := sorted(self._unchecked.difference(given)):
            say(
                f"Environment.log_info: an episode ended with no number under {listing(missing)} in its last info, "
                f"which has numbers under: {listing(given, 20) or 'no key'}. Such episodes are logged without it."
            )
            self._unchecked -= set(missing)


def _mean(values: Sequence[float]) -> float:
    return statistics.fmean(values) if all(map(math.isfinite, values)) else math.nan
