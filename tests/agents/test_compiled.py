"""`runner.compiled` is right for whatever it is given."""

import multiprocessing

import numpy as np
import pytest
import tensorflow as tf

from runner import compiled
from tests.support.harness import PATIENCE_SECONDS


@pytest.mark.parametrize("xla", [True, False])
def test_other_shapes_types_and_keys(xla):
    mean = compiled(lambda x: tf.reduce_sum(x) / x.shape[0], xla=xla)
    assert [mean(np.ones(size, dtype)) for size, dtype in ((2, "f4"), (8, "f4"), (8, "f8"), (2, "f4"))] == [1] * 4
    first = compiled(lambda named: named["b"] + 0, xla=xla)
    one, two = np.float32(1), np.float32(2)
    assert (first({"a": one, "b": two}), first({"b": one, "c": two})) == (2, 1)


def _on_a_missing_device():
    tf.config.set_soft_device_placement(False)

    def inside(x):
        with tf.device("/CPU:7"):
            return x + 1

    around = compiled(lambda x: x + 1)
    assert around(np.float32(1)) == 2
    with pytest.raises((tf.errors.OpError, RuntimeError), match="CPU:7"), tf.device("/CPU:7"):
        around(np.float32(1))
    with pytest.raises(tf.errors.OpError, match="CPU:7"):
        compiled(inside)(np.float32(1))


@pytest.mark.thorough
def test_a_device_around_the_call_or_inside_it_is_not_ignored():
    process = multiprocessing.get_context("forkserver").Process(target=_on_a_missing_device)
    process.start()
    process.join(PATIENCE_SECONDS)
    assert process.exitcode == 0
