"""Finds the environments of a loop that is not ours, tells how each is restored, and counts their episodes."""

import contextlib
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from runner.adapters.journal import Journal
from runner.config.effective import comparable
from runner.envs import stock
from runner.envs.vector import require_synchronous
from runner.interface.state import as_array
from runner.system.project import module_of, owner_of_module
from runner.walk.baseline import Baseline, Entry, Step

# Code that calls only these keeps all of its state where the walk finds it.
_TRANSPARENT = ("numpy", "gymnasium", "stable_baselines3", "torch", "jax", *sys.stdlib_module_names)
_NOT_IN_TRAINING = ("render", "close")
_KEEPING_SCORES = ("Monitor", "VecMonitor", "RecordEpisodeStatistics")


class Glance(Baseline):
    """Lists what can be reached, and compares nothing."""

    def _measure(self, entry: Entry) -> None:
        pass


class _Objects(Glance):
    """Leaves out the classes of libraries, which hold code and no state of one environment."""

    def _enter(self, value: Any, parent: Entry, step: Step) -> Entry | None:
        is_librarys_class = isinstance(value, type) and owner_of_module(module_of(value)) != "user"
        return None if is_librarys_class else super()._enter(value, parent, step)


def is_env(value: Any) -> bool:
    return hasattr(type(value), "step") and hasattr(type(value), "reset")


def is_innermost(value: Any) -> bool:
    """Whether it is an environment, or a batch of them, that wraps no other in this process."""
    is_known = isinstance(value, gymnasium.Env | VectorEnv) or hasattr(type(value), "step_wait")
    return is_known and not _wrapped_by(value)


def layers_of(env: Any) -> Iterator[Any]:
    yield env
    for inner in _wrapped_by(env):
        yield from layers_of(inner)


def attach_journals(env: Any) -> None:
    """Before its first reset. Those that turn out not to need one give it up when the loop starts."""
    for layer in layers_of(env):
        if not _wrapped_by(layer):
            require_synchronous(layer)
            Journal.of(layer)


def can_be_walked(env: Any) -> bool:
    """Whether it holds nothing native, and its code mentions no library that could hold state for it."""
    held = (each for each in _Objects({"": env}).entries.values() if each.kind in ("watched", "opaque"))
    if any(not (callable(each.value) or hasattr(each.value, "write") or _is_named(each.value)) for each in held):
        return False
    return all(package in _TRANSPARENT or owner_of_module(package) == "user" for package in _mentioned_by(type(env)))


def describe(env: Any) -> dict[str, Any]:
    """For the fingerprint."""
    *_, innermost = layers_of(env)
    spec = _spec_of(innermost)
    values = {
        "env.id": spec.id if spec else type(innermost).__name__,
        "config.Environment.count": getattr(env, "num_envs", 1),
        "env.actions": str(getattr(env, "single_action_space", None) or env.action_space),
        "env.observation": str(getattr(env, "single_observation_space", None) or env.observation_space),
    }
    if spec and (registered := gymnasium.registry.get(spec.id)) is not None:
        given = {
            name: each
            for name, each in spec.kwargs.items()
            if comparable(each) != comparable(registered.kwargs.get(name))
        }
        values["config.Environment.kwargs"] = comparable({k: v for k, v in given.items() if k != "render_mode"})
    return values


def modules_of(env: Any) -> list[str]:
    *_, innermost = layers_of(env)
    entry_point = getattr(_spec_of(innermost), "entry_point", None)
    return [type(innermost).__module__, *([entry_point.partition(":")[0]] if isinstance(entry_point, str) else [])]


class Ended(NamedTuple):
    copies: np.ndarray
    returns: np.ndarray
    lengths: np.ndarray


class Episodes:
    """Tells which episodes a step has ended. Where a wrapper keeps the scores, they are that one's.

    So rewards that are clipped or normalized further out, and lives that end an episode, do not count.
    """

    def __init__(self, env: Any) -> None:
        self.count: int = getattr(env, "num_envs", 1)
        self._is_single = not hasattr(env, "num_envs")
        *_, innermost = layers = list(layers_of(env))
        names = {cls.__name__ for layer in layers for cls in type(layer).__mro__}
        if hasattr(innermost, "get_attr") and (spec := _spec_of(innermost)):
            names |= {each.name for each in spec.additional_wrappers}
        self._are_in_info = bool(names.intersection(_KEEPING_SCORES))
        mode = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP) if isinstance(env, VectorEnv) else None
        self._steps_to_reset = int(mode == AutoresetMode.NEXT_STEP)
        self._steps = 0
        self._returns: Any = 0.0 if self._is_single else np.zeros(self.count)
        self._began = np.zeros(self.count, int)

    def after_a_step(self, rewards: Any, ended: Any, info: Any) -> Ended | None:
        self._steps += 1
        if self._is_single:
            self._returns += float(rewards)
            return self._end(np.zeros(1, int), info) if ended else None
        if not self._are_in_info:
            self._returns += rewards if type(rewards) is np.ndarray else as_array(rewards)
        copies = (ended if type(ended) is np.ndarray else as_array(ended)).nonzero()[0]
        return self._end(copies, info) if len(copies) else None

    def after_a_reset(self) -> None:
        self._returns, self._began[:] = self._returns * 0.0, self._steps

    def get_state(self) -> dict[str, Any]:
        return {"steps": self._steps, "returns": np.array(self._returns), "began": self._began}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._steps, self._began = state["steps"], np.array(state["began"])
        self._returns = float(state["returns"]) if self._is_single else np.array(state["returns"])

    def _end(self, copies: np.ndarray, info: Any) -> Ended | None:
        if self._is_single:
            returns, self._returns = np.array([self._returns]), 0.0
        else:
            returns, self._returns[copies] = self._returns[copies], 0.0
        lengths, self._began[copies] = self._steps - self._began[copies], self._steps + self._steps_to_reset
        if not self._are_in_info:
            return Ended(copies, returns, lengths)
        with contextlib.suppress(LookupError):
            if self._is_single or not isinstance(info, dict):
                infos = [info] if self._is_single else info
                copies = np.array([copy for copy in copies if "episode" in infos[copy]], int)
                returns, lengths = (np.array([infos[copy]["episode"][key] for copy in copies]) for key in "rl")
            else:
                info = info if "episode" in info else info["final_info"]
                copies = copies[info["_episode"][copies]]
                returns, lengths = (info["episode"][key][copies] for key in "rl")
            return Ended(copies, returns.astype(float).ravel(), lengths.astype(int).ravel()) if len(copies) else None
        return None


def _wrapped_by(env: Any) -> list[Any]:
    held = getattr(env, "__dict__", {})
    inner = held["envs"] if isinstance(held.get("envs"), list) else [held.get("venv") or held.get("env")]
    return list(filter(is_env, inner))


def _spec_of(innermost: Any) -> Any:
    if hasattr(innermost, "get_attr"):  # It is in another process.
        with Journal.of(innermost).paused():
            return innermost.get_attr("spec")[0]
    return None if stock.is_envpool(innermost) else getattr(innermost, "spec", None)


def _is_named(value: Any) -> bool:
    """A module or a logger, which is found by its name and so is no state of one environment."""
    return isinstance(value, types.ModuleType) or module_of(type(value)) == "logging"


def _mentioned_by(cls: type) -> set[str]:
    """The packages that its methods name, also through the other functions and classes of the user or of its task."""
    packages, queue = set(), list[Any](cls.__mro__)
    for value in queue:
        module = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
        packages.add(package := str(module or "builtins").partition(".")[0])
        is_gymnasiums_task = str(module).startswith("gymnasium.envs.")
        if not is_gymnasiums_task and (package in _TRANSPARENT or owner_of_module(package) != "user"):
            continue
        found: list[Any] = []
        if isinstance(value, type | types.ModuleType):
            found = [each for name, each in vars(value).items() if name not in _NOT_IN_TRAINING]
        elif isinstance(value, types.FunctionType):
            names = names_in(value.__code__)
            found = [value.__globals__[name] for name in names if name in value.__globals__]
            found += [sys.modules[name] for name in names if name in sys.modules]  # It may import them itself.
        code = (
            getattr(each, "__func__", each) for each in found if callable(each) or isinstance(each, types.ModuleType)
        )
        queue += [each for each in code if not any(each is known for known in queue)]
    return packages


def names_in(code: types.CodeType) -> set[str]:
    inner = (names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*inner)
