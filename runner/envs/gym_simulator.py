"""Steps one Gymnasium environment as a plain loop would."""

import contextlib
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

from runner.envs import stock
from runner.envs.forms import GymActionForms, action_spec, spaces_of
from runner.envs.layers import IN_INFO, IN_OBSERVATION, MASK_KEY, Layers, MaskSource, Videos
from runner.envs.proxies import Rewards, insert_proxies, tap_observations
from runner.envs.readers import (
    ArrayReader,
    ExactArrayReader,
    MaskReader,
    ObservationReader,
    RowReader,
    numbers_in,
    take_flag,
    take_reward,
)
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
from runner.interface import seeds
from runner.interface.restoring import restored
from runner.interface.seeds import QUICK, OwnGenerators, seeded_entropy
from runner.interface.specs import Actions, EnvSpec
from runner.interface.state import State, snapshot
from runner.system import spared_files
from runner.system.console import say
from runner.system.errors import BadReturnError, UsageError
from runner.walk.held import Held
from runner.walk.putting_back import Losses

_RENDER_MODES = ("rgb_array", "ansi")
_GLOBAL_GENERATORS, _LAST_SEED = "global_generators", "last_seed"

# A NamedTuple's own constructor would take a twentieth of CartPole's step.
_new = tuple.__new__


class Built(NamedTuple):
    """A newly built environment."""

    layers: Layers
    mask_source: MaskSource | None


class GymSimulator(Simulator):
    """Whatever the environment draws from the global generators comes from a state of its own.

    A replay repeats only the environment's draws, so they must not mix with the agent's or another environment's.
    """

    array_reader: type[ArrayReader] = ExactArrayReader
    # For what wrappers get, which may yet scale a large whole number down.
    inner_array_reader = ArrayReader

    env: Any
    layers: Layers
    _own_rewards: Rewards | None
    _surroundings: contextlib.AbstractContextManager[None]  # Around each call of the environment.
    _unused_seed: int | None  # That with which it was built, until it is started.

    def __init__(
        self, build: Callable[..., Built], family: Family, settings: Environment, options: SimulatorOptions
    ) -> None:
        self._make_env, self._options = build, options
        self._settings, self._built_by = settings, family.built_by
        self._seeds_every_reset, self._last_seed = family.seeds_every_reset, options.seed
        self._action: Any = None
        self._info: Mapping[str, Any] = {}
        self._is_watched = self._is_drawing = self._is_replaying = False
        self._is_open, self._discarding = False, contextlib.ExitStack()
        self._files = spared_files.SparedFiles(is_evaluation=options.frozen is not None, only=options.spared_files)
        try:
            self._build(options.seed, build)
            observation_space, action_space = spaces_of(self.env)
            self._observations = ObservationReader(observation_space, self.array_reader, settings.channels_first)
            actions = self._action_spec(enumerates=family.enumerates_actions)
            self._actions = GymActionForms(actions, action_space)
        except Exception:
            self.close()
            raise
        self.spec = EnvSpec(self._observations.spec, actions, layouts=self._observations.layouts)
        self._masks = MaskReader(actions, self._mask_source.form if self._mask_source else IN_INFO)
        self.reader = RowReader(self._observations, self._masks)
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
        if seed is None and self.shortcuts:  # Gymnasium's own code uses no global generator, and writes no file.
            return self._first_row(self.env.reset())
        with self._surroundings:
            if seed is None:
                return self._first_row(self.env.reset())
            self._last_seed = seed
            QUICK.seed(seed)
            return self._first_row(self.env.reset(seed=seed))

    def send(self, action: np.ndarray) -> None:
        self._action = self._actions.one_to_env(action)

    def bare_actions(self, actions: np.ndarray) -> Any:
        return self._actions.each_to_env(actions)

    def receive(self) -> Outcome:
        with self._surroundings:
            return self._step()

    def get_state(self, kind: RestorePointKind) -> State | None:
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

    def get_shortcut(self) -> State:
        base = self.layers.base
        names = stock.STATE_OF_CLASSIC_CONTROL if self.shortcuts == "in_mid_episode" else ()
        of_base = snapshot({name: getattr(base, name) for name in names if name in vars(base)})
        return {"layers": self.layers.get_state(with_base=True), "base": of_base}

    def set_shortcut(self, state: State) -> bool:
        vars(self.layers.base).update(restored(snapshot(state["base"])))
        return self.layers.set_state(state["layers"])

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
            self._discarding.enter_context(spared_files.discarded(logs))

    def screen(self) -> Screen | None:
        if not self._is_drawing:
            self._is_watched = True
            return None
        try:
            with OwnGenerators(0, QUICK):  # A video must change no score.
                picture = self._render()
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

    def _render(self) -> Any:
        return self.env.render()

    def _close_env(self) -> None:
        if self._is_open:
            self._is_open = False
            with self._surroundings:
                self.env.close()

    def _build(self, seed: int, make_env: Callable[[], Built]) -> None:
        own = OwnGenerators(seed, QUICK)
        self._surroundings = own if self._options.records else _Both(own, self._files)
        self._unused_seed = seed
        with self._surroundings, seeded_entropy(seed):
            self.layers, self._mask_source = make_env()
        self.env, self._is_open = self.layers.outermost, True
        self.draws_when_built = getattr(self.layers.core, "_np_random", None) is not None
        self.layers.freeze(self._options.frozen or {})
        self._videos = Videos(self.layers, self._options)
        self._videos.set_replaying(self._is_replaying)

        self.env, self._own_rewards = insert_proxies(self.layers, self._inner_reader)
        self.shapes_rewards = self._own_rewards is not None
        if self._mask_source and self._mask_source.form == IN_OBSERVATION:
            self.env, self._shown = tap_observations(self.layers, self._mask_source.layer, self.env)
        self.shortcuts = stock.shortcuts_of(self.layers.base, self.layers.wrappers.values())
        is_nested = isinstance(self.env.observation_space, spaces.Dict | spaces.Tuple) if self.shortcuts else True
        self.bare_step = None if is_nested or self._own_rewards else self.env.step
        self.restore_points = self.layers.restore_points(self._settings.reseed_after_steps, self._built_by)
        if self._options.is_saved and self.layers.hooked and self.restore_points.kind != "seed":
            with self._surroundings:
                self.layers.watch(with_modules=self._options.has_own_process)

    def _action_spec(self, *, enumerates: bool) -> Actions:
        return action_spec(self.env, enumerates=enumerates)

    def _inner_reader(self, space: gymnasium.Space) -> ObservationReader | None:
        try:
            return ObservationReader(space, self.inner_array_reader, self._settings.channels_first)
        except UsageError:  # The space is supported only after the wrappers have converted it.
            return None

    def _make_drawing(self) -> Built:
        modes = [mode for mode in _RENDER_MODES if mode in self.env.metadata.get("render_modes", ())]
        self._is_drawing = bool(modes)
        with contextlib.suppress(UsageError):  # It takes no such argument.
            if modes:
                return self._make_env(render_mode=modes[0])
        return self._make_env()

    def _step(self) -> Outcome:
        observation, reward, terminated, truncated, info = self.env.step(self._action)
        self._info = info
        try:
            if type(reward) is not float:
                reward = take_reward(reward)
            if terminated is not False or truncated is not False:
                terminated = take_flag(terminated, "terminated")
                truncated = take_flag(truncated, "truncated") and not terminated
            over = terminated or truncated
            observation = self._observations.take(observation)
            mask = self._mask(info, over) if self._mask_source or MASK_KEY in info else None
        except BadReturnError as error:
            raise BadReturnError(f"step returned {error.message}") from None
        own = self._own_rewards.take_rewards() if self._own_rewards else None
        row = _new(Row, (observation, reward, False, terminated, truncated, mask, 0))
        return _new(Outcome, ([row], reward if own is None else own, over, reward))

    def _first_row(self, result: tuple[Any, Mapping[str, Any]]) -> Row:
        observation, info = result
        if self._own_rewards:
            self._own_rewards.take_rewards()  # A wrapper's reset may have stepped.
        try:
            mask = self._mask(info, over=False) if self._mask_source or MASK_KEY in info else None
            return _new(Row, (self._observations.take(observation), 0.0, True, False, False, mask, 0))
        except BadReturnError as error:
            raise BadReturnError(f"reset returned {error.message}") from None

    def _mask(self, info: Mapping[str, Any], over: bool) -> np.ndarray | None:
        given = self._given_mask(info, over)
        return None if given is None else self._masks.take(given)

    def _given_mask(self, info: Mapping[str, Any], over: bool) -> Any:
        if not self._masks.size:  # The actions are continuous.
            return None
        if MASK_KEY in info or not self._mask_source:
            return info.get(MASK_KEY)
        return self._ask_for_mask(self._mask_source, over)

    def _ask_for_mask(self, source: MaskSource, over: bool) -> Any:
        if source.form == IN_OBSERVATION:
            return self._shown.last_part(MASK_KEY)
        # Other libraries never ask after an episode's end, so the method need not work there.
        with contextlib.suppress(Exception) if over else contextlib.nullcontext():
            return source.ask()
        return None


class _Both:
    """Enters both. It is used at every step, where an ExitStack would be slow."""

    def __init__(self, generators: OwnGenerators, files: spared_files.SparedFiles) -> None:
        self._generators, self._files = generators, files

    def __enter__(self) -> None:
        self._generators.__enter__()
        self._files.__enter__()

    def __exit__(self, *_: object) -> None:
        self._files.__exit__()
        self._generators.__exit__()
