"""From observations to a distribution over actions and a value."""

import math
from typing import NamedTuple

import gin
import numpy as np
import tensorflow as tf

from agents.acktr.distributions import Distribution, Factored, Gaussian, Softmax
from agents.acktr.lstm import LSTM
from agents.kfac.blocks import KnownBlock, Trace
from agents.networks.initializers import orthogonal
from agents.networks.layers import Dense, Layer, add_dense_layers, require_widths
from agents.networks.torso import Torso
from runner import ContinuousActions, DiscreteActions, EnvSpec, MultiDiscreteActions, nest, require

_ACTIVATIONS = {"tanh": tf.tanh, "relu": tf.nn.relu}
_MEMORIES = (None, "lstm", "layer_norm_lstm")
_HIDDEN_GAIN = math.sqrt(2)


class Outputs(NamedTuple):
    distribution: Distribution
    value: tf.Tensor
    carry: nest.Nest


class _Tower(Layer):
    """A torso, dense layers and an optional LSTM. `width` is that before the LSTM."""

    def __init__(
        self,
        observation: nest.Nest,
        rng: np.random.Generator,
        hidden: tuple[int, ...],
        activation: str,
        memory: str | None,
        memory_size: int,
    ) -> None:
        super().__init__()
        self.torso = Torso(observation, rng, init=orthogonal(_HIDDEN_GAIN))
        self.add_layer("torso", self.torso)
        widths = (self.torso.width, *hidden)
        self._dense = add_dense_layers(self, widths, rng, orthogonal(_HIDDEN_GAIN))
        self._activation = _ACTIVATIONS[activation]
        self.width, self.lstm = widths[-1], None
        if memory:
            self.lstm = LSTM(widths[-1], memory_size, rng, layer_norm=memory != "lstm")
            self.add_layer("lstm", self.lstm)

    def __call__(self, observation: nest.Nest, trace: Trace | None, skip_repeats: bool) -> tf.Tensor:
        """The features of each row, before the LSTM."""
        features = self.torso(observation, trace, skip_repeats=skip_repeats)
        for layer in self._dense:
            features = self._activation(layer(features, trace=trace))
        return features


@gin.configurable(module="agents", denylist=["spec", "rng"])
class ActorCritic(Layer):
    """Linear heads for the action and the value, on one tower or on a tower each.

    Args:
        hidden: The widths of the dense layers that follow the torso.
        memory: None, 'lstm' or 'layer_norm_lstm', after the dense layers.
        memory_bypass: Whether the heads get the LSTM's input too, beside its output.
    """

    def __init__(
        self,
        spec: EnvSpec,
        rng: np.random.Generator,
        hidden: tuple[int, ...] = (512,),
        activation: str = "relu",
        shared: bool = True,
        memory: str | None = None,
        memory_size: int = 256,
        memory_bypass: bool = False,
    ) -> None:
        super().__init__()
        require_widths("ActorCritic.hidden", hidden)
        require(activation in _ACTIVATIONS, f"ActorCritic.activation must be 'tanh' or 'relu', not {activation!r}.")
        require(memory in _MEMORIES, f"ActorCritic.memory must be None, 'lstm' or 'layer_norm_lstm', not {memory!r}.")
        require(memory_size > 0, f"ActorCritic.memory_size must be above 0, not {memory_size}.")
        self._towers = {
            name: _Tower(spec.observation, rng, hidden, activation, memory, memory_size)
            for name in (("shared",) if shared else ("actor", "critic"))
        }
        for name, tower in self._towers.items():
            self.add_layer(name, tower)
        self._has_bypass = memory_bypass
        width = tower.width * (memory_bypass or not memory) + memory_size * bool(memory)
        self.is_convolutional, self.is_recurrent = tower.torso.is_convolutional, memory is not None
        self.torso, self._actions = tower.torso, spec.actions

        is_discrete = not isinstance(spec.actions, ContinuousActions)
        (outputs,) = spec.mask.shape if is_discrete else spec.actions.shape
        # A small gain starts the policy near uniform.
        self._action_head = Dense(width, outputs, rng, init=orthogonal(0.01))
        self._value_head = Dense(width, 1, rng, init=orthogonal(1.0))
        self.add_layer("action", self._action_head)
        self.add_layer("value", self._value_head)
        self.per_action = ["action.kernel", "action.bias"] if isinstance(spec.actions, DiscreteActions) else []
        self._log_std = None
        if not is_discrete:
            self._log_std = self.add_variable("log_std", np.zeros(outputs))
            self.add_block(KnownBlock(self._log_std, Gaussian.LOG_STD_INFORMATION))

    def initial_carry(self, rows: int) -> nest.Nest:
        return {name: tower.lstm.initial_carry(rows) for name, tower in self._towers.items() if tower.lstm}

    def __call__(
        self,
        observation: nest.Nest,
        mask: tf.Tensor,
        carry: nest.Nest,
        first: tf.Tensor | None = None,
        trace: Trace | None = None,
        *,
        skip_repeats: bool = False,
    ) -> Outputs:
        """Runs one step for each row or, given `first` [time, streams], whole sequences whose rows are time-major."""
        features, next_carry = [], {}
        for name, tower in self._towers.items():
            features.append(tower(observation, trace, skip_repeats))
            if tower.lstm:
                recalled, next_carry[name] = tower.lstm(features[-1], carry[name], first, trace)
                features[-1] = tf.concat([features[-1], recalled], axis=1) if self._has_bypass else recalled
        outputs = self._action_head(features[0], trace=trace)
        return Outputs(self._distribution(outputs, mask), self._value_head(features[-1], trace=trace)[:, 0], next_carry)

    def _distribution(self, outputs: tf.Tensor, mask: tf.Tensor) -> Distribution:
        if isinstance(self._actions, MultiDiscreteActions):
            return Factored(outputs, mask, self._actions.counts)
        return Softmax(outputs, mask) if self._log_std is None else Gaussian(outputs, self._log_std)
