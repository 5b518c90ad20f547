"""Environments that were written for the abandoned `gym`, in either of its APIs."""

import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from runner.envs.layers import Adapter
from runner.system.errors import BadReturnError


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


class OldGym(Adapter):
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
        if seed is not None and takes_seed(self._core):
            result = self.adapted.reset(seed=seed)
        else:
            if seed is not None and _method(self._core, "seed"):
                self._core.seed(seed)
            result = self.adapted.reset()
        has_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        if has_info and takes_seed(self._core):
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


def takes_seed(env: Any) -> bool:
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
