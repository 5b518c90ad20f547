"""The protocol by which an Atari game is played, and its handling of lost lives and of pressing FIRE."""

import abc
import dataclasses

import numpy as np

from runner.envs.settings import Atari
from runner.envs.simulator import Outcome, Row, Simulator
from runner.interface.state import State

STICKY_PROBABILITY = 0.25
FRAMES_PER_SECOND = 60

# As in OpenAI Baselines. Action 2 follows FIRE because some games wait for a move.
_NOOP, _FIRE_AND_MOVE = (0,), (1, 2)


@dataclasses.dataclass(frozen=True)
class Protocol:
    """How a game is played: the `Atari` settings, with what the id and `Environment` add or override.

    Attributes:
        frame_skip: A fixed number, or the range (lowest, highest + 1) of a random skip.
        max_steps: If set, it replaces `max_frames`.
        revision: In 1, ale-py's own no-ops, FIRE and frame limit are used, and any fall in lives is terminal.
    """

    rom: str
    settings: Atari
    frame_skip: int | tuple[int, int]
    sticky_probability: float
    max_frames: int
    max_steps: int | None
    revision: int

    def in_words(self, *, is_fast: bool, is_preprocessed_by_user: bool) -> list[str]:
        settings, skip, is_first_revision = self.settings, self.frame_skip, self.revision == 1 and is_fast
        words = [f"{'sticky' if self.sticky_probability else 'no sticky'} actions"]
        if is_preprocessed_by_user:
            words.append("no-ops and frame skip as AtariPreprocessing has them")
        else:
            noops = f"0 to {settings.noop_max - 1}" if is_first_revision else f"1 to {settings.noop_max}"
            words.append(f"{noops} no-ops at the start" if settings.noop_max else "no no-ops")
            words.append(f"frame skip {skip}" if isinstance(skip, int) else f"frame skip {skip[0]} to {skip[1] - 1}")
        if settings.fire_on_reset and is_first_revision:
            words.append("one frame of FIRE in place of the first no-op")
        elif settings.fire_on_reset and self.revision > 1:
            each = "life" if settings.terminal_on_life_loss else "game"
            words.append(f"FIRE and a move to begin each {each} (if there is a FIRE)")
        words.append(f"a lost life is {'terminal' if settings.terminal_on_life_loss else 'not terminal'}")
        words.append(f"at most {self.max_steps:,} steps" if self.max_steps else f"at most {self.max_frames:,} frames")
        if is_fast:
            words.append(f"the screen at {'any end' if is_first_revision else 'game over'} is up to one step old")
        return words


class LivesAndFire(Simulator):
    """A mixin for an Atari simulator that ends an episode when a life is lost, and presses FIRE to begin one.

    The agent neither sees those steps nor learns from them, but their points count in the game's score.
    """

    _protocol: Protocol
    _lives_before: int
    _pending_points: tuple[float, float]  # Raw and shaped points that no outcome has included yet.

    @abc.abstractmethod
    def _lives(self) -> int: ...

    def start(self, seed: int, carried: State | None = None) -> Row:
        return self._begin_game(super().start(seed, carried))  # type: ignore[safe-super]

    def reset(self, seed: int | None = None) -> Row:
        return self._begin_game(super().reset(seed))  # type: ignore[safe-super]

    def receive(self) -> Outcome:
        outcome = self._step_outcome()
        lives, before = self._lives(), self._lives_before
        # Some games continue for a while with zero lives before they are over.
        is_lost = lives < before and (lives > 0 or self._protocol.revision == 1)
        if is_lost and self._protocol.settings.terminal_on_life_loss:
            (row,) = outcome.rows
            rows = [row._replace(terminated=True, truncated=False)]
            if not outcome.over and self._presses_fire:
                outcome = self._play((*_NOOP, *_FIRE_AND_MOVE))
            outcome = outcome._replace(rows=rows if outcome.over else [*rows, _as_first(outcome.rows[0])])
        self._lives_before = self._lives()
        (score, shaped), self._pending_points = self._pending_points, (0.0, 0.0)
        return Outcome(outcome.rows, score, outcome.over, shaped)

    @property
    def _presses_fire(self) -> bool:
        meanings: tuple[str, ...] = getattr(self.spec.actions, "meanings", ())
        has_fire = len(meanings) > 2 and meanings[1] == "FIRE"
        return self._protocol.settings.fire_on_reset and has_fire and self._protocol.revision > 1

    def _begin_game(self, row: Row) -> Row:
        self._pending_points = (0.0, 0.0)
        if self._presses_fire:
            outcome = self._play(_FIRE_AND_MOVE)
            row = super().reset() if outcome.over else _as_first(outcome.rows[0])  # type: ignore[safe-super]
        self._lives_before = self._lives()
        return row

    def _play(self, actions: tuple[int, ...]) -> Outcome:
        """Plays the actions, stopping early at game over, and returns the last outcome."""
        for action in actions:
            self.send(np.array(action, np.int32))
            if (outcome := self._step_outcome()).over:
                break
        return outcome

    def _step_outcome(self) -> Outcome:
        outcome = super().receive()  # type: ignore[safe-super]
        self._pending_points = (self._pending_points[0] + outcome.score, self._pending_points[1] + outcome.shaped)
        return outcome


def _as_first(row: Row) -> Row:
    return Row(row.observation, first=True, mask=row.mask)
