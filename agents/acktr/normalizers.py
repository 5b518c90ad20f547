"""Running normalization of observations and rewards.

The statistics change only between rollouts, so an update sees the same values as the policy did when it acted.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from agents.networks.layers import Layer
from runner import State, nest

_CLIP = 10.0
_EPSILON = 1e-8


def _pooled(count: Any, mean: Any, variance: Any, new_count: int, new_mean: Any, new_variance: Any) -> tuple:
    """The count, mean and variance of two samples together, as arrays or as tensors."""
    share = new_count / (count + new_count)
    shift = new_mean - mean
    pooled_variance = variance + share * (new_variance - variance + (1 - share) * shift * shift)
    return count + new_count, mean + share * shift, pooled_variance


class ObservationNormalizer(Layer):
    """Standardizes each element of the float leaves. Images, categories and bits pass as they are."""

    def __init__(self, observation: nest.Nest, *, enabled: bool) -> None:
        super().__init__()
        self._moments = {
            name: (
                self.add_variable(f"{name}.count", np.zeros(())),
                self.add_variable(f"{name}.mean", np.zeros(spec.shape)),
                self.add_variable(f"{name}.variance", np.ones(spec.shape)),
            )
            for name, spec in nest.leaves(observation, "observation").items()
            if enabled and spec.dtype == "float32"
        }

    def __call__(self, observation: nest.Nest) -> nest.Nest:
        leaves = nest.leaves(observation, "observation")
        for name, (_, mean, variance) in self._moments.items():
            leaves[name] = tf.clip_by_value((leaves[name] - mean) / tf.sqrt(variance + _EPSILON), -_CLIP, _CLIP)
        return nest.from_leaves(observation, leaves, "observation")

    def update(self, observation: nest.Nest) -> None:
        """Adds a batch, [time, streams, ...], to the running statistics."""
        leaves = nest.leaves(observation, "observation")
        for name, moments in self._moments.items():
            time, streams = leaves[name].shape[:2]
            pooled = _pooled(*moments, time * streams, *tf.nn.moments(leaves[name], [0, 1]))
            for variable, value in zip(moments, pooled, strict=True):
                variable.assign(value)


class RewardScaler:
    """Divides rewards by the standard deviation of their running discounted sum."""

    def __init__(self, streams: int, gamma: float) -> None:
        self._gamma = gamma
        self._sums = np.zeros(streams)
        self._moments = np.array([0.0, 0.0, 1.0])

    def __call__(self, reward: np.ndarray, ended: np.ndarray, acted: np.ndarray) -> np.ndarray:
        """Adds a rollout's rewards, [time, streams], to the running statistics, and returns them scaled."""
        sums = np.empty(reward.shape)
        for time in range(len(reward)):
            sums[time] = self._gamma * self._sums + reward[time]
            self._sums = np.where(ended[time], 0.0, sums[time])
        (count, mean, variance), sums = self._moments, sums[acted]
        self._moments = np.array(_pooled(count, mean, variance, sums.size, sums.mean(), sums.var()))
        return np.clip(reward / np.sqrt(self._moments[2] + _EPSILON), -_CLIP, _CLIP).astype(np.float32)

    def get_state(self) -> State:
        return {"sums": self._sums, "moments": self._moments}

    def set_state(self, state: State) -> None:
        self._sums, self._moments = state["sums"], state["moments"]
