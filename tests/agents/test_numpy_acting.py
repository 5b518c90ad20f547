"""Acting in NumPy gives what TensorFlow gives."""

import numpy as np
import pytest
import tensorflow as tf

from agents.dqn import numpy_acting
from agents.dqn.heads import Categorical, Scalar
from agents.dqn.network import QNetwork
from agents.dqn.numpy_acting import NumpyFunction
from agents.dqn.policy import QPolicy
from runner import ArraySpec
from runner.system import nest

SEED = np.int32([1, 2])
IMAGE = ArraySpec((23, 20, 2), "uint8")
NESTED = {"screen": IMAGE, "place": ArraySpec((2,), "int32", categories=5), "speed": ArraySpec((3,), "float32")}


@pytest.fixture
def no_fallback(monkeypatch):
    monkeypatch.setattr(numpy_acting, "compiled", lambda _: pytest.fail("It fell back to TensorFlow."))


def network_and_rows(observation, head, rows, **options):
    rng = np.random.default_rng(0)
    network = QNetwork(observation, 4, head.outputs_per_action, rng, hidden=(8,), **options)
    draw = lambda spec: rng.integers(spec.categories or 255, size=(rows, *spec.shape)).astype(spec.dtype)  # noqa: E731
    return network, nest.map_leaves(draw, observation)


@pytest.mark.parametrize("padding", ["VALID", "SAME"])
@pytest.mark.parametrize("head", [Scalar(), Categorical(5)], ids=["scalar", "categorical"])
@pytest.mark.parametrize(("observation", "rows"), [(IMAGE, 1), (IMAGE, 33), (NESTED, 3)], ids=["one", "many", "nested"])
def test_q_values_and_actions_are_tensorflows(no_fallback, clean_gin, observation, rows, head, padding):
    clean_gin.parse_config([f"Torso.padding={padding!r}", "Torso.convolutions=((3,8,4),(2,3,2))"])
    network, seen = network_and_rows(observation, head, rows, dueling=True, noisy=False)
    values = NumpyFunction(lambda seen: head.q_values(network(seen)))(seen)
    np.testing.assert_allclose(values, head.q_values(network(seen)), rtol=1e-4, atol=1e-5)

    mask = values < values.max(axis=1, keepdims=True)
    actions = NumpyFunction(QPolicy(network, head, 0).noisy_greedy)(seen, mask, SEED)
    assert actions.tolist() == values.argsort(axis=1)[:, -2].tolist()


def test_noise_follows_the_seed_and_spreads_like_tensorflows(no_fallback):
    network, seen = network_and_rows(ArraySpec((3,), "float32"), Scalar(), 1, dueling=True, noisy=True)
    ours, theirs = NumpyFunction(network), tf.function(network.__call__)
    assert np.array_equal(ours(seen, SEED), ours(seen, SEED))
    draws = [np.array([each(seen, SEED + 2 * index) for index in range(1000)]) for each in (ours, theirs)]
    np.testing.assert_allclose(draws[0].std(axis=0), draws[1].std(axis=0), rtol=0.15)


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_a_large_layer_may_skip_the_zeros_of_its_input(no_fallback, share):
    rng = np.random.default_rng(0)
    kernel = tf.Variable(rng.standard_normal((1000, 500), np.float32))
    row = rng.standard_normal((1, 1000), np.float32) * (rng.random(1000) < share)
    np.testing.assert_allclose(NumpyFunction(lambda x: x @ kernel)(row), row @ kernel.numpy(), atol=1e-3)


def test_variables_are_kept_until_forgotten(no_fallback):
    weight, x = tf.Variable(2.0), np.float32([1])
    function = NumpyFunction(lambda x: x * weight)
    assert function(x) == 2
    weight.assign_add(1.0)
    assert function(x) == 2
    function.forget_variables()
    assert function(x) == 3


@pytest.mark.parametrize("function", [tf.cumsum, lambda x: x[::-1]], ids=["other op", "other attribute"])
def test_what_numpy_lacks_runs_in_tensorflow(function):
    x = np.float32([1, 2, 3])
    assert NumpyFunction(function)(x).tolist() == function(tf.constant(x)).numpy().tolist()
