"""The mathematics of value learning, as pure functions. The first axis is the batch."""

from collections.abc import Callable

import tensorflow as tf


def best_legal(scores: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """The legal action with the highest score. Any action if none is legal, as after a game's end."""
    return tf.argmax(tf.where(mask, scores, tf.float32.min), axis=1, output_type=tf.int32)


def of_action(outputs: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
    """Picks [batch, n] out of [batch, actions, n]. Unlike a gather's, its gradient is deterministic on GPUs."""
    return tf.reduce_sum(outputs * tf.one_hot(action, outputs.shape[1])[:, :, None], axis=1)


def huber(error: tf.Tensor) -> tf.Tensor:
    """Quadratic within ±1, linear beyond."""
    size = tf.abs(error)
    return tf.where(size <= 1, 0.5 * tf.square(error), size - 0.5)


def project(atoms: tf.Tensor, probabilities: tf.Tensor, support: tf.Tensor) -> tf.Tensor:
    """Moves the mass at `atoms` [batch, n] onto the evenly spaced `support` [n] (Bellemare et al., 2017).

    Each atom is shared between its two neighbours by a triangular kernel. Unlike the usual floor and ceiling,
    that keeps the mass of an atom which lands exactly on the support.
    """
    spacing = (support[-1] - support[0]) / (support.shape[0] - 1)
    clipped = tf.clip_by_value(atoms, support[0], support[-1])
    shares = tf.nn.relu(1 - tf.abs(clipped[:, None, :] - support[None, :, None]) / spacing)
    return tf.reduce_sum(shares * probabilities[:, None, :], axis=2)


def cross_entropy(target: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    return -tf.reduce_sum(tf.stop_gradient(target) * tf.nn.log_softmax(logits), axis=1)


def quantile_huber(quantiles: tf.Tensor, samples: tf.Tensor) -> tf.Tensor:
    """The loss of Dabney et al. (2018): summed over `quantiles` [batch, n], and averaged over `samples` [batch, m].

    The quantiles are those at the midpoints of n equal shares. Only they get a gradient.
    """
    levels = (tf.range(quantiles.shape[1], dtype=tf.float32)[:, None] + 0.5) / quantiles.shape[1]

    # The forward pass yields the slopes anyway, which spares a backward pass over all pairs.
    @tf.custom_gradient
    def loss(quantiles: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        errors = tf.stop_gradient(samples)[:, None, :] - quantiles[:, :, None]
        clipped = tf.clip_by_value(errors, -1, 1)
        slopes = levels * clipped + (1 - 2 * levels) * tf.minimum(clipped, 0)
        gradient = -tf.reduce_mean(slopes, axis=2)
        value = tf.reduce_sum(slopes * (errors - 0.5 * clipped), axis=[1, 2]) / samples.shape[1]
        return value, lambda upstream: upstream[:, None] * gradient

    return loss(quantiles)
