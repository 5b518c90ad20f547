"""The card game Hanabi (Bard et al., 2020), in DeepMind's engine as OpenSpiel ships it. Each player has a seat."""

import random
import re
import textwrap
from typing import Any

import numpy as np

from runner.envs.settings import Environment
from runner.envs.simulator import (
    STEPS_BETWEEN_RESTORE_POINTS,
    Family,
    Outcome,
    RestorePoints,
    Row,
    Screen,
    Simulator,
    SimulatorOptions,
    not_installed,
)
from runner.interface.specs import ArraySpec, DiscreteActions, EnvSpec
from runner.interface.state import State
from runner.system.errors import RunnerError, UsageError, did_you_mean, require

_ENGINE = "pyspiel"
_ID = re.compile(r"(?P<game>hanabi[\w-]*?)(?:-(?P<players>\d+)p)?", re.IGNORECASE)

_FULL = {"colors": 5, "max_information_tokens": 8, "max_life_tokens": 3, "observation_type": "card_knowledge"}
_SMALL = _FULL | {"colors": 2, "hand_size": 2, "max_information_tokens": 3, "max_life_tokens": 1}
# The names and rules are those of the Hanabi Learning Environment.
GAMES: dict[str, dict[str, Any]] = {
    "Hanabi-Full": _FULL,
    "Hanabi-Full-Minimal": _FULL | {"observation_type": "minimal"},
    "Hanabi-Small": _SMALL,
    "Hanabi-Very-Small": _SMALL | {"colors": 1},
}
_OTHER_NAMES = {"hanabi": "Hanabi-Full", "hanabi-full-cardknowledge": "Hanabi-Full"}
_SCREEN_COLUMNS, _MOVES_PER_SECOND = 32, 1


def find(environment: Environment) -> "_HanabiGame | None":
    """The game that an id such as Hanabi-Small or Hanabi-Full-4p names."""
    parsed = _ID.fullmatch(environment.id)
    if parsed is None:
        return None
    game = ({name.lower(): name for name in GAMES} | _OTHER_NAMES).get(parsed["game"].lower())
    if game is None:
        raise UsageError(
            f"There is no environment {environment.id}.{did_you_mean(parsed['game'], GAMES)}\n"
            f"Hanabi's are {', '.join(GAMES)}. For more than two players, add -3p, -4p or -5p."
        )
    players = int(parsed["players"] or 2)
    require(2 <= players <= 5, f"{environment.id}: Hanabi takes 2 to 5 players, as in {game}-3p.")
    for name in ("wrappers", "kwargs", "max_episode_steps"):
        require(
            not getattr(environment, name),
            f"Environment.{name} does not apply to Hanabi. The id sets the rules and the players, as in {game}-3p.",
        )
    return _HanabiGame(game, players, environment)


class _HanabiGame(Family):
    modules = (_ENGINE,)

    def __init__(self, game: str, players: int, environment: Environment) -> None:
        self._rules = GAMES[game] | {"players": players}
        self._restore_points = RestorePoints("seed", environment.reseed_after_steps or STEPS_BETWEEN_RESTORE_POINTS)
        self.frame_stack = environment.frame_stack or 1
        self.facts = {"id": game if players == 2 else f"{game}-{players}p"}
        self.protocol = f"{game}: {players} players in self-play, and losing the last life scores 0"

    def make(self, options: SimulatorOptions) -> Simulator:
        try:
            import pyspiel
        except ImportError as error:
            raise not_installed(self.facts["id"], _ENGINE, error) from None
        return _Table(pyspiel.load_game("hanabi", self._rules), self._restore_points)


class _Table(Simulator):
    """One game. A seat gets a row at its turn, with the sum of all rewards from its own last move onwards."""

    def __init__(self, game: Any, restore_points: RestorePoints) -> None:
        self._game, self.restore_points = game, restore_points
        self._state = game.new_initial_state()
        self._dealer = random.Random(0)
        self._action = 0
        self._score_before_last_move: dict[int, float] = {}  # By seat, for those that have moved in this game.
        moves = (self._state.action_to_string(0, action) for action in range(game.num_distinct_actions()))
        self._actions = DiscreteActions(tuple(map(_short_name, moves)))
        bits = ArraySpec((game.observation_tensor_size(),), "int8")
        self.spec = EnvSpec(bits, self._actions, seats=game.num_players())

    def start(self, seed: int, carried: State | None = None) -> Row:
        return self.reset(seed)

    def reset(self, seed: int | None = None) -> Row:
        if seed is not None:
            # The engine's own shuffling would depend on the C++ library that it was built with.
            self._dealer.seed(seed)
        self._state, self._score_before_last_move = self._game.new_initial_state(), {}
        self._deal()
        return self._row(self._state.current_player())

    def send(self, action: np.ndarray) -> None:
        self._action = int(action)

    def receive(self) -> Outcome:
        if self._action not in self._state.legal_actions():
            raise RunnerError(
                f"The agent chose {self._actions.meanings[self._action]}, which is illegal at this turn of Hanabi. "
                "It must choose among the actions that the time step's mask allows."
            )
        self._score_before_last_move[self._state.current_player()] = before = self._score()
        self._state.apply_action(self._action)
        self._deal()
        is_over = self._state.is_terminal()
        seats = list(self._score_before_last_move) if is_over else [self._state.current_player()]
        gain = self._score() - before
        return Outcome([self._row(seat) for seat in seats], gain, is_over, gain)

    def screen(self) -> Screen:
        """The table with every hand open. The engine lists a card as "B4 || BX|B124", where BX was hinted."""
        board, hands, piles = re.split(r"\nHands:\n|\n(?=Deck size)", str(self._state))
        lines = [*board.splitlines(), ""]
        for seat, hand in enumerate(hands.split("-----")):
            cards = re.findall(r"(\w\d) \|\| (\w\w)", hand)
            marker = ">" if seat == self._state.current_player() else " "
            lines.append(f"{marker} Player {seat + 1}:  " + " ".join(card for card, _ in cards))
            lines += ["      told:  " + " ".join(hinted.replace("X", "?") for _, hinted in cards), ""]
        lines += [part for line in piles.splitlines() for part in textwrap.wrap(line, _SCREEN_COLUMNS)]
        # Padded, so that the font size stays the same as the discard pile grows.
        return Screen("\n".join(line.ljust(_SCREEN_COLUMNS) for line in lines), _MOVES_PER_SECOND)

    def close(self) -> None:
        pass

    def _deal(self) -> None:
        while self._state.is_chance_node():
            cards, probabilities = zip(*self._state.chance_outcomes(), strict=True)
            self._state.apply_action(*self._dealer.choices(cards, probabilities))

    def _score(self) -> float:
        return self._state.returns()[0]

    def _row(self, seat: int) -> Row:
        mask = np.zeros(self._actions.count, bool)
        mask[self._state.legal_actions()] = True
        score = self._score()
        return Row(
            np.array(self._state.observation_tensor(seat), np.int8),
            reward=score - self._score_before_last_move.get(seat, score),
            first=seat not in self._score_before_last_move,
            terminated=self._state.is_terminal(),
            mask=mask,
            seat=seat,
        )


def _short_name(move: str) -> str:
    """Shortens the engine's name for a move: "(Reveal player +1 color R)" becomes HINT_+1_R."""
    return re.sub(r"Reveal player (\S+) \w+", r"Hint \1", move.strip("()")).upper().replace(" ", "_")
