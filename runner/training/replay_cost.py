"""Tells the owner of a slow environment, early, that a resume will have to replay all of its steps."""

from runner.envs.group import EnvGroup
from runner.envs.simulator import FIRST_SEED
from runner.system.console import say
from runner.system.units import format_duration

REMEDIES = (
    "To resume at once, give the environment and each wrapper of your own get_state() and set_state(state). "
    "Or, if they keep nothing from one episode to the next, bind Environment.reseed_after_steps = 2000."
)
_LONG_SECONDS = 60
_SECONDS_TO_MEASURE = 1.0


class ReplayCost:
    def __init__(self, envs: EnvGroup, last_step: int) -> None:
        self._envs, self._first_step, self._last_step = envs, envs.steps, last_step
        self._next_look = _SECONDS_TO_MEASURE if envs.restore_points == FIRST_SEED else float("inf")

    def warn_if_long(self) -> None:
        """Cheap enough for every step. It looks whenever the time measured has doubled, and speaks once."""
        envs = self._envs
        if envs.seconds < self._next_look:
            return
        self._next_look = 2 * envs.seconds
        seconds = envs.seconds / (envs.steps - self._first_step) * self._last_step
        if seconds >= _LONG_SECONDS:
            self._next_look = float("inf")
            say(
                "A resume replays this environment from its first step, which by step "
                f"{self._last_step:,} will take about {format_duration(seconds)}.\n{REMEDIES}"
            )
