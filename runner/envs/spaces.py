"""Translates between Gymnasium's spaces and our specs."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from runner.errors import UsageError
from runner.nest import Nest
from runner.specs import ArraySpec, ContinuousActions, DiscreteActions


def observation_spec(space: spaces.Space) -> Nest:
    """Tuples become dictionaries with the keys "0", "1" and so on."""
    match space:
        case spaces.Dict():
            return {str(key): observation_spec(child) for key, child in space.items()}
        case spaces.Tuple():
            return {str(index): observation_spec(child) for index, child in enumerate(space)}
        case spaces.Discrete():
            return ArraySpec((), "int32", categories=int(space.n))
        case spaces.MultiDiscrete():
            return ArraySpec(space.shape, "int32", categories=int(space.nvec.max()))
        case spaces.MultiBinary():
            return ArraySpec(space.shape, "int8")
        case spaces.Box() if space.dtype == np.uint8:
            return ArraySpec((*space.shape, 1) if len(space.shape) == 2 else space.shape or (1,), "uint8")
        case spaces.Box():
            return ArraySpec(space.shape or (1,), "float32")
    raise UsageError(
        f"Observations of the kind {space} are not supported. Use Environment.wrappers to turn them into "
        "Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of those."
    )


def to_observation(space: spaces.Space, spec: Nest, value: Any) -> Nest:
    """Always a copy, since environments may reuse their buffers."""
    if isinstance(spec, ArraySpec):
        start = getattr(space, "start", None)
        return np.array(value if start is None else value - start, spec.dtype).reshape(spec.shape)
    children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)  # type: ignore[arg-type]
    return {str(key): to_observation(child, spec[str(key)], value[key]) for key, child in children}


def action_spec(env: gymnasium.Env) -> DiscreteActions | ContinuousActions:
    space = env.action_space
    if isinstance(space, spaces.Discrete):
        named = env.has_wrapper_attr("get_action_meanings")
        meanings = tuple(map(str, env.get_wrapper_attr("get_action_meanings")())) if named else ()
        # A wrapper may have changed the actions since they were named.
        return DiscreteActions(meanings if len(meanings) == space.n else tuple(map(str, range(space.n))))
    if isinstance(space, spaces.Box):
        return ContinuousActions(tuple(space.low.ravel().tolist()), tuple(space.high.ravel().tolist()))
    raise UsageError(
        f"Actions of the kind {space} are not supported. Use Environment.wrappers to make them Discrete or Box."
    )


def to_action(space: spaces.Space, action: np.ndarray) -> Any:
    if isinstance(space, spaces.Box):
        return np.clip(action.reshape(space.shape), space.low, space.high).astype(space.dtype)
    return int(action) + int(space.start)  # type: ignore[attr-defined]
