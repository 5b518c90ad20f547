"""Atari games: the protocol that an id and the parameters give, and the two emulators that play it."""

import abc
import contextlib
import dataclasses
import functools
import hashlib
import math
import re
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium import spaces

from runner.config.effective import comparable
from runner.envs.gym import GymFamily
from runner.envs.gym_simulator import GymSimulator
from runner.envs.layers import Layers
from runner.envs.readers import numbers_in
from runner.envs.settings import Atari, Environment
from runner.envs.simulator import (
    STEPS_BETWEEN_RESTORE_POINTS,
    Outcome,
    RestorePoints,
    Row,
    Screen,
    Simulator,
    SimulatorOptions,
)
from runner.interface.specs import ArraySpec, DiscreteActions, EnvSpec
from runner.interface.state import State
from runner.system.errors import UsageError, require

with contextlib.suppress(ImportError):  # Without it there are no `games`, so nothing below is used.
    import ale_py
    from ale_py import roms
    from ale_py.vector_env import AtariVectorEnv

ENGINE = "ale_py"
_STICKY_PROBABILITY = 0.25
_FRAMES_PER_SECOND = 60

# As in OpenAI Baselines. Action 2 follows FIRE because some games wait for a move.
_NOOP, _FIRE_AND_MOVE = (0,), (1, 2)

NO_LIMIT = 2**30  # For frames or steps.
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


def is_spelt_as_atari(env_id: str) -> bool:
    """Whether it shows that the id is Atari's, even where ale-py is not there to list the games."""
    parsed = _ID.fullmatch(env_id)
    return bool(parsed and ("ALE/" in env_id or parsed["ram"] or parsed["fixed_skip"]))


def game_part(env_id: str) -> str:
    """The part of the id that would name the game if it were an Atari id."""
    parsed = _ID.fullmatch(env_id)
    return parsed["game"] if parsed else env_id


@dataclasses.dataclass(frozen=True)
class Protocol:
    """How a game is played: the `Atari` settings, with what the id and `Environment` add or override.

    Attributes:
        frame_skip: A fixed number, or the range (lowest, highest + 1) of a random skip.
        max_steps: If set, it replaces `max_frames`.
    """

    rom: str
    settings: Atari
    frame_skip: int | tuple[int, int]
    sticky_probability: float
    max_frames: int
    max_steps: int | None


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
        if self._protocol.settings.terminal_on_life_loss and self._has_lost_a_life():
            (row,) = outcome.rows
            rows = [row._replace(terminated=True, truncated=False)]
            if not outcome.over and self._presses_fire:
                outcome = self._play((*_NOOP, *_FIRE_AND_MOVE))
            outcome = outcome._replace(rows=rows if outcome.over else [*rows, _as_first(outcome.rows[0])])
        self._lives_before = self._lives()
        (score, shaped), self._pending_points = self._pending_points, (0.0, 0.0)
        return Outcome(outcome.rows, score, outcome.over, shaped)

    def _has_lost_a_life(self) -> bool:
        # Some games continue for a while with zero lives before they are over.
        return 0 < self._lives() < self._lives_before

    @property
    def _presses_fire(self) -> bool:
        meanings: tuple[str, ...] = getattr(self.spec.actions, "meanings", ())
        has_fire = len(meanings) > 2 and meanings[1] == "FIRE"
        return self._protocol.settings.fire_on_reset and has_fire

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
        # The step limit is enforced here. At its own limit ale-py skips the last screen, which is needed to estimate
        # the value of a truncated episode.
        self._max_steps = protocol.max_steps or math.ceil(protocol.max_frames / settings.frame_skip)
        # ale-py plays 0 to `noop_max` - 1 no-ops. So it is given one more, and a start with no no-op is drawn again.
        self._needs_noop = settings.noop_max > 0
        self._emulator = functools.partial(AtariVectorEnv, protocol.rom, **self._emulator_options())
        self._env = self._emulator(img_height=settings.screen_size, img_width=settings.screen_size)
        self.spec = EnvSpec(
            ArraySpec((settings.screen_size, settings.screen_size, 1), "uint8"),
            DiscreteActions(tuple(action.name for action in self._env.ale.get_action_set())),
        )

    def _emulator_options(self) -> dict[str, Any]:
        protocol, settings = self._protocol, self._protocol.settings
        return {
            "num_envs": 1,
            "num_threads": 1,
            "max_num_frames_per_episode": NO_LIMIT,
            "repeat_action_probability": protocol.sticky_probability,
            "full_action_space": settings.full_action_space,
            "frameskip": settings.frame_skip,
            "maxpool": settings.frame_skip > 1,
            "noop_max": settings.noop_max + (settings.noop_max > 0),
            "use_fire_reset": False,
            "stack_num": 1,
            "reward_clipping": False,
        }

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
        pace = _FRAMES_PER_SECOND / self._protocol.settings.frame_skip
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
    """A game that is emulated and preprocessed in ale-py's C++ vector environment."""

    def _lives(self) -> int:
        return int(self._info["lives"][0])


@functools.cache
def _console_facts(rom: str) -> tuple[tuple[int, int], int]:
    """The screen's height and width, and the frames that a reset itself plays to get the game going."""
    console = ale_py.ALEInterface()
    console.loadROM(str(roms.get_rom_path(rom)))
    console.reset_game()
    return console.getScreenDims(), console.getEpisodeFrameNumber()


class GymAtari(LivesAndFire, GymSimulator):
    """For what the vector environment cannot do: wrappers, RAM, modes and a random frame skip."""

    def __init__(self, protocol: Protocol, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._protocol = protocol

    def _lives(self) -> int:
        return self.layers.base.ale.lives()


class AtariFrames(gymnasium.Wrapper):
    """Applies the protocol's no-op starts, frame skip and max-pooling to an environment that steps single frames.

    With `shrinks`, it also resizes screens to match those of the vector environment.
    """

    def __init__(self, env: gymnasium.Env, protocol: Protocol, *, shrinks: bool) -> None:
        super().__init__(env)
        self._skip, self._noop_max = protocol.frame_skip, protocol.settings.noop_max
        space: Any = env.observation_space
        self._is_screen = isinstance(space, spaces.Box) and len(space.shape) > 1
        self._weights = None
        if shrinks:
            size = protocol.settings.screen_size
            self._weights = [_overlaps(side, size) for side in space.shape]
            self.observation_space = spaces.Box(0, 255, (size, size), np.uint8)
        mean_skip = self._skip if isinstance(self._skip, int) else (sum(self._skip) - 1) / 2
        self.metadata = env.metadata | {"render_fps": _FRAMES_PER_SECOND / mean_skip}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        for _ in range(self.np_random.integers(1, self._noop_max + 1) if self._noop_max else 0):
            observation, _, terminated, truncated, info = self._step_with_noop()
            if terminated or truncated:
                observation, info = self.env.reset(options=options)
        return self._shrunk(observation), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        frames, total = [], 0.0
        for _ in range(self._skip if isinstance(self._skip, int) else self.np_random.integers(*self._skip)):
            frame, reward, terminated, truncated, info = self.env.step(action)
            frames.append(frame)
            total += float(reward)
            if terminated or truncated:
                break
        # Games draw some of their sprites only in every other frame.
        observation = np.maximum(frames[-1], frames[-2:][0]) if self._is_screen else frames[-1]
        return self._shrunk(observation), total, terminated, truncated, info

    def _step_with_noop(self) -> tuple[Any, ...]:
        game: Any = self.env.unwrapped
        actions = game._action_set
        game._action_set = [ale_py.Action.NOOP]  # The first action of Backgammon and VideoCheckers is FIRE.
        try:
            return self._step_with_first_action()
        finally:
            game._action_set = actions

    def _step_with_first_action(self) -> tuple[Any, ...]:
        return self.env.step(np.zeros(self.action_space.shape, np.float32) if self.action_space.shape else 0)

    def _shrunk(self, screen: Any) -> Any:
        if self._weights is None:
            return screen
        rows, columns = self._weights
        # Every sum is a whole number below 2**24, so float32 is exact on any processor.
        return np.rint(rows @ screen.astype(np.float32) @ columns.T / screen.size).astype(np.uint8)


def _overlaps(old: int, new: int) -> np.ndarray:
    """[new, old]: how much of each old pixel lies in each new one, along a side of length old * new."""
    new_edges, old_edges = np.arange(new + 1)[:, None] * old, np.arange(old + 1) * new
    overlap = np.minimum(new_edges[1:], old_edges[1:]) - np.maximum(new_edges[:-1], old_edges[:-1])
    return overlap.clip(0).astype(np.float32)


class AtariGame(GymFamily):
    """Runs in ale-py's C++ vector environment if that can play it, and otherwise through Gymnasium.

    `implied` holds the arguments of ale-py's Gymnasium environment that the id implies.
    """

    modules = (ENGINE,)
    _vector_game, _gym_game, _frames = VectorAtari, GymAtari, AtariFrames
    _versions_with_random_skip: tuple[str, ...] = ("0", "4")

    @classmethod
    def find(cls, environment: Environment) -> Self | None:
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
        is_random = parsed["version"] in cls._versions_with_random_skip and not parsed["fixed_skip"]
        if is_random and settings.frame_skip == Atari.frame_skip:
            implied["frameskip"] = _RANDOM_SKIP
        return cls(game, dataclasses.replace(settings, sticky_actions=sticky), environment, implied)

    def __init__(self, game: str, settings: Atari, environment: Environment, implied: dict[str, Any]) -> None:
        # Each game is in ale-py's vector environment already, one to itself so that it has restore points of its own.
        super().__init__(gymnasium.spec(f"ALE/{game}-v5"), dataclasses.replace(environment, batched=False))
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
            sticky_probability=given.get("repeat_action_probability", _STICKY_PROBABILITY * settings.sticky_actions),
            max_frames=given.get("max_num_frames_per_episode", _MAX_FRAMES),
            max_steps=environment.max_episode_steps,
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
        self.protocol = f"{game}: {', '.join([*others, *filter(None, self._in_words().values())])}"

    def make(self, options: SimulatorOptions) -> Simulator:
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        if self._is_plain:
            return self._vector_game(self._rules, self._environment)
        return self._gym_game(self._rules, self.build, self, self._environment, options)

    def _in_words(self) -> dict[str, str]:
        """Each part of the protocol by its topic, and "" where there is nothing to say."""
        rules, settings, skip = self._rules, self._rules.settings, self._rules.frame_skip
        noops = f"1 to {settings.noop_max} no-ops at the start" if settings.noop_max else "no no-ops"
        each = "life" if settings.terminal_on_life_loss else "game"
        words = {
            "sticky": f"{'sticky' if rules.sticky_probability else 'no sticky'} actions",
            "no-ops": noops,
            "skip": f"frame skip {skip}" if isinstance(skip, int) else f"frame skip {skip[0]} to {skip[1] - 1}",
            "fire": f"FIRE and a move to begin each {each} (if there is a FIRE)" if settings.fire_on_reset else "",
            "lives": f"a lost life is {'terminal' if settings.terminal_on_life_loss else 'not terminal'}",
            "limit": "at most " + (f"{rules.max_steps:,} steps" if rules.max_steps else f"{rules.max_frames:,} frames"),
            "last screen": "the screen at game over is up to one step old" if self._is_plain else "",
        }
        if self._is_preprocessed_by_user:
            words |= {"no-ops": "no-ops and frame skip as AtariPreprocessing has them", "skip": ""}
        return words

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
        env = self._frames(env, rules, shrinks="obs_type" not in given and not given.get("sound_obs"))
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
