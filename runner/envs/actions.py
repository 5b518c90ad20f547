"""Translates between an environment's actions and masks, and those that the agent sees."""

import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from runner.envs.returns import as_numbers, element
from runner.interface.specs import Actions, ContinuousActions, DiscreteActions, MultiDiscreteActions
from runner.system.errors import BadReturnError, UsageError, require

MAX_COMBINATIONS = 1024


class ActionTranslator:
    """With `enumerates`, several choices at once become one choice. Without `rounds`, integer ones are truncated."""

    def __init__(self, env: gymnasium.Env, *, enumerates: bool, rounds: bool) -> None:
        self._space: Any = env.action_space
        self.spec = self._own = _spec_of(env, rounds)
        self._combinations = None
        if enumerates and isinstance(self._own, MultiDiscreteActions):
            self.spec = _enumerated(self._own, self._space)
            self._combinations = self._own.combinations()

    def to_env(self, action: np.ndarray) -> Any:
        own, space = self._own, self._space
        if isinstance(own, DiscreteActions):
            return int(action) + own.start
        if isinstance(own, MultiDiscreteActions):
            choices = action if self._combinations is None else self._combinations[action]
            return (choices + own.start).reshape(space.shape).astype(space.dtype)
        action = np.clip(action.reshape(space.shape), space.low, space.high)
        return (np.rint(action) if own.is_whole else action).astype(space.dtype)

    def read_mask(self, value: Any, name: str, *, needs_action: bool) -> np.ndarray | None:
        own = self._own
        if value is None or isinstance(own, ContinuousActions):
            return None
        is_factored = isinstance(own, MultiDiscreteActions)
        if is_factored and isinstance(value, tuple | list):  # One mask for each choice, as Gymnasium's spaces take.
            value = [each for part in value for each in as_numbers(part, name).ravel()]
        given = as_numbers(value, name)
        if given.shape != (own.mask_size,) and not (is_factored and given.size == own.mask_size):
            what = "option of each choice" if is_factored else "action"
            raise BadReturnError(
                f"{name} of shape {given.shape}. It needs {own.mask_size} entries: one for each {what}."
            )
        if given.dtype.kind in "fi" and not (given >= 0).all():
            raise BadReturnError(f"{element(name, given, ~(given >= 0))}. Use 1 for a legal action and 0 for another.")
        mask = given.astype(bool).ravel()
        offsets = own.offsets if isinstance(own, MultiDiscreteActions) else [0]
        if needs_action and not np.logical_or.reduceat(mask, offsets).all():
            raise BadReturnError(
                f"{name} = {np.array2string(given, threshold=50)}, which leaves no legal action. "
                "Allow one, or end the episode."
            )
        return mask if self._combinations is None else mask[self._combinations + offsets].all(axis=1)


def _spec_of(env: gymnasium.Env, rounds: bool) -> Actions:
    space: Any = env.action_space
    match space:
        case spaces.Discrete():
            named = env.has_wrapper_attr("get_action_meanings")
            meanings = tuple(map(str, env.get_wrapper_attr("get_action_meanings")())) if named else ()
            # A wrapper may have changed the actions since they were named.
            meanings = meanings if len(meanings) == space.n else tuple(map(str, range(space.n)))
            return DiscreteActions(meanings, int(space.start))
        case spaces.MultiDiscrete():
            return MultiDiscreteActions(_flat(space.nvec), _flat(space.start), space.shape)
        case spaces.MultiBinary():
            bits = math.prod(space.shape)
            return MultiDiscreteActions((2,) * bits, (0,) * bits, space.shape)
        case spaces.Box():
            env_shape = None if len(space.shape) == 1 else space.shape
            return ContinuousActions(_flat(space.low), _flat(space.high), env_shape, rounds and space.dtype.kind != "f")
    raise UsageError(
        f"The action space {space} is not supported. "
        "Use Environment.wrappers to make it Discrete, MultiDiscrete, MultiBinary or Box."
    )


def _flat(array: np.ndarray) -> tuple[Any, ...]:
    return tuple(array.ravel().tolist())


def _enumerated(choices: MultiDiscreteActions, space: spaces.Space) -> DiscreteActions:
    count = math.prod(choices.counts)
    require(
        count <= MAX_COMBINATIONS,
        f"The actions {space} have {f'{count:,}' if count < 10**12 else 'over a trillion'} combinations. This agent "
        f"needs an output for each, and the limit is {MAX_COMBINATIONS:,}. Use ACKTR or A2C, which make each choice "
        "by itself, or offer fewer actions with Environment.wrappers.",
    )
    meanings = tuple(",".join(map(str, each)) for each in choices.combinations() + choices.start)
    return DiscreteActions(meanings, choices=choices)


def random_actions(spec: Actions, mask: np.ndarray, rng: np.random.RandomState) -> np.ndarray:
    """A legal action for each row of `mask`."""
    if isinstance(spec, ContinuousActions):
        return rng.uniform(-1, 1, (len(mask), *spec.shape))
    scores = np.where(mask, rng.random_sample(mask.shape), -1)
    if isinstance(spec, DiscreteActions):
        return scores.argmax(axis=1)
    return np.stack([part.argmax(axis=1) for part in np.split(scores, spec.offsets[1:], axis=1)], axis=1)
