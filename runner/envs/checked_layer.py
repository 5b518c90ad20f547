"""Checks what passes from one layer of an environment to the next, through proxies around the user's objects."""

import copy
import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import wrapt

from runner.envs import stock
from runner.envs.layers import Layers
from runner.envs.observations import ObservationReader
from runner.envs.returns import describe, read_reward
from runner.envs.settings import Environment
from runner.system.errors import BadReturnError, UsageError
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
                    read_reward(result[1])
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

    def take_rewards(self) -> float | None:
        """The sum of the rewards since the last call, or None if the raw rewards are not finite numbers."""
        rewards, self._self_rewards = self._self_rewards, []
        try:
            total = sum((each if type(each) is float else float(np.asarray(each).item()) for each in rewards), 0.0)
        except (TypeError, ValueError):
            return None
        return total if math.isfinite(total) else None


class ObservationTap(_LayerProxy):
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


def tap_observations(layers: Layers, layer: Any, outermost: Any) -> tuple[Any, ObservationTap]:
    """Call it after `install`, which gave `outermost`. Returns the object to step, and the tap."""
    for below, above in itertools.pairwise([layers.base, *layers.wrappers.values()]):
        if below is layer:
            above.env = ObservationTap(above.env)
            return outermost, above.env
    tap = ObservationTap(outermost)
    return tap, tap


def install(layers: Layers, settings: Environment) -> tuple[Any, RewardTap | None]:
    """Inserts the proxies. Returns the object to step, and a RewardTap if a wrapper may change the rewards."""
    chain = [layers.base, *layers.wrappers.values()]
    for index, layer in enumerate(chain):
        above, stand_in = chain[index + 1 :], layer
        if not stock.is_stock(layer):
            stand_in = CheckedLayer(layer, _reader_for(layer, settings) if stock.may_disguise_faults(above) else None)
        if above:
            above[0].env = stand_in
    if not layers.may_change_rewards():
        return stand_in, None
    # Under wrappers of the old gym, the environment itself lies deeper than our base.
    holder = layers.core if layers.innermost is not layers.core else chain[1]
    while layers.innermost is not layers.core and holder.env is not layers.innermost:
        holder = holder.env
    holder.env = RewardTap(holder.env)
    return stand_in, holder.env


def _reader_for(layer: Any, settings: Environment) -> ObservationReader | None:
    try:
        # The wrappers may yet scale a large whole number down, so it is judged as under revision 2.
        lenient = dataclasses.replace(settings, revision=min(settings.revision, 2))
        return ObservationReader(layer.observation_space, lenient)
    except UsageError:  # The space is supported only after the wrappers have converted it.
        return None
