"""Builds any environment that is registered with Gymnasium or with the old gym."""

import contextlib
import copy
import dataclasses
import functools
import importlib
import inspect
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv, VectorWrapper

from runner.config.effective import comparable
from runner.envs import stock
from runner.envs.envpool import PoolAsVectorEnv
from runner.envs.gym_simulator import Built, GymSimulator
from runner.envs.layers import Layers, MaskSource, find_mask
from runner.envs.old_gym import OldGym, takes_seed
from runner.envs.readers import ObservationReader
from runner.envs.settings import Environment
from runner.envs.simulator import Family, Simulator, SimulatorOptions, not_installed
from runner.envs.vector import VectorSimulator
from runner.system.errors import UsageError, did_you_mean, require
from runner.system.text import listing

# Without these, pygame looks for a display and a sound card, prints a banner, and swallows SIGTERM.
_HEADLESS = {
    "SDL_VIDEODRIVER": "dummy",
    "SDL_AUDIODRIVER": "dummy",
    "SDL_NO_SIGNAL_HANDLERS": "1",
    "PYGAME_HIDE_SUPPORT_PROMPT": "1",
}
_SIZE, _LIMIT = "num_envs", "max_episode_steps"
_OF_A_BATCH = (_SIZE, "single_observation_space", "single_action_space")


class _IsABatchError(UsageError):
    """An entry point has turned out to give a VectorEnv."""

    def __init__(self) -> None:
        super().__init__("")


class GymFamily(Family):
    """What one registered id builds, inside the config's wrappers.

    Attributes:
        is_batch: Whether that is a VectorEnv. It may become known only at the first build.
    """

    _simulator: type[GymSimulator] = GymSimulator
    _doom: type[stock.Doom] = stock.Doom

    def __init__(self, registered: EnvSpec, environment: Environment) -> None:
        self._registered = registered
        self._environment = environment
        self._folder = os.getcwd()
        self._fewest_copies = min(2, environment.count)  # Some batches lose an axis if they have a single copy.
        self.frame_stack = environment.frame_stack or 1
        limit = environment.max_episode_steps or registered.max_episode_steps
        self.protocol = registered.id + (f": at most {limit:,} steps" if limit else "")
        self.facts = {"id": registered.id, "time_limit": limit}
        if registered.kwargs:
            self.facts["registered_kwargs"] = comparable(registered.kwargs)
        has_only_a_batch = registered.entry_point is None
        self.is_batch = bool(registered.vector_entry_point) and (environment.batched or has_only_a_batch)
        self._entry_point: Any = registered.vector_entry_point if self.is_batch else registered.entry_point
        entry_point = self._entry_point
        self._module = entry_point.partition(":")[0] if isinstance(entry_point, str) else entry_point.__module__
        self.modules = self.modules or (self._module,)
        if not stock.is_stock_env_module(self._module) or not all(
            isinstance(each, type) for each in environment.wrappers
        ):
            self.built_by = "user"
        elif registered.kwargs or environment.kwargs:
            self.built_by = "arguments"

    def make(self, options: SimulatorOptions) -> Simulator:
        with contextlib.suppress(_IsABatchError):
            if not self.is_batch:
                return self._simulator(self.build, self, self._environment, options)
        build = functools.partial(self.build, copies=max(options.copies, self._fewest_copies), seed=options.seed)
        return VectorSimulator(build, self, self._environment, options)

    def build_few(self, **overrides: Any) -> Built:
        """A single environment, or the smallest batch."""
        with contextlib.suppress(_IsABatchError):
            if not self.is_batch:
                return self.build(**overrides)
        return self.build(copies=self._fewest_copies, **overrides)

    def observation_reader(self, space: spaces.Space) -> ObservationReader:
        return ObservationReader(space, self._simulator.array_reader, self._environment.channels_first)

    def build(self, *, copies: int = 0, seed: int = 0, **overrides: Any) -> Built:
        """A batch needs its number of `copies`, and some their `seed`."""
        # An environment built earlier may have changed the working folder.
        os.chdir(self._folder)
        kwargs = {name: _own_copy(value) for name, value in (self._environment.kwargs or {}).items()} | overrides
        if kwargs.get("render_mode") not in (None, "human"):
            os.environ.update(_HEADLESS | dict(os.environ))
        try:
            with warnings.catch_warnings(), stock.building(self._environment):
                warnings.filterwarnings("ignore", ".*Overwriting existing videos")  # `Videos` prevents that.
                env = self._make_batch(kwargs, copies, seed) if copies else self._make_bare(kwargs)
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
        creator = self._creator()
        size = _parameters(creator).get(_SIZE)
        needs_a_size = size and size.default is size.empty and _SIZE not in self._registered.kwargs | kwargs
        try:
            if needs_a_size or (isinstance(creator, type) and issubclass(creator, VectorEnv)):
                raise _IsABatchError
            spec = dataclasses.replace(self._registered, entry_point=_adapted(creator))
            with self._naming_wrong_kwargs(kwargs):
                return gymnasium.make(spec, max_episode_steps, disable_env_checker=True, **kwargs)
        except _IsABatchError:
            self.is_batch = True
            raise

    def _make_batch(self, kwargs: dict[str, Any], copies: int, seed: int) -> Any:
        require(
            not self._environment.reseed_after_steps,
            "Environment.reseed_after_steps does not apply to a batch, whose copies never reset together. Unbind it.",
        )
        env = self._create_batch(_own_copy(self._registered.kwargs) | kwargs, copies, seed)
        require(isinstance(env, VectorEnv), f"{self.facts['id']} gave {type(env).__name__}, and no VectorEnv.")
        env = PoolAsVectorEnv(env) if stock.is_envpool(env) else env
        missing = [name for name in _OF_A_BATCH if not hasattr(env, name)]
        require(
            not missing, f"{self.facts['id']} gave a VectorEnv without {listing(missing)}. Set that as it is built."
        )
        if env.num_envs != copies:
            # The first build decides, as the agent is made for that many.
            require(
                "batch" not in self.facts or "copies" in self.facts,
                f"{self.facts['id']} was given {_SIZE}={copies}, and built {env.num_envs} copies. "
                f"Let it obey {_SIZE}, or bind Environment.count = {env.num_envs}.",
            )
            self.facts["copies"] = env.num_envs
        self.facts["batch"] = True
        return env

    def _create_batch(self, kwargs: dict[str, Any], copies: int, seed: int) -> Any:
        creator, limit, ours = self._creator(), self.facts["time_limit"], {}
        parameters = _parameters(creator)
        takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
        # As Gymnasium calls a vector entry point.
        takes_ours = takes_any and self._entry_point is self._registered.vector_entry_point
        if _SIZE in parameters or takes_ours:
            ours[_SIZE] = copies
        if limit:
            require(
                _LIMIT in parameters or takes_any,
                f"{self.facts['id']} is a batch that takes no {_LIMIT}, so it cannot be limited to {limit:,} steps. "
                "Leave the limit out, and truncate in the environment.",
            )
            ours[_LIMIT] = limit
        with self._naming_wrong_kwargs(kwargs):
            env = creator(**ours | kwargs)
        if _SIZE in kwargs or _SIZE not in ours:
            self.facts["copies"] = getattr(env, _SIZE, None)
        return env

    def _creator(self) -> Any:
        return load_env_creator(self._entry_point) if isinstance(self._entry_point, str) else self._entry_point

    @contextlib.contextmanager
    def _naming_wrong_kwargs(self, kwargs: dict[str, Any]) -> Iterator[None]:
        try:
            yield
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


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    with contextlib.suppress(ValueError):  # Native code has no signature.
        return inspect.signature(function).parameters
    return {}


def _own_copy(value: Any) -> Any:
    """Copies an argument, since an environment may modify it and the next one built must not see the change."""
    with contextlib.suppress(TypeError, RuntimeError):  # It holds a file, a lock or a queue, which must be shared.
        return copy.deepcopy(value)
    return value


def _wrap(env: Any, wrapper: Callable[..., Any]) -> Any:
    name, is_batch = getattr(wrapper, "__name__", repr(wrapper)), isinstance(env, VectorEnv)
    if (gymnasium.Wrapper if is_batch else VectorWrapper) in getattr(wrapper, "__mro__", ()):
        raise UsageError(
            f"Environment.wrappers: {name} wraps a single environment, and this is a batch. Use a VectorWrapper, such "
            "as those in gymnasium.wrappers.vector."
            if is_batch
            else f"Environment.wrappers: {name} wraps a batch. Bind Environment.batched = True, or use a single "
            "environment's wrapper."
        )
    try:
        wrapped = wrapper(env)
    except gymnasium.error.DependencyNotInstalled as error:
        raise UsageError(f"Environment.wrappers: {name} needs a package: {str(error).splitlines()[0]}") from None
    except (TypeError, ValueError, AssertionError, gymnasium.error.Error) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        if is_batch and "autoreset" in cause.lower():
            raise UsageError(
                f"Environment.wrappers: {name} does not work with this batch's autoreset mode: {cause}.\n"
                "Use a batch with NEXT_STEP, or do the wrapper's work in the batch."
            ) from None
        # A fault in the user's own wrapper needs its traceback.
        if not (wrapper.__module__.startswith("gymnasium.") or "required" in cause):
            raise
        raise UsageError(
            f"Environment.wrappers: {name} cannot wrap this environment: {cause}.\n"
            f"Bind its arguments as {name}.argument = value, and the environment's in Environment.kwargs."
        ) from None
    if not hasattr(wrapped, "step") or isinstance(wrapped, VectorEnv) != is_batch:
        wanted = "a VectorEnv" if is_batch else "an environment"
        raise UsageError(f"Environment.wrappers: {name} gave {type(wrapped).__name__}, not {wanted}.")
    return wrapped


def _adapted(creator: Callable[..., Any]) -> Callable[..., gymnasium.Env]:
    """Makes `creator` return a Gymnasium environment, whatever API it was written for."""

    def create(**kwargs: Any) -> gymnasium.Env:
        env = creator(**kwargs)
        if isinstance(env, VectorEnv):
            env.close()
            raise _IsABatchError
        if not (isinstance(env, gymnasium.Env) and takes_seed(env)):
            return OldGym(env)
        if env.metadata is None:  # Left over from a port.
            env.metadata = {"render_modes": []}
        return env

    return create


class EnvPoolFamily(GymFamily):
    """One of EnvPool's tasks, by an id such as envpool:Pong-v5."""

    def __init__(self, task: str, environment: Environment) -> None:
        self._envpool, self._task = importlib.import_module("envpool"), task
        tasks = self._envpool.list_all_envs()
        require(task in tasks, f"EnvPool has no task {task}.{did_you_mean(task, tasks)}")
        warnings.filterwarnings("ignore", ".*precision lowered by casting")  # Its spaces cause that.
        defaults, given = self._envpool.make_spec(task).config._asdict(), environment.kwargs or {}
        unknown = [name for name in given if name not in defaults and name not in ("from_pixels", "render_mode")]
        require(not unknown, f"EnvPool's {task} does not take these Environment.kwargs: {', '.join(unknown)}.")
        limit = given.get(_LIMIT, defaults[_LIMIT])
        registered = EnvSpec(f"EnvPool/{task}", vector_entry_point="envpool:make", max_episode_steps=limit)
        super().__init__(registered, environment)
        # Frames that the runner stacks are stored once each, and need no transposing.
        self._ours = {"stack_num": 1} if "stack_num" in defaults and "stack_num" not in given else {}
        self.frame_stack = environment.frame_stack or (defaults["stack_num"] if self._ours else 1)

    def _create_batch(self, kwargs: dict[str, Any], copies: int, seed: int) -> Any:
        size = kwargs.get(_SIZE) or (self._environment.count if "batch_size" in kwargs else copies)
        require(kwargs.get("batch_size", 0) <= size, "EnvPool's batch_size is above Environment.count. Leave it out.")
        if _SIZE in kwargs or "batch_size" in kwargs:
            self.facts["copies"] = size
        ours = {_SIZE: size, _LIMIT: self.facts["time_limit"], "seed": seed >> 1, **self._ours}  # It adds to the seed.
        return self._envpool.make(self._task, "gymnasium", **ours | kwargs)
