"""Stock environments and wrappers, which the user did not write: what is known about them, and the runner's own."""

import contextlib
import contextvars
import inspect
import math
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import gin
import gymnasium
import numpy as np
from gymnasium import spaces, vector
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from runner.envs.forms import channels_last
from runner.envs.settings import Environment
from runner.envs.simulator import ShortcutKind
from runner.system.errors import require

STATISTICS = {
    "NormalizeObservation": ("obs_rms.mean", "obs_rms.var", "obs_rms.count"),
    "NormalizeReward": ("return_rms.mean", "return_rms.var", "return_rms.count"),
}
# For each wrapper class, the attributes that change as it steps. Those that only record the time are left out.
_ACROSS_EPISODES = {
    "NormalizeObservation": STATISTICS["NormalizeObservation"],
    "NormalizeReward": (*STATISTICS["NormalizeReward"], "discounted_reward"),
    "RecordEpisodeStatistics": ("episode_count", "episode_returns", "episode_lengths", "return_queue", "length_queue"),
    "RecordVideo": ("episode_id", "step_id"),
    "MaxAndSkipObservation": ("_obs_buffer",),
}
_WITHIN_EPISODES = {
    "AtariPreprocessing": ("lives", "game_over", "obs_buffer"),
    "Autoreset": ("autoreset",),
    "DelayObservation": ("observation_queue",),
    "FrameStackObservation": ("obs_queue", "padding_value"),
    "StickyAction": ("last_action", "is_sticky_actions", "num_repeats", "repeats_taken"),
    "TimeAwareObservation": ("timesteps",),
    "TimeLimit": ("_elapsed_steps",),
}
_WITH_A_FUNCTION = ("TransformAction", "TransformObservation", "TransformReward")
_STATELESS = (
    *("AddRenderObservation", "AddWhiteNoise", "ClipAction", "ClipReward", "DiscretizeAction", "DiscretizeObservation"),
    *("DtypeObservation", "FilterObservation", "FlattenObservation", "GrayscaleObservation", "HumanRendering"),
    *("ObstructView", "OrderEnforcing", "PassiveEnvChecker", "RenderCollection", "RepeatAction", "RescaleAction"),
    *("RescaleObservation", "ReshapeObservation", "ResizeObservation", "AtariFrames", "Doom", "ShrinkImages"),
)
_ATTRIBUTES = _ACROSS_EPISODES | _WITHIN_EPISODES | dict.fromkeys((*_WITH_A_FUNCTION, *_STATELESS), ())
# Where the vector wrapper of the same name has others.
_OF_VECTOR_WRAPPERS = {
    "NormalizeReward": (*STATISTICS["NormalizeReward"], "accumulated_reward", "_prev_dones"),
    "RecordEpisodeStatistics": (*_ACROSS_EPISODES["RecordEpisodeStatistics"], "prev_dones"),
}
_OF_BATCHES = {"gymnasium.envs.classic_control.cartpole.CartPoleVectorEnv": ("state", "steps", "prev_done")}
_REPAIRING = ("DtypeObservation", "FilterObservation", "ReshapeObservation")
# Gymnasium adds these by itself, and they change nothing that is not recorded otherwise.
AUTOMATIC = ("OrderEnforcing", "PassiveEnvChecker", "TimeLimit")
_CHANGING_REWARDS = ("ClipReward", "NormalizeReward", "TransformReward")

# After a reset, these environments keep nothing of the last episode but `np_random`. The other Box2D environments keep
# more, and emulators have an internal generator, so those have to be reseeded.
_KEEPING_ONLY_THEIR_GENERATOR = tuple(
    f"gymnasium.envs.{family}" for family in ("classic_control.", "toy_text.", "mujoco.", "box2d.lunar_lander")
)
# A user's function may draw from the global generators, and a video may span episodes.
_WITH_OTHER_STATE = (*_WITH_A_FUNCTION, "RecordVideo")
# All that a step changes in a classic control task, beside its generator.
STATE_OF_CLASSIC_CONTROL = ("state", "steps_beyond_terminated", "last_u")
_OUR_WRAPPERS_MODULES = ("runner.envs.stock", "runner.envs.atari", "runner.envs.migration")
_STOCK_ENV_MODULES = ("gymnasium.envs.", "gymnasium.vector.", "ale_py.", "vizdoom.", "runner.envs.envpool.")

_BEING_BUILT: contextvars.ContextVar[Environment] = contextvars.ContextVar("environment")


def known_wrapper_name(wrapper: object) -> str | None:
    """The name of the known wrapper that this one is, or derives from."""
    nearest = next(filter(_is_ours_or_gymnasiums, type(wrapper).__mro__), None)
    is_known = (
        nearest and nearest.__name__ in _ATTRIBUTES and nearest.__module__ != "gymnasium.wrappers.vector.rendering"
    )
    return nearest.__name__ if nearest and is_known else None


def attributes_of(wrapper: object) -> tuple[str, ...]:
    name = known_wrapper_name(wrapper) or ""
    return (isinstance(wrapper, VectorEnv) and _OF_VECTOR_WRAPPERS.get(name)) or _ATTRIBUTES.get(name, ())


def attributes_of_batch(base: object) -> tuple[str, ...]:
    """If it is one of Gymnasium's own: all that its steps change, beside its generator."""
    return _OF_BATCHES.get(f"{type(base).__module__}.{type(base).__name__}", ())


def is_of(env: object, package: str) -> bool:
    return any(kind.__module__.partition(".")[0] == package for kind in type(env).__mro__)


def is_envpool(env: object) -> bool:
    return is_of(env, "envpool") or type(env).__module__ == "runner.envs.envpool"


def resets_some_copies(layers: Sequence[object]) -> bool:
    """Whether this batch is known to obey a `reset_mask`. One that ignores it would reset all its copies."""
    base, *wrappers = layers
    is_known = (
        type(base) in (SyncVectorEnv, AsyncVectorEnv)
        or is_envpool(base)
        or type(base).__module__ == "ale_py.vector_env"
    )
    return is_known and all(
        type(each).__module__.startswith("gymnasium.wrappers.vector.vectorize_") for each in wrappers
    )


def is_known(wrapper: Any) -> bool:
    """Whether `attributes_of` is all of its state. A subclass's own methods could keep more."""
    parent = known_wrapper_name(wrapper)
    has_function = parent in _WITH_A_FUNCTION
    return parent is not None and _adds_no_method(wrapper) and (not has_function or _is_pure(wrapper.func))


def outlasts_episodes(wrapper: object) -> bool:
    return known_wrapper_name(wrapper) in _ACROSS_EPISODES


def may_change_rewards(wrapper: gymnasium.Wrapper) -> bool:
    if known_wrapper_name(wrapper) and _adds_no_method(wrapper):
        return known_wrapper_name(wrapper) in _CHANGING_REWARDS
    plain: tuple[Any, ...] = (gymnasium.Wrapper, gymnasium.ObservationWrapper, gymnasium.ActionWrapper)
    plain += (vector.VectorWrapper, vector.VectorObservationWrapper, vector.VectorActionWrapper)
    return all(type(wrapper).step is not kind.step for kind in plain)


def is_stock(layer: object) -> bool:
    return _is_ours_or_gymnasiums(type(layer)) or is_stock_env_module(type(layer).__module__)


def may_disguise_faults(wrappers: Sequence[object]) -> bool:
    """Whether these wrappers could hide a bad value from our checks, and none of them could be meant to repair it."""
    names = {type(each).__name__ for each in wrappers}
    may_repair = not all(map(is_stock, wrappers)) or names & {*_WITH_A_FUNCTION, *_REPAIRING}
    return bool(names - set(AUTOMATIC)) and not may_repair


def is_stock_env_module(module: str) -> bool:
    return f"{module}.".startswith(_STOCK_ENV_MODULES)


def keeps_only_its_generator(env: object) -> bool:
    return type(env).__module__.startswith(_KEEPING_ONLY_THEIR_GENERATOR)


def shortcuts_of(base: object, wrappers: Iterable[object]) -> ShortcutKind | None:
    """Where all the state of this environment is known. That takes Gymnasium's own code alone."""
    are_known = all(is_known(each) and known_wrapper_name(each) not in _WITH_OTHER_STATE for each in wrappers)
    if not (are_known and keeps_only_its_generator(base)) or isinstance(base, VectorEnv):
        return None
    return "in_mid_episode" if ".classic_control." in type(base).__module__ else "at_resets"


def _is_ours_or_gymnasiums(kind: type) -> bool:
    return kind.__module__.startswith(("gymnasium.wrappers.", *_OUR_WRAPPERS_MODULES))


def _adds_no_method(wrapper: object) -> bool:
    for kind in type(wrapper).__mro__:
        if _is_ours_or_gymnasiums(kind):
            break
        methods = {name for name, value in vars(kind).items() if hasattr(value, "__get__")}
        if methods - {"__init__", "__dict__", "__weakref__"}:
            return False
    return True


def _is_pure(function: Any) -> bool:
    """Whether the function keeps no state: a lambda (so no assignments) that reaches only constants, NumPy and math."""
    if not isinstance(function, types.FunctionType) or function.__name__ != "<lambda>":
        return False
    outside = inspect.getclosurevars(function)
    reached = [*outside.nonlocals.values(), *outside.globals.values(), *(function.__defaults__ or ())]
    return all(isinstance(each, int | float | str) or each is np or each is math for each in reached)


@contextlib.contextmanager
def building(environment: Environment) -> Iterator[None]:
    """Tells our wrappers the settings of the environment that they are built for."""
    token = _BEING_BUILT.set(environment)
    try:
        yield
    finally:
        _BEING_BUILT.reset(token)


@gin.configurable(module="runner", denylist=["env"])
class ShrinkImages(gymnasium.ObservationWrapper):
    """Averages each square of `factor` pixels a side, in an image or in the images of a dictionary."""

    def __init__(self, env: gymnasium.Env, factor: int = 2) -> None:
        super().__init__(env)
        require(factor > 0, f"ShrinkImages.factor must be above 0, not {factor}.")
        self._factor, self._channels_first = factor, _BEING_BUILT.get(Environment()).channels_first
        self.observation_space = self._shrink_space(env.observation_space)

    def observation(self, observation: Any) -> Any:
        if isinstance(observation, dict):
            return {key: self.observation(value) for key, value in observation.items()}
        if not _is_image(observation):
            return observation
        if channels_last(observation.shape, self._channels_first):
            return self._shrunk(observation.transpose(1, 2, 0)).transpose(2, 0, 1)
        return self._shrunk(observation)

    def _shrunk(self, image: np.ndarray) -> np.ndarray:
        height, width = (side - side % self._factor for side in image.shape[:2])
        offsets = np.ndindex(self._factor, self._factor)
        parts = [image[y : height : self._factor, x : width : self._factor] for y, x in offsets]
        return np.asarray(np.sum(parts, axis=0, dtype=np.uint32) // len(parts), np.uint8)

    def _shrink_space(self, space: Any) -> spaces.Space:
        if isinstance(space, spaces.Dict):
            return spaces.Dict({key: self._shrink_space(child) for key, child in space.items()})
        return spaces.Box(0, 255, self.observation(space.low).shape, np.uint8) if _is_image(space) else space


def _is_image(array_or_space: Any) -> bool:
    return getattr(array_or_space, "dtype", None) == np.uint8 and len(array_or_space.shape) in (2, 3)


class Doom(gymnasium.Wrapper):
    """Put around every ViZDoom environment, to name its actions and to tell its time limit from death.

    ViZDoom shows a blank screen at an episode's end, from which no value can be estimated. So the time limit gets
    the screen before it.
    """

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._last, info = self.env.reset(seed=seed, options=options)
        return self._last, info

    def get_action_meanings(self) -> list[str]:
        buttons = [button.name for button in self.get_wrapper_attr("game").get_available_buttons()]
        rows = getattr(self.unwrapped, "button_map", ())
        pressed = ([name for name, is_down in zip(buttons[-len(row) :], row, strict=True) if is_down] for row in rows)
        return ["+".join(names) or "NOOP" for names in pressed]

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if not (truncated and self._repeats_last_screen()):
            self._last = observation
        return self._last, reward, terminated and not truncated, truncated, info

    def _repeats_last_screen(self) -> bool:
        return self.get_wrapper_attr("game").is_episode_finished()
