"""Convolves each distinct patch of a batch only once.

Equal patches give equal outputs, and most patches in a batch of game screens are repeats. So each layer keeps a table
of its distinct outputs, and a grid that says which row of the table belongs at each place. The result is that of the
dense layers, up to the order of sums. A look-up's gradient sums over the repeats, so the backward pass shrinks alike.

Patches are told apart by a hash of 64 bits, which two of one batch share by chance about once in 10¹⁰ batches.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from agents.networks.layers import Conv

# Whether patches repeat is judged from this many images, and above this share of distinct ones dense layers are faster.
_SAMPLE_IMAGES, _MAX_DISTINCT = 4, 0.35
_MAX_DISTINCT_WITH_LAYER_NORM = 0.85  # Each patch costs more, so fewer repeats are worth skipping.
# Tables grow in such steps, since oneDNN prepares a kernel for each new shape.
_ROW_STEP = 32


class _Grid(NamedTuple):
    """For each place of [images, height, width]: its row in `table`, and a hash of the pixels behind it."""

    table: tf.Tensor
    rows: tf.Tensor
    hashes: tf.Tensor


def convolve(
    images: tf.Tensor, layers: Sequence[Conv], scale: float, densely: Callable[[tf.Tensor], tf.Tensor]
) -> tf.Tensor:
    """Applies the layers, each with its activation, to `scale * images`. If few patches repeat, `densely` does that.

    The choice follows from the images and layers alone, so it is the same in a resumed run.
    """
    first = layers[0]
    # A patch of the first layer is a window of whole cells, which spares hashing each pixel several times.
    side = math.gcd(first.size, first.stride)
    size, stride = first.size // side, first.stride // side

    def with_tables() -> tf.Tensor:
        kernel = tf.transpose(tf.reshape(first.kernel * scale, [size, side, size, -1]), [0, 2, 1, 3])
        grid = _apply(_cells(_fitted(images, first, 0), side), size, stride, kernel, first)
        for layer in layers[1:]:
            grid = _apply(_padded(grid, layer), layer.size, layer.stride, layer.kernel, layer)
        return tf.gather(grid.table, grid.rows)

    sample = _window_hashes(_cells(_fitted(images[:_SAMPLE_IMAGES], first, 0), side).hashes, size, stride)
    distinct = tf.size(tf.unique(tf.reshape(sample, [-1])).y)
    max_share = _MAX_DISTINCT_WITH_LAYER_NORM if first.norm else _MAX_DISTINCT
    return tf.cond(distinct <= int(max_share * math.prod(sample.shape)), with_tables, lambda: densely(images))


def _apply(below: _Grid, size: int, stride: int, kernel: tf.Tensor, layer: Conv) -> _Grid:
    """One layer, as one matrix product over its distinct patches."""
    hashes = _window_hashes(below.hashes, size, stride)
    distinct, rows = tf.unique(tf.reshape(hashes, [-1]))
    count = tf.size(distinct)

    places = np.arange(math.prod(below.hashes.shape), dtype=np.int32).reshape(below.hashes.shape)
    corners = places[:, ::stride, ::stride][:, : hashes.shape[1], : hashes.shape[2]].ravel()
    examples = tf.maximum(0, tf.math.unsorted_segment_max(corners, rows, count + -count % _ROW_STEP))
    windows = tf.gather(tf.reshape(below.rows, [-1]), examples[:, None] + places[0, :size, :size].ravel())

    kernel = tf.reshape(kernel, [-1, layer.bias.shape[0]])
    patches = tf.cast(tf.reshape(tf.gather(below.table, windows), [-1, kernel.shape[0]]), tf.float32)
    table = layer.activate(tf.nn.bias_add(patches @ kernel, layer.bias))
    return _Grid(table, tf.reshape(rows, hashes.shape), hashes)


def _window_hashes(hashes: tf.Tensor, size: int, stride: int) -> tf.Tensor:
    """Sums each window's hashes under random odd weights, first down and then across, and hashes the sum."""
    weights = np.random.RandomState(0).randint(-(2**63), 2**63, (2, size), np.int64) | 1
    down, across = (side - size + 1 for side in hashes.shape[1:])
    hashes = tf.add_n([hashes[:, at : at + down : stride] * weight for at, weight in enumerate(weights[0])])
    hashes = tf.add_n([hashes[:, :, at : at + across : stride] * weight for at, weight in enumerate(weights[1])])
    return _hashed(tf.reshape(hashes, [-1, 1]), hashes.shape)


def _cells(images: tf.Tensor, side: int) -> _Grid:
    """Each square of `side` pixels is one row of the table."""
    count, height, width, channels = images.shape
    shape = (count, height // side, width // side)
    # A transpose would do, but for bytes it makes oneDNN log an error on some processors.
    order = np.arange(width, dtype=np.int32).reshape(side, -1).T
    squares = tf.gather(tf.reshape(images, [-1, width, side * channels]), order, axis=1)
    table = tf.reshape(squares, [-1, side * side * channels])
    return _Grid(table, tf.constant(np.arange(math.prod(shape), dtype=np.int32).reshape(shape)), _hashed(table, shape))


def _hashed(rows: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
    return tf.reshape(tf.bitcast(tf.fingerprint(rows), tf.int64), shape)


def _padded(grid: _Grid, layer: Conv) -> _Grid:
    """The padding is one more row of the table."""
    if layer.padding == "VALID":
        return grid
    rows = _fitted(grid.rows, layer, tf.shape(grid.table)[0])
    return _Grid(tf.pad(grid.table, [(0, 1), (0, 0)]), rows, _fitted(grid.hashes, layer, 0))


def _fitted(images: tf.Tensor, layer: Conv, filler: int | tf.Tensor) -> tf.Tensor:
    """Pads the height and width as the layer does, and cuts off what no patch reaches."""
    spans, pads = [], []
    for side in images.shape[1:3]:
        outputs = math.ceil((side if layer.padding == "SAME" else side - layer.size + 1) / layer.stride)
        spans.append((outputs - 1) * layer.stride + layer.size)
        missing = max(0, spans[-1] - side)
        pads.append((missing // 2, missing - missing // 2))
    if np.any(pads):
        images = tf.pad(images, [(0, 0), *pads, *[(0, 0)] * (len(images.shape) - 3)], constant_values=filler)
    return images if images.shape[1:3] == spans else images[:, : spans[0], : spans[1]]
