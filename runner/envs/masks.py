"""Finds the layer of an environment that tells its legal actions, where it does not do so in `info`."""

import itertools
from typing import Any, NamedTuple

from gymnasium import spaces

from runner.envs.layers import Layers

KEY, METHOD = "action_mask", "action_masks"
IN_INFO, BY_METHOD, IN_OBSERVATION = f'info["{KEY}"]', "action_masks()", f'observation["{KEY}"]'


class MaskSource(NamedTuple):
    """`form` is BY_METHOD or IN_OBSERVATION."""

    form: str
    layer: Any


def find_mask(layers: Layers) -> MaskSource | None:
    """The outermost one. Beneath a wrapper that changes the action space, a mask would speak of other actions."""
    chain = [*reversed(layers.wrappers.values()), layers.base]
    actions = chain[0].action_space
    if isinstance(actions, spaces.Box):
        return None
    chain = list(itertools.takewhile(lambda layer: layer.action_space == actions, chain))
    for layer in chain:
        owner = layers.core if layer is layers.base else layer
        if isinstance(getattr(type(owner), METHOD, None), property) or callable(getattr(owner, METHOD, None)):
            return MaskSource(BY_METHOD, owner)
    showing = [each for each in chain if _mask_space(each) is not None]
    # A wrapper that stacks observations stacks their masks too.
    unstacked = [each for each in showing if _mask_space(each).shape == _mask_space(showing[-1]).shape]
    return MaskSource(IN_OBSERVATION, unstacked[0]) if unstacked else None


def _mask_space(layer: Any) -> Any:
    return layer.observation_space.get(KEY) if isinstance(layer.observation_space, spaces.Dict) else None
