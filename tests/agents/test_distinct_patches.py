"""Convolving only the distinct patches gives the dense network's outputs and gradients."""

import numpy as np
import pytest
import tensorflow as tf

from agents.networks import distinct_patches
from agents.networks.torso import Torso
from runner import ArraySpec, compiled


def screens(rng, rows, shape):
    """A shared background with a few sprites, so that patches repeat and nearly repeat."""
    images = np.tile(rng.choice(np.array([0, 90], np.uint8), (1, shape[0], 1, shape[2])), (rows, 1, shape[1], 1))
    for image in images:
        image[tuple(rng.integers(side, size=2) for side in shape)] = rng.integers(256, size=2)
    return images


def outputs_and_gradients(torso, images, weights, skip_repeats):
    with tf.GradientTape() as tape:
        outputs = torso(images, skip_repeats=skip_repeats)
        loss = tf.reduce_sum(outputs * weights)
    return [outputs, *tape.gradient(loss, list(torso.variables.values()))]


def assert_as_dense(torso, images, rng):
    weights = rng.normal(size=(len(images), torso.width)).astype(np.float32)
    results = compiled(lambda x: [outputs_and_gradients(torso, x, weights, skip) for skip in (True, False)], xla=False)
    for ours, dense in zip(*results(images), strict=True):
        np.testing.assert_allclose(ours, dense, atol=2e-5 * np.abs(dense).max())


@pytest.mark.parametrize("seed", range(12))
def test_any_convolutions_and_padding_agree_with_the_dense_ones(seed, clean_gin, monkeypatch):
    monkeypatch.setattr(distinct_patches, "_MAX_DISTINCT", 1.0)
    rng = np.random.default_rng(seed)
    shape = (*map(int, rng.integers(30, 41, 2)), int(rng.integers(1, 4)))
    first = (3, *[(4, 2), (6, 4), (3, 1), (2, 3), (4, 4), (5, 2)][seed // 2])
    others = [(int(rng.integers(2, 6)), int(rng.integers(1, 4)), int(rng.integers(1, 3))) for _ in range(seed % 3)]
    torso = Torso(ArraySpec(shape, "uint8"), rng, (first, *others), ("VALID", "SAME")[seed % 2])
    assert_as_dense(torso, screens(rng, 330 if seed == 0 else 17, shape), rng)


@pytest.mark.parametrize(
    ("noisy_lines", "layer_norm", "is_dense"),
    [(0, False, False), (42, False, True), (42, True, False), (84, True, True)],
)
def test_the_frames_and_layers_alone_choose_the_way(noisy_lines, layer_norm, is_dense, clean_gin):
    rng = np.random.default_rng(0)
    images = screens(rng, 16, (84, 84, 4))
    images[:, :noisy_lines] = rng.integers(256, size=(16, noisy_lines, 84, 4))
    torso = Torso(ArraySpec((84, 84, 4), "uint8"), rng, layer_norm=layer_norm)
    assert_as_dense(torso, images, rng)
    marked = distinct_patches.convolve(tf.constant(images), torso._convolutions["observation"], 1, lambda _: -1.0)
    assert (np.min(marked) == -1) == is_dense


def test_windows_that_only_rearrange_their_cells_are_told_apart():
    patterns = (np.arange(2**16)[:, None] >> np.arange(16) & 1).astype(np.uint8).reshape(-1, 4, 4, 1)
    hashes = distinct_patches._window_hashes(distinct_patches._cells(tf.constant(patterns), 1).hashes, 4, 1)
    assert len(np.unique(hashes)) == 2**16
