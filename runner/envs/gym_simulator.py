"""Steps one Gymnasium environment as a plain loop would, and watches what passes between its layers."""

import contextlib
import copy
import itertools
import math
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import wrapt

from runner.envs import stock
from runner.envs.forms import (
    ArrayReader,
    ExactArrayReader,
    GymActionForms,
    ObservationReader,
    action_spec,
    describe,
    numbers_in,
    read_flag,
    read_reward,
)
from runner.envs.layers import IN_INFO, IN_OBSERVATION, MASK_KEY, MASK_METHOD, Layers, MaskSource, Videos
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
from runner.walk import contents
from runner.walk.held import Held
from runner.walk.putting_back import Losses

_RENDER_MODES = ("rgb_array", "ansi")
_GLOBAL_GENERATORS, _LAST_SEED = "global_generators", "last_seed"

_SEQUENCES = (tuple, list)
_MAPPINGS = (dict, Mapping)  # dict comes first, as it is faster to check.
_PARTS = {"reset": ("observation", "info"), "step": ("observation", "reward", "terminated", "truncated", "info")}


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

    env: gymnasium.Env
    layers: Layers
    _own_rewards: "_RewardTap | None"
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
            self._observations = ObservationReader(
                self.env.observation_space, self.array_reader, settings.channels_first
            )
            actions = self._action_spec(enumerates=family.enumerates_actions)
            self._actions = GymActionForms(actions, self.env.action_space)
        except Exception:
            self.close()
            raise
        self.spec = EnvSpec(self._observations.spec, actions, layouts=self._observations.layouts)
        self.shortcuts = stock.shortcuts_of(self.layers.base, self.layers.wrappers.values())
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
        self._action = self._actions.one_to_env(action)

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

        self.env, self._own_rewards = _insert_proxies(self.layers, self._inner_reader)
        self.shapes_rewards = self._own_rewards is not None
        if self._mask_source and self._mask_source.form == IN_OBSERVATION:
            self.env, self._shown = _tap_observations(self.layers, self._mask_source.layer, self.env)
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

    def _first_row(self, result: tuple[Any, Mapping[str, Any]]) -> Row:
        observation, info = result
        if self._own_rewards:
            self._own_rewards.take_rewards()  # A wrapper's reset may have stepped.
        try:
            return Row(self._observations.read(observation), first=True, mask=self._mask(info, over=False))
        except BadReturnError as error:
            raise BadReturnError(f"reset returned {error.message}") from None

    def _mask(self, info: Mapping[str, Any], over: bool) -> np.ndarray | None:
        if MASK_KEY in info or not self._mask_source:
            form, given = IN_INFO, info.get(MASK_KEY)
        else:
            form, given = self._mask_source.form, self._ask_for_mask(self._mask_source, over)
        return None if given is None else self._actions.read_mask(given, form, needs_action=not over)

    def _ask_for_mask(self, source: MaskSource, over: bool) -> Any:
        if source.form == IN_OBSERVATION:
            return self._shown.last_part(MASK_KEY)
        # Other libraries never ask after an episode's end, so the method need not work there.
        with contextlib.suppress(Exception) if over else contextlib.nullcontext():
            given = getattr(source.layer, MASK_METHOD)
            return given() if callable(given) else given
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


class _LayerProxy(wrapt.ObjectProxy):
    """A proxy that replaces a layer inside its wrapper. Copying it, as for a lookahead, copies the bare layer."""

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        contents.leave_out(self)

    def __copy__(self) -> Any:
        return copy.copy(self.__wrapped__)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.copy, (self.__wrapped__,)


class CheckedLayer(_LayerProxy):
    """Checks the form of what a layer returns, as a mistake would otherwise crash the wrapper around it.

    With `observations` it checks the values too, which wrappers such as NormalizeObservation would disguise.
    """

    def __init__(self, layer: Any, observations: ObservationReader | None = None) -> None:
        super().__init__(layer)
        self._self_observations = observations

    def reset(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            result = self.__wrapped__.reset(*arguments, **keywords)
        except TypeError as error:
            if error.__traceback__ is None or error.__traceback__.tb_next:  # Raised inside reset, not by the call.
                raise
            raise BadReturnError(f"{error}. Define it as reset(self, *, seed=None, options=None).") from None
        return self._checked("reset", result)

    def step(self, *arguments: Any, **keywords: Any) -> Any:
        return self._checked("step", self.__wrapped__.step(*arguments, **keywords))

    def _checked(self, method: str, result: Any) -> Any:
        parts = _PARTS[method]
        try:
            if not isinstance(result, _SEQUENCES) or len(result) != len(parts):
                raise BadReturnError(f"{describe(result)}. Return ({', '.join(parts)}).")
            if not isinstance(result[-1], _MAPPINGS):
                raise BadReturnError(
                    f"{describe(result[-1])} as its info. Return ({', '.join(parts)}), where info is a dictionary."
                )
            if self._self_observations:
                self._self_observations.read(result[0])
                if method == "step":
                    read_reward(result[1])
        except BadReturnError as error:
            raise BadReturnError(f"{self.__class__.__name__}.{method} returned {error.message}") from None
        return result


class _RewardTap(_LayerProxy):
    """Records the environment's raw rewards, before its wrappers change them."""

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self._self_rewards: list[Any] = []

    def step(self, *arguments: Any, **keywords: Any) -> Any:
        result = self.__wrapped__.step(*arguments, **keywords)
        self._self_rewards.append(result[1])
        return result

    def take_rewards(self) -> float | None:
        """The sum of the rewards since the last call, or None if the raw rewards are not finite numbers."""
        rewards, self._self_rewards = self._self_rewards, []
        try:
            total = sum((each if type(each) is float else float(np.asarray(each).item()) for each in rewards), 0.0)
        except (TypeError, ValueError):
            return None
        return total if math.isfinite(total) else None


class _ObservationTap(_LayerProxy):
    """Keeps a layer's last observation, of which its wrappers may drop a part."""

    _self_observation: Any = None

    def reset(self, *arguments: Any, **keywords: Any) -> Any:
        return self._noted(self.__wrapped__.reset(*arguments, **keywords))

    def step(self, *arguments: Any, **keywords: Any) -> Any:
        return self._noted(self.__wrapped__.step(*arguments, **keywords))

    def last_part(self, key: str) -> Any:
        return self._self_observation[key]

    def _noted(self, result: Any) -> Any:
        self._self_observation = copy.copy(result[0])
        return result


def _insert_proxies(
    layers: Layers, reader_for: Callable[[gymnasium.Space], ObservationReader | None]
) -> tuple[Any, _RewardTap | None]:
    """Returns the object to step, and a _RewardTap if a wrapper may change the rewards."""
    chain = [layers.base, *layers.wrappers.values()]
    for index, layer in enumerate(chain):
        above, stand_in = chain[index + 1 :], layer
        if not stock.is_stock(layer):
            reader = reader_for(layer.observation_space) if stock.may_disguise_faults(above) else None
            stand_in = CheckedLayer(layer, reader)
        if above:
            above[0].env = stand_in
    if not layers.may_change_rewards():
        return stand_in, None
    # Under wrappers of the old gym, the environment itself lies deeper than our base.
    holder = layers.core if layers.innermost is not layers.core else chain[1]
    while layers.innermost is not layers.core and holder.env is not layers.innermost:
        holder = holder.env
    holder.env = _RewardTap(holder.env)
    return stand_in, holder.env


def _tap_observations(layers: Layers, layer: Any, outermost: Any) -> tuple[Any, _ObservationTap]:
    """Call it after `_insert_proxies`, which gave `outermost`. Returns the object to step, and the tap."""
    for below, above in itertools.pairwise([layers.base, *layers.wrappers.values()]):
        if below is layer:
            above.env = _ObservationTap(above.env)
            return outermost, above.env
    tap = _ObservationTap(outermost)
    return tap, tap
