"""Builds any environment that is registered with Gymnasium or with the old gym."""

import contextlib
import copy
import dataclasses
import importlib
import inspect
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec, load_env_creator

from runner.config.effective import comparable
from runner.envs import stock
from runner.envs.forms import ObservationReader
from runner.envs.gym_simulator import Built, GymSimulator
from runner.envs.layers import Adapter, Layers, MaskSource, find_mask
from runner.envs.settings import Environment
from runner.envs.simulator import Family, Simulator, SimulatorOptions, not_installed
from runner.system.errors import BadReturnError, UsageError

# Without these, pygame looks for a display and a sound card, prints a banner, and swallows SIGTERM.
_HEADLESS = {
    "SDL_VIDEODRIVER": "dummy",
    "SDL_AUDIODRIVER": "dummy",
    "SDL_NO_SIGNAL_HANDLERS": "1",
    "PYGAME_HIDE_SUPPORT_PROMPT": "1",
}


class GymFamily(Family):
    """What one registered id builds, inside the config's wrappers."""

    _simulator: type[GymSimulator] = GymSimulator
    _doom: type[stock.Doom] = stock.Doom

    def __init__(self, registered: EnvSpec, environment: Environment) -> None:
        self._registered = registered
        self._environment = environment
        self._folder = os.getcwd()
        self.frame_stack = environment.frame_stack or 1
        limit = environment.max_episode_steps or registered.max_episode_steps
        self.protocol = registered.id + (f": at most {limit:,} steps" if limit else "")
        self.facts = {"id": registered.id, "time_limit": limit}
        if registered.kwargs:
            self.facts["registered_kwargs"] = comparable(registered.kwargs)
        entry_point = registered.entry_point
        self._module = entry_point.partition(":")[0] if isinstance(entry_point, str) else entry_point.__module__
        self.modules = self.modules or (self._module,)
        if not stock.is_stock_env_module(self._module) or not all(
            isinstance(each, type) for each in environment.wrappers
        ):
            self.built_by = "user"
        elif registered.kwargs or environment.kwargs:
            self.built_by = "arguments"

    def make(self, options: SimulatorOptions) -> Simulator:
        return self._simulator(self.build, self, self._environment, options)

    def observation_reader(self, space: spaces.Space) -> ObservationReader:
        return ObservationReader(space, self._simulator.array_reader, self._environment.channels_first)

    def build(self, **overrides: Any) -> Built:
        # An environment built earlier may have changed the working folder.
        os.chdir(self._folder)
        kwargs = {name: _own_copy(value) for name, value in (self._environment.kwargs or {}).items()} | overrides
        if kwargs.get("render_mode") not in (None, "human"):
            os.environ.update(_HEADLESS | dict(os.environ))
        try:
            with warnings.catch_warnings(), stock.building(self._environment):
                warnings.filterwarnings("ignore", ".*Overwriting existing videos")  # `Videos` prevents that.
                env = self._make_bare(kwargs)
                if self._module.startswith("vizdoom."):
                    env = self._doom(env)
                for wrapper in self._environment.wrappers:
                    env = _wrap(env, wrapper)
        except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
            raise not_installed(self.facts["id"], self._module, error) from None
        layers = Layers(env, uses_hooks=self.uses_hooks)
        self._describe(layers)
        if source := self._find_mask(layers):
            self.facts["action_mask"] = source.form
        return Built(layers, source)

    def _find_mask(self, layers: Layers) -> MaskSource | None:
        return find_mask(layers)

    def _make_bare(self, kwargs: dict[str, Any]) -> gymnasium.Env:
        return self._make_registered(kwargs, self._environment.max_episode_steps)

    def _make_registered(self, kwargs: dict[str, Any], max_episode_steps: int | None) -> gymnasium.Env:
        entry_point = self._registered.entry_point
        creator: Any = load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
        spec = dataclasses.replace(self._registered, entry_point=_adapted(creator))
        try:
            return gymnasium.make(spec, max_episode_steps, disable_env_checker=True, **kwargs)
        except TypeError as error:
            if not any(repr(name) in str(error) for name in kwargs):
                raise
            cause = str(error).partition(" was raised")[0]
            raise UsageError(f"{self.facts['id']} does not take these Environment.kwargs: {cause}") from None

    def _describe(self, layers: Layers) -> None:
        names = [type(wrapper).__name__ for wrapper in layers.wrappers.values()]
        self.facts["wrappers"] = [name for name in names if name not in stock.AUTOMATIC]
        objects = (layers.base, layers.core, *layers.wrappers.values())
        classes = [base for each in objects for base in inspect.getmro(type(each))]
        registering = self._environment.id.rpartition(":")[0] or self._module
        self.modules = tuple(sorted({self._module, registering, *(each.__module__ for each in classes)}))


def _own_copy(value: Any) -> Any:
    """Copies an argument, since an environment may modify it and the next one built must not see the change."""
    with contextlib.suppress(TypeError, RuntimeError):  # It holds a file, a lock or a queue, which must be shared.
        return copy.deepcopy(value)
    return value


def _wrap(env: gymnasium.Env, wrapper: Callable[..., Any]) -> gymnasium.Env:
    name = getattr(wrapper, "__name__", repr(wrapper))
    try:
        wrapped = wrapper(env)
    except gymnasium.error.DependencyNotInstalled as error:
        raise UsageError(f"Environment.wrappers: {name} needs a package: {str(error).splitlines()[0]}") from None
    except (TypeError, ValueError, AssertionError, gymnasium.error.Error) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        # A fault in the user's own wrapper needs its traceback.
        if not (wrapper.__module__.startswith("gymnasium.") or "required" in cause):
            raise
        raise UsageError(
            f"Environment.wrappers: {name} cannot wrap this environment: {cause}.\n"
            f"Bind its arguments as {name}.argument = value, and the environment's in Environment.kwargs."
        ) from None
    if not hasattr(wrapped, "step"):
        raise UsageError(f"Environment.wrappers: {name} gave {type(wrapped).__name__}, not an environment.")
    return wrapped


def registered_with_old_gym() -> dict[str, EnvSpec]:
    """What the user's modules have registered with gym, as Gymnasium specs."""
    if "gym" not in sys.modules:
        return {}
    registry = importlib.import_module("gym.envs").registry
    return {
        old.id: EnvSpec(
            old.id,
            old.entry_point,
            max_episode_steps=old.max_episode_steps,
            kwargs=getattr(old, "kwargs", None) or getattr(old, "_kwargs", {}),
        )
        for old in getattr(registry, "env_specs", registry).values()  # A plain dictionary from gym 0.24 on.
        if not str(old.entry_point).startswith("gym.envs.")  # Gymnasium has its own versions of gym's built-ins.
    }


def _adapted(creator: Callable[..., Any]) -> Callable[..., gymnasium.Env]:
    """Makes `creator` return a Gymnasium environment, whatever API it was written for."""

    def create(**kwargs: Any) -> gymnasium.Env:
        env = creator(**kwargs)
        if not (isinstance(env, gymnasium.Env) and _takes_seed(env)):
            return OldGym(env)
        if env.metadata is None:  # Left over from a port.
            env.metadata = {"render_modes": []}
        return env

    return create


class OldGym(Adapter):
    """An environment written for the abandoned `gym`, in either of its APIs."""

    def __init__(self, old: Any) -> None:
        self.adapted = old
        self.observation_space, self.action_space = _convert(old.observation_space), _convert(old.action_space)
        self._core = getattr(old, "unwrapped", old)
        metadata = getattr(self._core, "metadata", None) or {}
        self.metadata = {
            "render_modes": metadata.get("render_modes") or metadata.get("render.modes") or [],
            "render_fps": metadata.get("render_fps") or metadata.get("video.frames_per_second"),
        }
        if meanings := _method(self._core, "get_action_meanings"):
            self.get_action_meanings = meanings

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None and _takes_seed(self._core):
            result = self.adapted.reset(seed=seed)
        else:
            if seed is not None and _method(self._core, "seed"):
                self._core.seed(seed)
            result = self.adapted.reset()
        has_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        if has_info and _takes_seed(self._core):
            return result
        if has_info and not isinstance(self.observation_space, spaces.Tuple):
            raise BadReturnError(
                f"{type(self._core).__name__}.reset takes no seed, as in the old gym, but returned "
                "(observation, info), as in Gymnasium. Define it as reset(self, *, seed=None, options=None)."
            )
        return result, {}

    def step(self, action: Any) -> Any:
        result = self.adapted.step(action)
        # A malformed result is passed on, for the usual checks to refuse.
        if not isinstance(result, tuple | list) or len(result) != 4:
            return result
        observation, reward, done, info = result
        truncated = done and isinstance(info, dict) and info.get("TimeLimit.truncated", False)
        return observation, reward, done and not truncated, truncated, {} if info is None else info

    def render(self) -> Any:
        if "mode" not in inspect.signature(self._core.render).parameters:
            return self.adapted.render()
        return self.adapted.render(mode="rgb_array" if "rgb_array" in self.metadata["render_modes"] else "ansi")

    def close(self) -> None:
        if _method(self.adapted, "close"):
            self.adapted.close()


def _takes_seed(env: Any) -> bool:
    parameters = inspect.signature(env.reset).parameters.values()
    return any(each.name == "seed" or each.kind == each.VAR_KEYWORD for each in parameters)


def _method(env: Any, name: str) -> Callable[..., Any] | None:
    """The old gym required no base class, so a method may be missing or None, and `seed` may be a number."""
    method = getattr(env, name, None)
    return method if callable(method) else None


def _convert(space: Any) -> Any:
    """Converts a gym space by its class name, so that gym need not be imported. An unknown kind is refused later."""
    kinds = [] if isinstance(space, spaces.Space) else [kind.__name__ for kind in type(space).__mro__]
    if "Box" in kinds:
        return spaces.Box(space.low, space.high, space.shape, space.dtype)
    if "Discrete" in kinds:
        return spaces.Discrete(space.n, start=getattr(space, "start", 0))
    if "MultiDiscrete" in kinds:
        return spaces.MultiDiscrete(space.nvec)
    if "MultiBinary" in kinds:
        return spaces.MultiBinary(space.n)
    if "Dict" in kinds:
        return spaces.Dict({key: _convert(child) for key, child in space.spaces.items()})
    return spaces.Tuple(map(_convert, space.spaces)) if "Tuple" in kinds else space
