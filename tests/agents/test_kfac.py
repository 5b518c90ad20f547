"""K-FAC against Fisher matrices that are built in full, from each row's own gradient."""

import numpy as np
import pytest
import tensorflow as tf

from agents.acktr.distributions import Gaussian
from agents.acktr.lstm import LSTM
from agents.kfac import blocks
from agents.kfac.blocks import KnownBlock, Weights
from agents.kfac.factors import Factor, solve
from agents.kfac.optimizer import KFAC
from agents.networks.layers import Conv, Dense, Layer
from runner.system.errors import DivergedError, UsageError

pytestmark = pytest.mark.usefixtures("clean_gin")
SEED = tf.constant([1, 2])
DAMPING = 0.03


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def kfac(layer, **settings):
    return KFAC(Weights(layer.variables, layer.blocks), **{"damping": DAMPING, "invert_every": 1} | settings)


def all_draws(inputs, readout):
    """Pairs each input with gradients whose second moment is exactly readout.T @ readout, as endless draws give."""
    count = len(readout)
    return np.repeat(inputs, count, axis=0), np.tile(readout * np.float32(np.sqrt(count)), (len(inputs), 1))


def flat(tensors):
    return np.concatenate([np.ravel(tensor) for tensor in tensors]).astype(np.float64)


def explicit_fishers(log_likelihood, declared):
    """For each block, the mean outer product of the rows' gradients."""
    with tf.GradientTape(persistent=True) as tape:
        rows = tf.unstack(log_likelihood(None))
    gradients = [tape.gradient(row, [block.variables for block in declared]) for row in rows]
    matrices = [np.array([flat(row[index]) for row in gradients]) for index in range(len(declared))]
    return [matrix.T @ matrix / len(rows) for matrix in matrices]


def averages(optimizer, block):
    return [factor.average.numpy() for factor in optimizer.factors[block]]


def assert_close(actual, expected, tolerance=1e-4):
    assert np.abs(expected).max() > 0
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def assert_matches(layer, optimizer, fishers, rng):
    """Both the factors and the preconditioned gradient."""
    optimizer.refresh()
    gradients = {name: normal(rng, *variable.shape) for name, variable in layer.variables.items()}
    natural = optimizer.precondition(gradients)
    name_of = {variable.ref(): name for name, variable in layer.variables.items()}
    for block, fisher in zip(layer.blocks, fishers, strict=True):
        assert_close(np.kron(*averages(optimizer, block)), fisher)
        names = [name_of[variable.ref()] for variable in block.variables]
        expected = np.linalg.solve(fisher + DAMPING * np.eye(len(fisher)), flat(gradients[name] for name in names))
        assert_close(flat(natural[name] for name in names), expected, 1e-3)


def assert_exact(layer, log_likelihood, rng):
    """For a case in which the Fisher matrix of each block truly is a Kronecker product."""
    optimizer = kfac(layer)
    optimizer.observe(log_likelihood, SEED)
    assert_matches(layer, optimizer, explicit_fishers(log_likelihood, layer.blocks), rng)


def linear_model(layer, inputs, readout):
    inputs, draws = all_draws(inputs, readout)
    return lambda trace: tf.reduce_sum(tf.reshape(layer(inputs, trace=trace), draws.shape) * draws, axis=1)


def test_dense_block(rng):
    layer = Dense(4, 3, rng)
    assert_exact(layer, linear_model(layer, normal(rng, 6, 4) + 1, normal(rng, 3, 3)), rng)


@pytest.mark.parametrize(("padding", "places"), [("VALID", 2 * 2), ("SAME", 3 * 3)])
def test_convolutional_block(rng, padding, places):
    layer = Conv(2, 2, size=3, stride=2, padding=padding, rng=rng)
    # Each position has its own, equal readout, which makes them uncorrelated as the block assumes.
    readout = np.kron(np.eye(places, dtype=np.float32), normal(rng, 2, 2))
    assert_exact(layer, linear_model(layer, normal(rng, 4, 5, 6, 2) + 1, readout), rng)


def test_sampled_patches_estimate_the_factor_of_all_patches(rng, monkeypatch):
    block = Conv(2, 3, size=2, stride=1, padding="VALID", rng=rng).blocks[0]
    # Brighter towards the last image, row and column, so that a lopsided sample would show.
    images = normal(rng, 40, 12, 12, 2) + np.indices((40, 12, 12, 2), np.float32).sum(axis=0) / 10
    gradients = normal(rng, 40, 11, 11, 3)
    sampled = block.factors(images, gradients, SEED)[0]
    monkeypatch.setattr(blocks, "MAX_PATCHES", 10**6)
    whole = block.factors(images, gradients, SEED)[0]
    assert not np.array_equal(sampled, whole)
    assert_close(sampled, whole, 0.03)


def random_lstm(rng, layer_norm):
    lstm = LSTM(2, 3, rng, layer_norm=layer_norm)
    for variable in lstm.variables.values():
        variable.assign_add(0.3 * normal(rng, *variable.shape))
    return lstm


@pytest.mark.parametrize("layer_norm", [False, True])
def test_lstm_blocks_on_one_step(rng, layer_norm):
    lstm = random_lstm(rng, layer_norm)
    inputs, draws = all_draws(normal(rng, 1, 2), normal(rng, 3, 3))
    carry = {name: np.repeat(normal(rng, 1, 3), 3, axis=0) for name in ("hidden", "cell")}
    first = np.zeros((1, 3), bool)
    assert_exact(lstm, lambda trace: tf.reduce_sum(lstm(tf.constant(inputs), carry, first, trace)[0] * draws, 1), rng)


def textbook_lstm(weights, x, hidden, cell):
    """One step of one stream. Returns the two products too."""

    def norm(z, gain):
        return (z - tf.reduce_mean(z)) / tf.sqrt(tf.math.reduce_variance(z) + 1e-5) * weights[gain]

    products = [x @ weights["input_kernel"], hidden @ weights["recurrent_kernel"]]
    is_plain = "cell_gain" not in weights
    gates = sum(products) if is_plain else norm(products[0], "input_gain") + norm(products[1], "recurrent_gain")
    i, f, o, candidate = tf.split(gates + weights["bias"], 4, axis=1)
    cell = tf.sigmoid(f) * cell + tf.sigmoid(i) * tf.tanh(candidate)
    return (
        tf.sigmoid(o) * tf.tanh(cell if is_plain else norm(cell, "cell_gain") + weights["cell_shift"]),
        cell,
        products,
    )


@pytest.mark.parametrize("layer_norm", [False, True])
def test_lstm_blocks_through_time(rng, layer_norm):
    lstm = random_lstm(rng, layer_norm)
    first = np.array([[0, 1], [0, 0], [1, 0], [0, 0]], bool)
    inputs, draws = normal(rng, 4, 2, 2), normal(rng, 4, 2, 3)
    carry = {name: normal(rng, 2, 3) for name in ("hidden", "cell")}
    optimizer = kfac(lstm)

    def log_likelihood(trace):
        return tf.reduce_sum(lstm(tf.reshape(inputs, [8, 2]), carry, first, trace)[0] * draws.reshape(8, 3), axis=1)

    optimizer.observe(log_likelihood, SEED)

    # A copy of the weights for each row gives that row's share of the gradient, later steps included.
    copies, products, seen, total = [], [], [], 0
    with tf.GradientTape() as tape:
        for stream in range(2):
            hidden, cell = (tf.constant(carry[name][stream : stream + 1]) for name in ("hidden", "cell"))
            for time in range(4):
                if first[time, stream]:
                    hidden = cell = tf.zeros([1, 3])
                copies.append({name: tf.identity(variable) for name, variable in lstm.variables.items()})
                seen.append([inputs[time, stream], hidden.numpy()[0]])
                hidden, cell, both = textbook_lstm(copies[-1], inputs[time, stream][None], hidden, cell)
                products.append(both)
                total += tf.reduce_sum(hidden * draws[time, stream])
    by_weight, by_product = tape.gradient(total, [copies, products])
    assert_close(tf.reduce_sum(log_likelihood(None)), total)

    def moment(rows):
        return np.mean([np.outer(row, row) for row in rows], axis=0)

    fishers = []
    for name in (name for name in lstm.variables if layer_norm or name != "bias"):
        if name.endswith("kernel"):
            side = int(name == "recurrent_kernel")
            one = [1] if side == 0 and not layer_norm else []
            factors = moment([*row[side], *one] for row in seen), moment(row[side] for row in by_product)
            fishers.append(np.kron(*factors))
        else:
            fishers.append(moment(row[name] for row in by_weight))
    assert_matches(lstm, optimizer, fishers, rng)


def test_log_std_block(rng):
    layer = Layer()
    log_std = layer.add_variable("log_std", np.array([-1.0, 0.5]))
    layer.add_block(KnownBlock(log_std, Gaussian.LOG_STD_INFORMATION))
    # Gauss-Hermite quadrature with the weights 1/6, 4/6 and 1/6, which is exact for these fourth moments.
    nodes = np.sqrt(3) * np.array([-1, 0, 0, 0, 0, 1])
    actions = (np.array([(a, b) for a in nodes for b in nodes]) * np.exp(log_std)).astype(np.float32)
    assert_exact(layer, lambda trace: Gaussian(tf.zeros([36, 2]), log_std).log_probability(actions), rng)


def test_factors_are_a_plain_mean_and_then_a_running_average(rng):
    layer = Dense(1, 1, rng)
    optimizer = kfac(layer, statistics_decay=0.75)
    squares = []
    for size in (1, 2, 3, 4, 5):
        optimizer.observe(linear_model(layer, np.float32([[size]]), np.float32([[1]])), SEED)
        squares.append(averages(optimizer, layer.blocks[0])[0][0, 0])
    assert squares == pytest.approx([1, 5 / 2, 14 / 3, 30 / 4, 0.75 * 30 / 4 + 0.25 * 25])


def test_decompositions_follow_their_schedule(rng):
    layer = Dense(1, 1, rng)
    optimizer = kfac(layer, invert_every=6)
    values = optimizer.factors[layer.blocks[0]][0].values
    changed = []
    for update in range(1, 20):
        before = values.numpy()
        optimizer.observe(linear_model(layer, np.float32([[update]]), np.float32([[1]])), SEED)
        optimizer.refresh()
        changed += [update] * (not np.array_equal(before, values))
    assert changed == [1, 2, 4, 6, 12, 18]


@pytest.mark.parametrize("ranks", [(4, 20), (20, 4), (4, 4)])
def test_truncated_factors_keep_the_leading_directions_and_level_the_rest(rng, ranks):
    factors, expected = [], []
    for size, rank in zip((14, 11), ranks, strict=True):
        basis = np.linalg.qr(rng.standard_normal((size, size)))[0]
        values = np.array([30, 20, 10, 5, *np.linspace(0.3, 0, size - 4)])
        factors.append(Factor(size, rank))
        factors[-1].average.assign(basis * values @ basis.T)
        for _ in range(4):
            factors[-1].decompose()
        if rank == 4:
            assert factors[-1].vectors.shape == (size, 4)
            values[4:] = 0.15
        expected.append(basis * values @ basis.T)
    gradient = normal(rng, 14, 11)
    exact = np.linalg.solve(np.kron(*expected) + DAMPING * np.eye(14 * 11), gradient.ravel())
    assert_close(flat([solve(*factors, gradient, DAMPING)]), exact, 1e-3)


@pytest.mark.parametrize("rank", [2, 320])
@pytest.mark.parametrize("scale", [0, 1, 1e4])
def test_singular_factors_are_damped(rng, rank, scale):
    layer = Dense(12, 8, rng)
    optimizer = kfac(layer, rank=rank)
    optimizer.observe(linear_model(layer, scale * normal(rng, 1, 12), scale * normal(rng, 1, 8)), SEED)
    optimizer.refresh()
    gradients = {name: normal(rng, *variable.shape) for name, variable in layer.variables.items()}
    natural, plain = flat(optimizer.precondition(gradients).values()), flat(gradients.values())
    assert all(min(factor.values) >= 0 for factor in optimizer.factors[layer.blocks[0]])
    assert natural @ plain > 0
    assert np.linalg.norm(natural) <= 1.001 * np.linalg.norm(plain) / DAMPING


def test_factors_that_are_not_finite_end_the_run(rng):
    layer = Dense(2, 2, rng)
    optimizer = kfac(layer)
    optimizer.observe(linear_model(layer, np.float32([[np.nan, 1]]), normal(rng, 2, 2)), SEED)
    with pytest.raises(DivergedError, match="the curvature"):
        optimizer.refresh()


@pytest.mark.parametrize(("size", "is_cut"), [(0.0, False), (1e-3, False), (10.0, True)])
def test_steps_are_natural_gradients_cut_to_the_trust_region_with_momentum(rng, size, is_cut):
    layer = Dense(3, 2, rng)
    model = linear_model(layer, normal(rng, 8, 3), normal(rng, 2, 2))
    optimizer = kfac(layer, max_kl=0.01, momentum=0.75)
    optimizer.observe(model, SEED)
    optimizer.refresh()
    damped = explicit_fishers(model, layer.blocks)[0] + DAMPING * np.eye(8)

    velocity = np.zeros(8)
    for _ in range(3):
        gradients = {name: size * normal(rng, *variable.shape) for name, variable in layer.variables.items()}
        step = 0.5 * np.linalg.solve(damped, flat(gradients.values()))
        kl = 0.5 * step @ damped @ step
        assert (kl > 0.01) == is_cut
        velocity = 0.75 * velocity + 0.25 * step * (np.sqrt(0.01 / kl) if is_cut else 1)
        before = flat(layer.variables.values())
        optimizer.apply(gradients, tf.constant(0.5))
        np.testing.assert_allclose(before - flat(layer.variables.values()), velocity, rtol=1e-3, atol=2e-7)


def test_backtracking_shortens_the_step_and_the_velocity_alike(rng):
    layer = Dense(3, 2, rng)
    optimizer = kfac(layer, max_kl=0.01)
    start = flat(layer.variables.values())
    optimizer.apply({name: normal(rng, *each.shape) for name, each in layer.variables.items()}, tf.constant(0.5))
    whole = start - flat(layer.variables.values())

    def measure_kl():
        return np.sum((start - flat(layer.variables.values())) ** 2) / np.sum(whole**2)

    assert optimizer.check_step(measure_kl, 0.5) == pytest.approx(0.0081, rel=0.01)
    assert_close(start - flat(layer.variables.values()), 0.09 * whole, 1e-3)
    assert_close(flat(optimizer.variables[f"velocity.{name}"] for name in layer.variables), 0.09 * whole / 0.5, 1e-3)


def test_a_variable_without_a_block_is_named(rng):
    network = Layer()
    network.add_layer("noisy", Dense(2, 2, rng, noise_scale=0.1))
    with pytest.raises(UsageError, match=r"no blocks for the variable noisy\.kernel_sigma"):
        kfac(network)


def test_a_variable_with_two_blocks_is_named(rng):
    layer = Dense(2, 2, rng)
    layer.add_block(KnownBlock(layer.bias, 1.0))
    with pytest.raises(UsageError, match="2 blocks for the variable bias"):
        kfac(layer)


def test_a_block_that_is_never_recorded_is_named(rng):
    layer = Dense(2, 2, rng)
    with pytest.raises(UsageError, match="no statistics for kernel"):
        kfac(layer).observe(lambda trace: layer(normal(rng, 1, 2)), SEED)


def test_a_factor_too_large_for_memory_is_named(rng, monkeypatch):
    monkeypatch.setattr("agents.kfac.optimizer.memory_bytes", lambda: 16 * 10**9)
    network = Layer()
    network.add_layer("narrow", Dense(2, 2, rng))
    network.add_layer("wide", Dense(400_000, 1, rng))
    with pytest.raises(UsageError, match=r"16\.0 GB.*input factor of wide\.kernel, 400,001 by 400,001"):
        kfac(network)


def test_an_agent_without_blocks_is_told_what_to_use(rng):
    with pytest.raises(UsageError, match="Use Adam or RMSProp"):
        KFAC(Dense(2, 2, rng).variables)


@pytest.mark.parametrize(
    ("name", "value"),
    [("damping", 0), ("max_kl", -1), ("momentum", 1), ("statistics_decay", 1), ("invert_every", 0), ("rank", 0)],
)
def test_bad_settings_are_named(rng, name, value):
    with pytest.raises(UsageError, match=f"KFAC.{name} must be"):
        kfac(Dense(2, 2, rng), **{name: value})
