"""The mathematics of value learning, as pure functions. The first axis is the batch."""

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
