"""Atari games: turns an id and the parameters into a protocol, and picks an emulator backend that supports it."""

import dataclasses
import hashlib
import re
from typing import Any

import ale_py
import gymnasium
from ale_py import roms

from runner.config.effective import comparable
from runner.envs.atari_gym import AtariFrames, GymAtari
from runner.envs.atari_rules import STICKY_PROBABILITY, Protocol
from runner.envs.atari_vector import VectorAtari
from runner.envs.gym import GymFamily
from runner.envs.layers import Layers
from runner.envs.settings import Atari, Environment
from runner.envs.simulator import Simulator, SimulatorOptions
from runner.system.errors import UsageError, require

_ID = re.compile(
    r"(?:ale_py:)?(?:ALE/)?(?P<game>\w+?)(?P<ram>-ram)?(?P<fixed_skip>NoFrameskip|Deterministic)?"
    r"(?:-v(?P<version>\d+))?"
)
_STICKY_BY_VERSION = {"0": True, "4": False, "5": True}
_MAX_FRAMES = 108_000
_RANDOM_SKIP = (2, 5)  # The upper bound is exclusive, as in ale-py.


def games() -> dict[str, str]:
    """ROM names by game name, such as "space_invaders" for "SpaceInvaders"."""
    return {spec.name: spec.kwargs["game"] for spec in gymnasium.registry.values() if spec.namespace == "ALE"}


def game_part(env_id: str) -> str:
    """The part of the id that would name the game if it were an Atari id."""
    parsed = _ID.fullmatch(env_id)
    return parsed["game"] if parsed else env_id


def find(environment: Environment) -> "AtariGame | None":
    """The game that the id names in any spelling, old or new."""
    parsed = _ID.fullmatch(environment.id)
    if parsed is None:
        return None
    game = {name.lower(): name for name in games()}.get(parsed["game"].lower().replace("_", ""))
    if game is None:
        return None
    require(
        parsed["version"] in (None, *_STICKY_BY_VERSION),
        f"{environment.id}: Atari has no such version. "
        f"Use {game}-v5 for sticky actions, {game}NoFrameskip-v4 for none.",
    )
    settings = Atari()
    sticky = _STICKY_BY_VERSION.get(parsed["version"], settings.sticky_actions)
    implied: dict[str, Any] = {"obs_type": "ram"} if parsed["ram"] else {}
    is_random = parsed["version"] in ("0", "4") and not parsed["fixed_skip"] and environment.revision > 1
    if is_random and settings.frame_skip == Atari.frame_skip:
        implied["frameskip"] = _RANDOM_SKIP
    return AtariGame(game, dataclasses.replace(settings, sticky_actions=sticky), environment, implied)


class AtariGame(GymFamily):
    """Runs in ale-py's C++ vector environment if that can play it, and otherwise through Gymnasium.

    `implied` holds the arguments of ale-py's Gymnasium environment that the id implies.
    """

    modules = ("ale_py",)

    def __init__(self, game: str, settings: Atari, environment: Environment, implied: dict[str, Any]) -> None:
        super().__init__(gymnasium.spec(f"ALE/{game}-v5"), environment)
        rom, given = games()[game], implied | (environment.kwargs or {})
        self._implied, self._is_plain = implied, not given and not environment.wrappers
        self._is_preprocessed_by_user = _is_wrapped_in(environment, gymnasium.wrappers.AtariPreprocessing)
        require(
            not (self._is_preprocessed_by_user and environment.max_episode_steps),
            "With AtariPreprocessing, limit episodes by max_num_frames_per_episode in Environment.kwargs, "
            "and leave Environment.max_episode_steps unset.",
        )
        self._rules = rules = Protocol(
            rom=rom,
            settings=settings,
            frame_skip=_checked_skip(given.get("frameskip", settings.frame_skip)),
            sticky_probability=given.get("repeat_action_probability", STICKY_PROBABILITY * settings.sticky_actions),
            max_frames=given.get("max_num_frames_per_episode", _MAX_FRAMES),
            max_steps=environment.max_episode_steps,
            revision=environment.revision,
        )
        is_stacked = _is_wrapped_in(environment, gymnasium.wrappers.FrameStackObservation)
        self.frame_stack = environment.frame_stack or (1 if is_stacked or given.get("obs_type") == "ram" else 4)
        self.facts = {
            "id": game,
            "rom": hashlib.sha256(roms.get_rom_path(rom).read_bytes()).hexdigest()[:16],  # type: ignore[union-attr]
            "sticky_actions": bool(rules.sticky_probability),
            **comparable(implied),
        }
        others = [f"{name} {given[name]}" for name in ("mode", "difficulty", "obs_type") if name in given]
        played = rules.in_words(is_fast=self._is_plain, is_preprocessed_by_user=self._is_preprocessed_by_user)
        self.protocol = f"{game}: {', '.join([*others, *played])}"

    def make(self, options: SimulatorOptions) -> Simulator:
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        if self._is_plain:
            return VectorAtari(self._rules, self._environment)
        return GymAtari(self._rules, self.build, self, self._environment, options)

    def _make_bare(self, kwargs: dict[str, Any]) -> gymnasium.Env:
        rules, given = self._rules, self._implied | kwargs
        defaults = {
            "obs_type": "grayscale",
            "repeat_action_probability": rules.sticky_probability,
            "full_action_space": rules.settings.full_action_space,
            "max_num_frames_per_episode": None if rules.max_steps else rules.max_frames,
        }
        try:
            env = self._make_registered(defaults | given | {"frameskip": 1}, max_episode_steps=None)
        except (RuntimeError, gymnasium.error.Error) as error:
            raise UsageError(
                f"{self.facts['id']} cannot be played with Environment.kwargs = {given}: {error}\n"
                "ale.farama.org/environments lists each game's modes and difficulties."
            ) from None
        if self._is_preprocessed_by_user:
            return env
        env = AtariFrames(env, rules, shrinks="obs_type" not in given and not given.get("sound_obs"))
        return gymnasium.wrappers.TimeLimit(env, rules.max_steps) if rules.max_steps else env

    def _describe(self, layers: Layers) -> None:
        require(
            self._is_preprocessed_by_user or not layers.of_kind(gymnasium.wrappers.AtariPreprocessing),
            "A function in Environment.wrappers adds AtariPreprocessing to a game that is preprocessed already. "
            "List @gymnasium.wrappers.AtariPreprocessing itself, which then replaces the runner's preprocessing.",
        )
        super()._describe(layers)


def _is_wrapped_in(environment: Environment, kind: type) -> bool:
    return any(isinstance(each, type) and kind in each.__mro__ for each in environment.wrappers)


def _checked_skip(skip: Any) -> int | tuple[int, int]:
    bounds = tuple(skip) if isinstance(skip, tuple | list) else (skip,)
    require(
        len(bounds) in (1, 2) and all(type(each) is int for each in bounds) and 0 < bounds[0] < (*bounds, 2**31)[1],
        f"Environment.kwargs: frameskip must be a number above 0, or (lowest, highest + 1), not {skip!r}.",
    )
    return bounds if len(bounds) == 2 else bounds[0]
