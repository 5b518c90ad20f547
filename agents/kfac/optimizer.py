"""The K-FAC optimizer, with the trust region of Wu et al. (2017)."""

import dataclasses
import math
from collections.abc import Callable, Mapping

import gin
import numpy as np
import tensorflow as tf

from agents.kfac.blocks import Block, KnownBlock, Trace, Weights
from agents.kfac.factors import Factor, solve
from agents.optimizers import Optimizer
from runner import DivergedError, compiled, format_bytes, memory_bytes, require, require_positive

# A shortened step aims a little inside the trust region, so that one try is nearly always enough.
_BACKTRACK_MARGIN = 0.9
_MAX_BACKTRACKS = 8


@gin.configurable(module="agents", denylist=["weights"])
@dataclasses.dataclass(eq=False)
class KFAC(Optimizer):
    """For each update, call `observe`, `refresh`, `apply` and `check_step`. The first and third can be compiled.

    Attributes:
        max_kl: A step is shortened until the KL divergence that the damped blocks predict is at most this.
        backtrack: Whether to shorten it further until the measured divergence is at most `max_kl` too. The blocks lag
            behind the policy and ignore correlations between layers, so they can predict far too little.
        damping: Added to each eigenvalue of each block.
        statistics_decay: The decay of the factors' running averages at each update.
        statistics_rows: How many rows of a batch the caller should pass to `observe`.
        invert_every: The number of updates between decompositions. At the start, they also come at updates 1, 2, 4...
        rank: See `Factor`.
    """

    learning_rate: float = 0.25
    max_kl: float = 5e-4
    backtrack: bool = True
    damping: float = 0.01
    momentum: float = 0.9
    statistics_decay: float = 0.99
    statistics_rows: int = 128
    invert_every: int = 10
    rank: int = 320

    slot_names = ("velocity",)

    def __post_init__(self) -> None:
        require_positive(self, "max_kl", "damping", "statistics_rows", "invert_every", "rank")
        for name in ("momentum", "statistics_decay"):
            value = getattr(self, name)
            require(0 <= value < 1, f"KFAC.{name} must be at least 0 and below 1, not {value}.")
        self._names = self._name_blocks()
        self._check_memory()
        super().__post_init__()
        self._batches = self.variables["batches"] = tf.Variable(0, dtype=tf.int64)
        self.factors = {block: tuple(Factor(size, self.rank) for size in block.shape) for block in self._names}
        for block, pair in self.factors.items():
            for side, factor in zip(("inputs", "outputs"), pair, strict=True):
                prefix = f"factors.{self._names[block][0]}.{side}"
                self.variables |= {f"{prefix}.{name}": variable for name, variable in factor.variables.items()}
        # XLA would take longer to compile these few large ops, and run them no faster.
        self._decompose_all = compiled(self._decompose_each, xla=False)
        self._shorten = compiled(self._shorten_step, xla=False)
        self._total_trace = compiled(
            lambda: tf.add_n([tf.linalg.trace(each.average) for pair in self.factors.values() for each in pair]),
            xla=False,
        )

    def observe(self, log_likelihood: Callable[[Trace], tf.Tensor], seed: tf.Tensor) -> None:
        """Adds a batch to the factors.

        Args:
            log_likelihood: Runs the model under the trace, and returns each row's log-likelihood of targets
                that it draws from the model itself. The data's own targets would give the empirical Fisher.
        """
        with tf.GradientTape() as tape:
            trace = Trace(tape)
            total = tf.reduce_sum(log_likelihood(trace))
        traced = trace.backpropagate(total)
        # A plain mean at first, so that the initial value leaves no bias.
        weight = tf.maximum(1 - self.statistics_decay, 1 / tf.cast(self._batches.assign_add(1), tf.float32))
        for index, (block, pair) in enumerate(self.factors.items()):
            require(
                block in traced or isinstance(block, KnownBlock),
                f"KFAC has no statistics for {self._names[block][0]}: its layer must call Trace.record.",
            )
            inputs, gradients = traced.get(block, (None, None))
            estimates = block.factors(inputs, gradients, seed + tf.constant([0, index]))
            for factor, estimate in zip(pair, estimates, strict=True):
                factor.blend(estimate, weight)

    def refresh(self) -> None:
        """Decomposes the factors if that is due."""
        batches = int(self._batches.numpy())
        if batches % self.invert_every == 0 or (batches < self.invert_every and batches.bit_count() == 1):
            if not self._total_trace() < math.inf:
                raise DivergedError("the curvature")
            self._decompose_all()

    def precondition(self, gradients: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """The natural gradient: `gradients` times the inverse of the damped blocks."""
        natural: dict[str, tf.Tensor] = {}
        for block, (inputs, outputs) in self.factors.items():
            names = self._names[block]
            solved = solve(inputs, outputs, block.join([gradients[name] for name in names]), self.damping)
            natural.update(zip(names, block.split(solved), strict=True))
        return natural

    def check_step(self, measure_kl: Callable[[], float], learning_rate: float) -> float:
        """Shortens the last step if it left the trust region, and returns its final KL divergence."""
        kl = measure_kl()
        for _ in range(_MAX_BACKTRACKS):
            if not (self.backtrack and kl > self.max_kl):
                break
            self._shorten(np.float32(_BACKTRACK_MARGIN * math.sqrt(self.max_kl / kl)), np.float32(learning_rate))
            kl = measure_kl()
        return kl

    def _shorten_step(self, fraction: tf.Tensor, rate: tf.Tensor) -> None:
        for name, weight in self.weights.items():
            velocity = self.variables[f"velocity.{name}"]
            weight.assign_add(rate * (1 - fraction) * velocity)
            velocity.assign(fraction * velocity)

    def _directions(self, gradients: Mapping[str, tf.Tensor], rate: tf.Tensor) -> Mapping[str, tf.Tensor]:
        natural = self.precondition(gradients)
        predicted_kl = 0.5 * rate**2 * tf.add_n([tf.reduce_sum(natural[name] * gradients[name]) for name in natural])
        scale = tf.sqrt(self.max_kl / tf.maximum(predicted_kl, self.max_kl))
        # The velocity is then an average of steps within the trust region, and so lies within it too.
        return {name: direction * (scale * (1 - self.momentum)) for name, direction in natural.items()}

    def _update(
        self,
        weight: tf.Tensor,
        slots: list[tf.Tensor],
        gradient: tf.Tensor,
        rate: tf.Tensor,
        updates: tf.Tensor,
    ) -> None:
        tf.raw_ops.ResourceApplyMomentum(var=weight, accum=slots[0], lr=rate, grad=gradient, momentum=self.momentum)

    def _decompose_each(self) -> None:
        for pair in self.factors.values():
            for factor in pair:
                factor.decompose()

    def _name_blocks(self) -> dict[Block, list[str]]:
        """The names of each block's variables."""
        blocks = self.weights.blocks if isinstance(self.weights, Weights) else []
        require(blocks, "KFAC needs an agent whose layers declare their blocks, as ACKTR's do. Use Adam or RMSProp.")
        names = {variable.ref(): name for name, variable in self.weights.items()}
        covered = [variable.ref() for block in blocks for variable in block.variables]
        require(names.keys() >= set(covered), "KFAC was given a block for a variable that it does not train.")
        for variable, name in names.items():
            require(
                covered.count(variable) == 1,
                f"KFAC has {covered.count(variable) or 'no'} blocks for the variable {name}. "
                "Its layer must declare exactly one.",
            )
        return {block: [names[variable.ref()] for variable in block.variables] for block in blocks}

    def _check_memory(self) -> None:
        needed = sum(Factor.bytes_needed(size, self.rank) for block in self._names for size in block.shape)
        memory = memory_bytes()
        widest = max(self._names, key=lambda block: max(block.shape))
        size = max(widest.shape)
        require(
            needed <= memory,
            f"KFAC needs about {format_bytes(needed)} for its factors, but this process may use "
            f"{format_bytes(memory)}. The largest is the {'input' if size == widest.shape[0] else 'output'} factor "
            f"of {self._names[widest][0]}, {size:,} by {size:,}. Make that layer or the one before it narrower, "
            "for images by a smaller screen or more Torso.convolutions.",
        )
