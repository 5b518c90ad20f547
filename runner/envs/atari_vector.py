"""An Atari game, emulated and preprocessed in ale-py's C++ vector environment."""

import functools
import math

import ale_py
import numpy as np
from ale_py import roms
from ale_py.vector_env import AtariVectorEnv

from runner.envs.atari_rules import FRAMES_PER_SECOND, LivesAndFire, Protocol
from runner.envs.returns import numbers_in
from runner.envs.settings import Environment
from runner.envs.simulator import STEPS_BETWEEN_RESTORE_POINTS, Outcome, RestorePoints, Row, Screen, Simulator
from runner.interface.specs import ArraySpec, DiscreteActions, EnvSpec
from runner.interface.state import State

_NO_LIMIT = 2**30


class _Steps(Simulator):
    """One game in its own vector environment and thread, so that a resume can replay each game for its own length.

    ale-py returns only the downscaled grey screen, so for a video a second emulator plays the same game in colour.
    """

    def __init__(self, protocol: Protocol, environment: Environment) -> None:
        self._protocol, settings = protocol, protocol.settings
        self.restore_points = RestorePoints("seed", environment.reseed_after_steps or STEPS_BETWEEN_RESTORE_POINTS)
        self._steps = 0
        self._info: dict[str, np.ndarray] = {}
        self._in_colour: AtariVectorEnv | None = None
        self._colours: np.ndarray | None = None
        is_first_revision = protocol.revision == 1
        max_frames = (protocol.max_steps or 0) * settings.frame_skip or protocol.max_frames
        # The step limit is enforced here. At its own limit ale-py skips the last screen, which is needed to estimate
        # the value of a truncated episode.
        self._max_steps = _NO_LIMIT if is_first_revision else math.ceil(max_frames / settings.frame_skip)
        # ale-py plays 0 to `noop_max` - 1 no-ops. So it is given one more, and a start with no no-op is drawn again.
        self._needs_noop = settings.noop_max > 0 and not is_first_revision
        self._emulator = functools.partial(
            AtariVectorEnv,
            protocol.rom,
            num_envs=1,
            num_threads=1,
            max_num_frames_per_episode=max_frames if is_first_revision else _NO_LIMIT,
            repeat_action_probability=protocol.sticky_probability,
            full_action_space=settings.full_action_space,
            frameskip=settings.frame_skip,
            maxpool=settings.frame_skip > 1,
            noop_max=settings.noop_max + self._needs_noop,
            use_fire_reset=settings.fire_on_reset and is_first_revision,
            stack_num=1,
            reward_clipping=False,
        )
        self._env = self._emulator(img_height=settings.screen_size, img_width=settings.screen_size)
        self.spec = EnvSpec(
            ArraySpec((settings.screen_size, settings.screen_size, 1), "uint8"),
            DiscreteActions(tuple(action.name for action in self._env.ale.get_action_set())),
        )

    def start(self, seed: int, carried: State | None = None) -> Row:
        # A seeded reset reloads the ROM. cloneState is no substitute: it loses the action that sticky actions repeat.
        return self._new_game(seed)

    def reset(self, seed: int | None = None) -> Row:
        return self._new_game(seed)

    def send(self, action: np.ndarray) -> None:
        self._env.send(action.reshape(1))
        if self._in_colour is not None:
            self._colours = self._in_colour.step(action.reshape(1))[0][0, 0]

    def receive(self) -> Outcome:
        screens, rewards, terminations, truncations, self._info = self._env.recv()
        self._steps += 1
        reward, terminated = float(rewards[0]), bool(terminations[0])
        over = terminated or bool(truncations[0]) or self._steps >= self._max_steps
        row = Row(screens[0, 0, :, :, None], reward, terminated=terminated, truncated=over and not terminated)
        return Outcome([row], reward, over, reward)

    def info(self) -> dict[str, float]:
        return numbers_in(self._info)

    def screen(self) -> Screen | None:
        if self._in_colour is None:
            (height, width), _ = _console_facts(self._protocol.rom)
            self._in_colour = self._emulator(img_height=height, img_width=width, grayscale=False)
        pace = FRAMES_PER_SECOND / self._protocol.settings.frame_skip
        return None if self._colours is None else Screen(self._colours, pace)

    def close(self) -> None:
        # Only deleting an emulator ends its thread, and ale-py's bindings complain at exit about any left alive.
        del self._env, self._in_colour

    def _new_game(self, seed: int | None) -> Row:
        screens, info = self._env.reset(seed=seed)
        if self._in_colour is not None:
            self._colours = self._in_colour.reset(seed=seed)[0][0, 0]
        if self._needs_noop and info["episode_frame_number"][0] == _console_facts(self._protocol.rom)[1]:
            return self._new_game(None)
        self._info, self._steps = info, 0
        return Row(screens[0, 0, :, :, None], first=True)


class VectorAtari(LivesAndFire, _Steps):
    def _lives(self) -> int:
        return int(self._info["lives"][0])


@functools.cache
def _console_facts(rom: str) -> tuple[tuple[int, int], int]:
    """The screen's height and width, and the frames that a reset itself plays to get the game going."""
    console = ale_py.ALEInterface()
    console.loadROM(str(roms.get_rom_path(rom)))
    console.reset_game()
    return console.getScreenDims(), console.getEpisodeFrameNumber()
