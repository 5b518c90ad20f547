"""Watches what passes between the layers of a Gymnasium environment."""

import contextlib
import copy
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import gymnasium
import numpy as np
import wrapt

from runner.envs import stock
from runner.envs.layers import Layers
from runner.envs.readers import (
    ObservationReader,
    describe,
    last_observations_in,
    require_finite_rewards,
    take_column,
    take_reward,
)
from runner.interface.state import as_array
from runner.system.errors import BadReturnError
from runner.walk import contents

_SEQUENCES = (tuple, list)
_MAPPINGS = (dict, Mapping)  # dict comes first, as it is faster to check.
_PARTS = {"reset": ("observation", "info"), "step": ("observation", "reward", "terminated", "truncated", "info")}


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
                    require_finite_rewards(np.array([take_reward(result[1])]))
        except BadReturnError as error:
            raise BadReturnError(f"{self.__class__.__name__}.{method} returned {error.message}") from None
        return result


class RewardTap(_LayerProxy):
    """Records the environment's raw rewards, before its wrappers change them."""

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self._self_rewards: list[Any] = []

    def step(self, *arguments: Any, **keywords: Any) -> Any:
        result = self.__wrapped__.step(*arguments, **keywords)
        self._self_rewards.append(result[1])
        return result

    def take_rewards(self) -> Any:
        """The sum of the rewards since the last call, or None if the raw rewards are not finite numbers."""
        rewards, self._self_rewards = self._self_rewards, []
        try:
            total = sum((each if type(each) is float else float(np.asarray(each).item()) for each in rewards), 0.0)
        except (TypeError, ValueError):
            return None
        return total if math.isfinite(total) else None


class _BatchRewardTap(RewardTap):
    def step(self, *arguments: Any, **keywords: Any) -> Any:
        result = self.__wrapped__.step(*arguments, **keywords)
        with contextlib.suppress(BadReturnError):  # A wrapper may yet make numbers of them, and may do so in place.
            self._self_rewards.append(take_column(result[1], "reward", self.num_envs, float))
        return result

    def take_rewards(self) -> Any:
        rewards, self._self_rewards = self._self_rewards, []
        return total if rewards and np.isfinite(total := sum(rewards)).all() else None


class _TapsOfCopies(NamedTuple):
    taps: list[RewardTap]

    def take_rewards(self) -> Any:
        rewards = [tap.take_rewards() for tap in self.taps]
        return None if None in rewards else np.array(rewards)


Rewards: TypeAlias = RewardTap | _TapsOfCopies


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


class _FirstEnd(_LayerProxy):
    """Notes a batch's observations, and the last ones in its info, the first time that it gives both.

    Given the one `below` the wrappers, it checks that they have changed both or neither.
    """

    def __init__(self, layer: Any, below: "_FirstEnd | None" = None) -> None:
        super().__init__(layer)
        self._self_below, self._self_seen = below, list[Any]()

    def step(self, *arguments: Any, **keywords: Any) -> Any:
        result = self.__wrapped__.step(*arguments, **keywords)
        if not self._self_seen and (last := last_observations_in(result[-1])) is not None:
            self._self_seen = [_numbers_of(result[0]), _numbers_of(last)]
            inner = self._self_below and self._self_below._self_seen
            if inner and inner[0] != self._self_seen[0] and inner[1] == self._self_seen[1]:
                raise BadReturnError(
                    'a wrapper changes the observations, but not the last ones in info["final_obs"]. Change both.'
                )
        return result


def _numbers_of(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _numbers_of(each) for key, each in value.items()}
    if isinstance(value, _SEQUENCES) or getattr(value, "dtype", None) == np.dtype(object):
        return list(map(_numbers_of, value))
    return value if value is None or isinstance(value, str) else as_array(value).astype(float).tobytes()


def insert_proxies(
    layers: Layers, reader_for: Callable[[gymnasium.Space], ObservationReader | None]
) -> tuple[Any, Rewards | None]:
    """Returns the object to step, and a RewardTap if a wrapper may change the rewards."""
    chain = layers.all()
    for index, layer in enumerate(chain):
        above, stand_in = chain[index + 1 :], layer
        if not stock.is_stock(layer):
            reader = (
                reader_for(layer.observation_space)
                if stock.may_disguise_faults(above) and not layers.is_batch
                else None
            )
            stand_in = CheckedLayer(layer, reader)
        if above:
            above[0].env = stand_in
    if layers.is_batch and not all(map(stock.is_stock, chain[1:])):
        chain[1].env = below = _FirstEnd(chain[1].env)
        stand_in = _FirstEnd(stand_in, below)
    if layers.copies and all(each.may_change_rewards() for each in layers.copies):
        return stand_in, _TapsOfCopies([_tap_rewards(each) for each in layers.copies])
    return stand_in, _tap_rewards(layers) if layers.may_change_rewards() else None


def _tap_rewards(layers: Layers) -> RewardTap:
    # Under wrappers of the old gym, the environment itself lies deeper than our base.
    holder = layers.core if layers.innermost is not layers.core else layers.all()[1]
    while layers.innermost is not layers.core and holder.env is not layers.innermost:
        holder = holder.env
    holder.env = (_BatchRewardTap if layers.is_batch else RewardTap)(holder.env)
    return holder.env


def tap_observations(layers: Layers, layer: Any, outermost: Any) -> tuple[Any, _ObservationTap]:
    """Call it after `insert_proxies`, which gave `outermost`. Returns the object to step, and the tap."""
    for below, above in itertools.pairwise(layers.all()):
        if below is layer:
            above.env = _ObservationTap(above.env)
            return outermost, above.env
    tap = _ObservationTap(outermost)
    return tap, tap
