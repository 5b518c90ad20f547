"""Builds any environment that is registered with Gymnasium or with the old gym."""

import contextlib
import copy
import dataclasses
import inspect
import os
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.envs.registration import load_env_creator

from runner.config.effective import comparable
from runner.envs import extras, masks, old_gym, stock, wrappers
from runner.envs.gym_simulator import GymSimulator
from runner.envs.layers import Layers
from runner.envs.settings import Environment
from runner.envs.simulator import Family, Simulator, SimulatorOptions
from runner.system.console import say
from runner.system.errors import UsageError

# Without these, pygame looks for a display and a sound card, prints a banner, and swallows SIGTERM.
_HEADLESS = {
    "SDL_VIDEODRIVER": "dummy",
    "SDL_AUDIODRIVER": "dummy",
    "SDL_NO_SIGNAL_HANDLERS": "1",
    "PYGAME_HIDE_SUPPORT_PROMPT": "1",
}
_MASK_IGNORED = (
    "This run goes on ignoring the mask in {}, as it did before version 0.5. "
    "To obey it, bind Environment.revision = 3 and add --accept 'env.*'."
)


class GymFamily(Family):
    def __init__(self, registered: gymnasium.envs.registration.EnvSpec, environment: Environment) -> None:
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
        return GymSimulator(self.build, self, self._environment, options)

    def build(self, **overrides: Any) -> gymnasium.Env:
        # An environment built earlier may have changed the working folder.
        os.chdir(self._folder)
        kwargs = {name: _own_copy(value) for name, value in (self._environment.kwargs or {}).items()} | overrides
        if kwargs.get("render_mode") not in (None, "human"):
            os.environ.update(_HEADLESS | dict(os.environ))
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*Overwriting existing videos")  # `Videos` prevents that.
                env = self._make_bare(kwargs)
                if self._module.startswith("vizdoom."):
                    env = wrappers.Doom(env, repeats_last_screen=self._environment.revision > 2)
                for wrapper in self._environment.wrappers:
                    env = _wrap(env, wrapper)
        except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
            raise extras.missing(self.facts["id"], self._module, error) from None
        self._describe(Layers(env))
        return env

    def _make_bare(self, kwargs: dict[str, Any]) -> gymnasium.Env:
        return self._make_registered(kwargs, self._environment.max_episode_steps)

    def _make_registered(self, kwargs: dict[str, Any], max_episode_steps: int | None) -> gymnasium.Env:
        entry_point = self._registered.entry_point
        creator: Any = load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
        spec = dataclasses.replace(self._registered, entry_point=old_gym.adapted(creator))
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
        if source := masks.find_mask(layers):
            if self._environment.revision > 2:
                self.facts["action_mask"] = source.form
            elif not self.was_built:
                say(_MASK_IGNORED.format(source.form))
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
