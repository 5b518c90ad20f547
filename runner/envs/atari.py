"""Atari games, emulated and preprocessed in ale-py's C++ vector environment."""

import dataclasses
import functools
import hashlib
import re

import ale_py
import gymnasium
import numpy as np
from ale_py import roms
from ale_py.vector_env import AtariVectorEnv

from runner.envs.settings import Atari, Environment
from runner.envs.simulator import Family, Outcome, Row, Screen, Simulator
from runner.errors import require
from runner.specs import ArraySpec, DiscreteActions, EnvSpec

_ID = re.compile(r"(?:ale_py:)?(?:ALE/)?(?P<game>\w+?)(?:NoFrameskip|Deterministic)?(?:-v(?P<version>\d+))?")
_STICKY_BY_VERSION = {"0": True, "4": False, "5": True}
_STICKY_PROBABILITY = 0.25
_MAX_FRAMES = 108_000
_FRAMES_PER_SECOND = 60


def games() -> dict[str, str]:
    """ROM names by game name: SpaceInvaders has space_invaders."""
    return {spec.name: spec.kwargs["game"] for spec in gymnasium.registry.values() if spec.namespace == "ALE"}


def game_part(env_id: str) -> str:
    """What would be the game if this were an Atari id."""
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
        f"{environment.id}: Atari has no such version. Use {game}-v5 for sticky actions, {game}-v4 for none.",
    )
    require(
        not environment.wrappers and not environment.kwargs,
        "Environment.wrappers and Environment.kwargs do not apply to Atari games. Use the Atari.* parameters.",
    )
    settings = Atari()
    sticky = _STICKY_BY_VERSION.get(parsed["version"], settings.sticky_actions)
    return AtariGame(game, dataclasses.replace(settings, sticky_actions=sticky), environment)


class AtariGame(Family):
    modules = ("ale_py",)

    def __init__(self, game: str, settings: Atari, environment: Environment) -> None:
        self._rom = games()[game]
        self._settings = settings
        self._max_frames = (environment.max_episode_steps or 0) * settings.frame_skip or _MAX_FRAMES
        self.frame_stack = environment.frame_stack or 4
        self.facts = {
            "id": game,
            "rom": hashlib.sha256(roms.get_rom_path(self._rom).read_bytes()).hexdigest()[:16],  # type: ignore[union-attr]
            "sticky_actions": settings.sticky_actions,
        }
        self.protocol = ", ".join(
            [
                f"{game}: {'sticky' if settings.sticky_actions else 'no sticky'} actions",
                f"up to {settings.noop_max} no-ops at the start" if settings.noop_max else "no no-ops",
                *["FIRE at the start"] * settings.fire_on_reset,
                f"a lost life is {'terminal' if settings.terminal_on_life_loss else 'not terminal'}",
                f"frame skip {settings.frame_skip}",
                f"at most {self._max_frames:,} frames",
            ]
        )

    def make(self) -> Simulator:
        return _AtariSimulator(self._rom, self._settings, self._max_frames)


class _AtariSimulator(Simulator):
    """A vector of one, with its own thread, so that a resume can replay each game for its own length.

    It gives out no screen but the shrunken grey one. So for a video, a twin plays the same game in colour.
    """

    def __init__(self, rom: str, settings: Atari, max_frames: int) -> None:
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        self._terminal_on_life_loss = settings.terminal_on_life_loss
        self._lives = 0
        self._rom, self._steps_per_second = rom, _FRAMES_PER_SECOND / settings.frame_skip
        self._twin: AtariVectorEnv | None = None
        self._colours: np.ndarray | None = None
        self._emulator = functools.partial(
            AtariVectorEnv,
            rom,
            num_envs=1,
            num_threads=1,
            max_num_frames_per_episode=max_frames,
            repeat_action_probability=_STICKY_PROBABILITY * settings.sticky_actions,
            full_action_space=settings.full_action_space,
            frameskip=settings.frame_skip,
            maxpool=settings.frame_skip > 1,
            noop_max=settings.noop_max,
            use_fire_reset=settings.fire_on_reset,
            stack_num=1,
            reward_clipping=False,
        )
        self._env = self._emulator(img_height=settings.screen_size, img_width=settings.screen_size)
        self.spec = EnvSpec(
            ArraySpec((settings.screen_size, settings.screen_size, 1), "uint8"),
            DiscreteActions(tuple(action.name for action in self._env.ale.get_action_set())),
        )

    def start(self, seed: int | None) -> Row:
        # A seeded reset reloads the ROM. cloneState is no substitute: it loses the action that may stick.
        screens, info = self._env.reset(seed=seed)
        if self._twin is not None:
            self._colours = self._twin.reset(seed=seed)[0][0, 0]
        self._lives = info["lives"][0]
        return Row(screens[0, 0, :, :, None], first=True)

    def reset(self) -> Row:
        return self.start(None)

    def send(self, action: np.ndarray) -> None:
        self._env.send(action.reshape(1))
        if self._twin is not None:
            self._colours = self._twin.step(action.reshape(1))[0][0, 0]

    def receive(self) -> Outcome:
        screens, rewards, terminated, truncated, info = self._env.recv()
        screen, reward = screens[0, 0, :, :, None], float(rewards[0])
        lost_life = self._terminal_on_life_loss and bool(info["lives"][0] < self._lives)
        self._lives = info["lives"][0]
        if terminated[0] or truncated[0]:
            died = bool(terminated[0]) or lost_life
            return Outcome([Row(screen, reward, terminated=died, truncated=not died)], reward, over=True)
        if lost_life:
            return Outcome([Row(screen, reward, terminated=True), Row(screen, first=True)], reward, over=False)
        return Outcome([Row(screen, reward)], reward, over=False)

    def screen(self) -> Screen | None:
        if self._twin is None:
            console = ale_py.ALEInterface()
            console.loadROM(str(roms.get_rom_path(self._rom)))
            height, width = console.getScreenDims()
            self._twin = self._emulator(img_height=height, img_width=width, grayscale=False)
        return None if self._colours is None else Screen(self._colours, self._steps_per_second)

    def close(self) -> None:
        del self._env, self._twin  # Only this ends a thread, and the bindings complain at exit about any left alive.
