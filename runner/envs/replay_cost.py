"""Tells the owner of an environment, early, what it will cost that a resume replays it."""

from runner.envs.group import EnvGroup
from runner.envs.simulator import FIRST_SEED
from runner.system.console import say
from runner.system.text import format_bytes, format_duration

_SAVE_IT = "To resume at once, give the environment and each wrapper of your own get_state() and set_state(state)."
REMEDIES = (
    f"{_SAVE_IT} Or, if they keep nothing from one episode to the next, bind Environment.reseed_after_steps = 2000."
)
_LONG_SECONDS, _MANY_BYTES = 60, 2**28
_SECONDS_BEFORE_A_WARNING = 1.0


def remedies_for(envs: EnvGroup) -> str:
    if envs.is_batch:
        return f"{_SAVE_IT} In plain Python, `return {{}}` and `pass` are enough. Or use its copies one by one."
    if envs.restore_points == FIRST_SEED:
        return REMEDIES
    return f"{_SAVE_IT} Or end its episodes, with Environment.max_episode_steps."


class ReplayCost:
    """`has_time_limit` is whether the environment's episodes are sure to end."""

    def __init__(self, envs: EnvGroup, last_step: int, *, has_time_limit: bool = False) -> None:
        self._envs, self._first_step, self._last_step = envs, envs.steps, last_step
        self._first_seconds = envs.seconds
        may_grow = envs.restore_points == FIRST_SEED or (envs.restore_points.kind != "state" and not has_time_limit)
        self._next_look = _SECONDS_BEFORE_A_WARNING if may_grow else float("inf")

    def warn_if_long(self, *, has_ended_an_episode: bool = True) -> None:
        """Cheap enough for every step. It looks whenever the time measured has doubled, and speaks once."""
        envs = self._envs
        if (measured := envs.seconds - self._first_seconds) < self._next_look:
            return
        self._next_look = 2 * measured
        seconds_per_step = measured / (envs.steps - self._first_step)
        lengths = [each.steps for each in envs.journals]
        # A restore point is set only between two episodes, and there may be only one.
        is_overdue = max(lengths) > (envs.restore_points.every or 0)
        is_endless = is_overdue and (not has_ended_an_episode or seconds_per_step * max(lengths) >= _LONG_SECONDS)
        seconds, size = seconds_per_step * self._last_step, envs.actions.bytes_per_step * self._last_step
        if (seconds >= _LONG_SECONDS or size >= _MANY_BYTES) and (envs.restore_points == FIRST_SEED or is_endless):
            self._next_look = float("inf")
            how = "from its first step" if envs.restore_points == FIRST_SEED else "from the start of its episode"
            until = "which" if envs.restore_points == FIRST_SEED else "and if that never ends, the replay"
            held = f" Its actions will take {format_bytes(size)}, in memory and on disk." if size >= _MANY_BYTES else ""
            say(
                f"A resume replays this environment {how}, {until} by step {self._last_step:,} will take about "
                f"{format_duration(seconds)}.{held}\n{remedies_for(envs)}"
            )
