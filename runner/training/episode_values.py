"""What the log says about episodes."""

import math
import statistics
from collections.abc import Mapping, Sequence

from runner.envs.journal import Episode
from runner.envs.lookup import rules_of
from runner.envs.settings import Environment
from runner.fingerprint.tasks import CUT, log_key
from runner.interface.callback import logged_name
from runner.storage.metrics_reader import SUCCESS
from runner.system.console import say
from runner.system.text import listing
from runner.training.evaluation import Played

_OURS = ("return", "return_std", "shaped_return", "length", CUT)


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

    def of(self, episode: Episode, *, is_shaped: bool) -> dict[str, float]:
        values = {"return": episode.score, "length": episode.length}
        if is_shaped:
            values[self._shaped_key] = episode.shaped
        return values | self._of_info(episode.info)

    def means(self, played: Played) -> dict[str, float]:
        """For an evaluation, which leaves `has_success` as it was. That says nothing of a held-out environment."""
        episodes, had_success, is_held_out = played.episodes, self.has_success, played.arena.settings.held_out
        self.has_success = any(SUCCESS in each.info for each in episodes) or (had_success and not is_held_out)
        values = [self.of(episode, is_shaped=played.shapes_rewards) for episode in episodes]
        self.has_success = had_success
        names = dict.fromkeys(name for each in values for name in each)
        means = {name: _mean([each[name] for each in values if name in each]) for name in names}
        spread = math.sqrt(statistics.fmean((each["return"] - means["return"]) ** 2 for each in values))
        return (
            {"return": means["return"], "return_std": spread} | means | ({CUT: len(played.cut)} if played.cut else {})
        )

    def info_means(self, played: Played) -> dict[str, float]:
        means = self.means(played)
        return {name: mean for name, mean in means.items() if name in (SUCCESS, *self._logged_names.values())}

    def _of_info(self, info: Mapping[str, float]) -> dict[str, float]:
        if missing := sorted(self._unchecked - info.keys()):
            say(
                f"Environment.log_info: an episode ended with no number under {listing(missing)} in its last info, "
                f"which has numbers under: {listing(info, 20) or 'no key'}. Such episodes are logged without it."
            )
            self._unchecked -= set(missing)
        self.has_success |= SUCCESS in info
        success = {SUCCESS: info.get(SUCCESS, 0.0)} if self.has_success else {}
        return success | {name: info[key] for key, name in self._logged_names.items() if key in info}


def _mean(values: Sequence[float]) -> float:
    return statistics.fmean(values) if all(map(math.isfinite, values)) else math.nan
