"""One Gymnasium environment, stepped as a plain loop would step it."""

import contextlib
from collections.abc import Callable, Container, Mapping
from typing import Any

import gymnasium
import numpy as np

from runner.envs import checked_layer, masks
from runner.envs.actions import ActionTranslator
from runner.envs.layers import Layers
from runner.envs.observations import ObservationReader
from runner.envs.returns import numbers_in, read_flag, read_reward
from runner.envs.settings import Environment
from runner.envs.simulator import (
    Family,
    Outcome,
    RestorePointKind,
    Row,
    Screen,
    Simulator,
    SimulatorOptions,
    Statistics,
)
from runner.envs.videos import Videos
from runner.interface import seeds
from runner.interface.seeds import QUICK, OwnGenerators, seeded_entropy
from runner.interface.specs import EnvSpec
from runner.interface.state import State
from runner.system import scratch_writes, spared_files
from runner.system.console import say
from runner.system.errors import BadReturnError, UsageError
from runner.walk.held import Held
from runner.walk.putting_back import Losses

_RENDER_MODES = ("rgb_array", "ansi")
_GLOBAL_GENERATORS, _LAST_SEED = "global_generators", "last_seed"


class _Both:
    def __init__(self, generators: OwnGenerators, files: spared_files.SparedFiles) -> None:
        self._generators, self._files = generators, files

    def __enter__(self) -> None:
        self._generators.__enter__()
        self._files.__enter__()

    def __exit__(self, *_: object) -> None:
        self._files.__exit__()
        self._generators.__exit__()


class GymSimulator(Simulator):
    """Whatever the environment draws from the global generators comes from a state of its own.

    A replay repeats only the environment's draws, so they must not mix with the agent's or another environment's.
    """

    env: gymnasium.Env
    layers: Layers
    _own_rewards: checked_layer.RewardTap | None
    _surroundings: contextlib.AbstractContextManager[None]  # Around each call of the environment.
    _unused_seed: int | None  # That with which it was built, until it is started.

    def __init__(
        self, build: Callable[..., gymnasium.Env], family: Family, settings: Environment, options: SimulatorOptions
    ) -> None:
        self._make_env, self._options, self._uses_hooks = build, options, family.uses_hooks
        self._settings, self._built_by = settings, family.built_by
        self._seeds_every_reset, self._last_seed = family.seeds_every_reset, options.seed
        self._carries_state = settings.revision > 1
        self._action: Any = None
        self._info: Mapping[str, Any] = {}
        self._is_watched = self._is_drawing = self._is_replaying = False
        self._is_open, self._discarding = False, contextlib.ExitStack()
        self._files = spared_files.SparedFiles(is_evaluation=options.frozen is not None, only=options.spared_files)
        try:
            self._build(options.seed, build)
            self._observations = ObservationReader(self.env.observation_space, settings)
            self._actions = ActionTranslator(
                self.env, enumerates=family.enumerates_actions, rounds=settings.revision > 1
            )
        except Exception:
            self.close()
            raise
        self.spec = EnvSpec(self._observations.spec, self._actions.spec, layouts=self._observations.layouts)
        if self._carries_state:
            self.hooks = tuple(type(layer).__name__ for layer in self.layers.hooked.values())

    def start(self, seed: int, carried: State | None = None) -> Row:
        # A seed alone is not enough: BipedalWalker, for one, keeps hidden state across resets.
        if self._unused_seed != seed or self._is_watched:
            self._close_env()
            self._build(seed, self._make_drawing if self._is_watched else self._make_env)
        self._unused_seed, self._last_seed = None, seed
        with self._surroundings:
            self.layers.set_state(carried or {})
            return self._first_row(self.env.reset(seed=seed))

    def reset(self, seed: int | None = None) -> Row:
        if seed is None and self._seeds_every_reset:
            seed = seeds.derive(self._last_seed, "reset")
        with self._surroundings:
            if seed is None:
                return self._first_row(self.env.reset())
            self._last_seed = seed
            QUICK.seed(seed)
            return self._first_row(self.env.reset(seed=seed))

    def send(self, action: np.ndarray) -> None:
        self._action = self._actions.to_env(action)

    def receive(self) -> Outcome:
        with self._surroundings:
            observation, reward, terminated, truncated, self._info = self.env.step(self._action)
            try:
                reward, terminated = read_reward(reward), read_flag(terminated, "terminated")
                truncated = read_flag(truncated, "truncated") and not terminated
                over = terminated or truncated
                observation, mask = self._observations.read(observation), self._mask(self._info, over)
            except BadReturnError as error:
                raise BadReturnError(f"step returned {error.message}") from None
        row = Row(observation, reward, False, terminated, truncated, mask)
        own = self._own_rewards.take_rewards() if self._own_rewards else None
        return Outcome([row], reward if own is None else own, over, reward)

    def get_state(self, kind: RestorePointKind) -> State | None:
        if not self._carries_state:
            return {}
        if self._videos.span_episodes:
            return None
        with self._surroundings:
            if kind == "seed":
                return self.layers.get_state(with_base=False)
            own = {_GLOBAL_GENERATORS: QUICK.get_state()} | (
                {_LAST_SEED: self._last_seed} if self._seeds_every_reset else {}
            )
            return self.layers.get_state(with_base=True) | own

    def set_state(self, state: State) -> bool:
        self._videos.drop_open()
        with self._surroundings:
            of_layers = {name: part for name, part in state.items() if name not in (_GLOBAL_GENERATORS, _LAST_SEED)}
            fits = self.layers.set_state(of_layers)
            QUICK.set_state(state[_GLOBAL_GENERATORS])
        self._last_seed = state.get(_LAST_SEED, self._last_seed)
        return fits

    def info(self) -> dict[str, float]:
        return numbers_in(self._info)

    def statistics(self) -> Statistics:
        return self.layers.statistics()

    def held(self) -> Held:
        return self.layers.held()

    def losses(self) -> Losses:
        return self.layers.losses

    def set_replaying(self, is_replaying: bool) -> None:
        if self._is_replaying and not is_replaying and self._options.has_own_process:
            spared_files.after_the_replay()
        self._is_replaying = is_replaying
        self._videos.set_replaying(is_replaying)

    def keep_files(self, earlier_as: str | None) -> None:
        self._discarding.close()
        spared_files.keep(earlier_as)

    def discard_writes(self, logs: Container[str]) -> None:
        if self._options.has_own_process:
            self._discarding.enter_context(scratch_writes.discarded(logs))

    def screen(self) -> Screen | None:
        if not self._is_drawing:
            self._is_watched = True
            return None
        try:
            with OwnGenerators(0, QUICK):  # A video must change no score.
                picture: Any = self.env.render()
        except Exception as error:  # As without pygame, or without OpenGL for MuJoCo.
            say(f"The environment cannot render here: {error}")
            picture = None
        self._is_drawing = isinstance(picture, str) or np.shape(picture)[2:] == (3,)
        if isinstance(picture, np.ndarray) and picture.dtype.kind == "f" and picture.max() <= 1:
            picture = picture * 255
        return Screen(picture, self.env.metadata.get("render_fps") or 30) if self._is_drawing else None

    def close(self) -> None:
        try:
            self._discarding.close()
            writes = self._files.writes
            self._close_env()
            self.writes_when_closed |= self._files.writes > writes
        finally:
            self._files.release(self.layers.attributes() if hasattr(self, "layers") else ())

    def _close_env(self) -> None:
        if self._is_open:
            self._is_open = False
            with self._surroundings:
                self.env.close()

    def _build(self, seed: int, make_env: Callable[[], gymnasium.Env]) -> None:
        own = OwnGenerators(seed, QUICK)
        self._surroundings = own if self._options.records else _Both(own, self._files)
        self._unused_seed = seed
        with self._surroundings, seeded_entropy(seed):
            self.env = make_env()
        self._is_open = True
        self.layers = Layers(self.env, uses_hooks=self._uses_hooks)
        self.draws_when_built = getattr(self.layers.core, "_np_random", None) is not None
        self.layers.freeze(self._options.frozen or {})
        self._videos = Videos(self.layers, self._options)
        self._videos.set_replaying(self._is_replaying)

        self.env, self._own_rewards = checked_layer.install(self.layers, self._settings)
        self.shapes_rewards = self._own_rewards is not None
        self._mask_source = masks.find_mask(self.layers) if self._settings.revision > 2 else None
        if self._mask_source and self._mask_source.form == masks.IN_OBSERVATION:
            self.env, self._shown = checked_layer.tap_observations(self.layers, self._mask_source.layer, self.env)
        self.restore_points = self.layers.restore_points(self._settings.forced_reseeding, self._built_by)
        if self._options.is_saved and self.layers.hooked and self.restore_points.kind != "seed":
            with self._surroundings:
                self.layers.watch(with_modules=self._options.has_own_process)

    def _make_drawing(self) -> gymnasium.Env:
        modes = [mode for mode in _RENDER_MODES if mode in self.env.metadata.get("render_modes", ())]
        self._is_drawing = bool(modes)
        with contextlib.suppress(UsageError):  # It takes no such argument.
            if modes:
                return self._make_env(render_mode=modes[0])
        return self._make_env()

    def _first_row(self, result: tuple[Any, Mapping[str, Any]]) -> Row:
        observation, info = result
        if self._own_rewards:
            self._own_rewards.take_rewards()  # A wrapper's reset may have stepped.
        try:
            return Row(self._observations.read(observation), first=True, mask=self._mask(info, over=False))
        except BadReturnError as error:
            raise BadReturnError(f"reset returned {error.message}") from None

    def _mask(self, info: Mapping[str, Any], over: bool) -> np.ndarray | None:
        if masks.KEY in info or not self._mask_source:
            form, given = masks.IN_INFO, info.get(masks.KEY)
        else:
            form, given = self._mask_source.form, self._ask_for_mask(self._mask_source, over)
        return None if given is None else self._actions.read_mask(given, form, needs_action=not over)

    def _ask_for_mask(self, source: masks.MaskSource, over: bool) -> Any:
        if source.form == masks.IN_OBSERVATION:
            return self._shown.last_part(masks.KEY)
        # Other libraries never ask after an episode's end, so the method need not work there.
        with contextlib.suppress(Exception) if over else contextlib.nullcontext():
            given = getattr(source.layer, masks.METHOD)
            return given() if callable(given) else given
        return None
