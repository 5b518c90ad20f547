"""The learning mathematics, against small references written with loops in NumPy."""

import math
import operator

import numpy as np
import pytest
import tensorflow as tf

from agents import losses
from agents.dqn.heads import Categorical, Scalar
from agents.dqn.learner import QLearner
from agents.dqn.network import QNetwork
from agents.dqn.policy import QPolicy
from agents.networks.layers import Dense
from agents.networks.torso import Torso
from agents.optimizers import Adam, RMSProp
from runner import ArraySpec, UsageError
from runner.experience.buffer import Transitions

SEED = tf.constant([3, 4])


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=-1, keepdims=True)


def reference_projection(atoms, probabilities, support):
    projected = np.zeros(len(support))
    for atom, mass in zip(atoms, probabilities, strict=True):
        position = (min(max(atom, support[0]), support[-1]) - support[0]) / (support[1] - support[0])
        below = min(math.floor(position), len(support) - 2)
        projected[below] += mass * (below + 1 - position)
        projected[below + 1] += mass * (position - below)
    return projected


@pytest.mark.parametrize("seed", range(5))
def test_projection(seed):
    rng = np.random.default_rng(seed)
    support = np.linspace(-4, 6, 11, dtype=np.float32)
    # Exactly on atoms, terminal, clipped at either end, and in between.
    rewards = np.float32([0, 1, 0, 50, -50, *rng.normal(0, 3, 8)])
    discounts = np.float32([1, 1, 0, 0.9, 0.9, *rng.random(8)])
    atoms = rewards[:, None] + discounts[:, None] * support
    probabilities = softmax(rng.normal(size=atoms.shape)).astype(np.float32)

    projected = losses.project(tf.constant(atoms), tf.constant(probabilities), tf.constant(support)).numpy()

    expected = [reference_projection(*row, support) for row in zip(atoms, probabilities, strict=True)]
    np.testing.assert_allclose(projected, expected, atol=1e-6)
    np.testing.assert_allclose(projected.sum(axis=1), 1, atol=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_the_quantile_loss_and_its_gradient(seed):
    rng = np.random.default_rng(seed)
    quantiles, samples, weights = (np.float32(rng.normal(0, 2, shape)) for shape in ((3, 4), (3, 5), 3))
    expected, gradient = np.zeros(3), np.zeros((3, 4))
    for row, index, sample in np.ndindex(3, 4, 5):
        error = samples[row, sample] - quantiles[row, index]
        share = abs((index + 0.5) / 4 - (error < 0)) / 5
        expected[row] += share * (error**2 / 2 if abs(error) <= 1 else abs(error) - 0.5)
        gradient[row, index] -= weights[row] * share * np.clip(error, -1, 1)

    with tf.GradientTape() as tape:
        loss = losses.quantile_huber(predicted := tf.Variable(quantiles) + 0, tf.constant(samples))
        total = tf.reduce_sum(weights * loss)
    np.testing.assert_allclose(loss, expected, rtol=1e-5)
    np.testing.assert_allclose(tape.gradient(total, predicted), gradient, atol=1e-6)


def network(head, seed, **options):
    options = {"dueling": False, "noisy": False, "hidden": (5,)} | options
    return QNetwork(ArraySpec((2,), "float32"), 3, head.outputs_per_action, np.random.default_rng(seed), **options)


@pytest.mark.parametrize(
    ("initializer", "variance", "has_bias"),
    [("fan_in", 1 / (3 * 300), True), ("wide_fan_in", 1 / (math.sqrt(3) * 300), False), ("glorot", 2 / 500, False)],
)
def test_first_weights(initializer, variance, has_bias):
    variables = network(Scalar(), 0, hidden=(300, 200), initializer=initializer).variables

    assert variables["action.dense1.kernel"].numpy().var() == pytest.approx(variance, rel=0.02)
    assert variables["action.dense1.bias"].numpy().any() == has_bias


def test_an_unknown_initializer_is_refused_with_the_choices():
    with pytest.raises(UsageError, match="one of 'fan_in', 'wide_fan_in', 'glorot', 'orthogonal', not 'he'"):
        network(Scalar(), 0, initializer="he")


def random_batch(rng, shape=(16,)):
    return Transitions(
        observation_t=rng.normal(0, 5, (*shape, 2)).astype(np.float32),
        action_t=rng.integers(3, size=shape, dtype=np.int32),
        reward=rng.normal(0, 2, shape).astype(np.float32),
        discount=rng.choice(np.float32([0, 0.9, 0.81]), shape),
        observation_tn=rng.normal(0, 5, (*shape, 2)).astype(np.float32),
        mask_tn=rng.permuted(np.broadcast_to([True, True, False], (*shape, 3)), axis=-1),
        weight=rng.random(shape, np.float32),
    )


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("head", [Scalar(), Categorical(7, -3, 3)], ids=["scalar", "categorical"])
def test_loss(head, double):
    online, target = network(head, 1), network(head, 2)
    batch = random_batch(np.random.default_rng(0))
    support = np.linspace(-3, 3, 7)
    now, online_next = online(batch.observation_t).numpy(), online(batch.observation_tn).numpy()
    target_next = target(batch.observation_tn).numpy()

    row_losses, errors = [], []
    for row, (action, reward, discount) in enumerate(zip(batch.action_t, batch.reward, batch.discount, strict=True)):
        chooser = (online_next if double else target_next)[row]
        values = chooser[:, 0] if isinstance(head, Scalar) else softmax(chooser) @ support
        best = max(np.flatnonzero(batch.mask_tn[row]), key=lambda each: values[each])
        if isinstance(head, Scalar):
            errors.append(abs(reward + discount * target_next[row, best, 0] - now[row, action, 0]))
            row_losses.append(errors[-1] ** 2 / 2 if errors[-1] < 1 else errors[-1] - 0.5)
        else:
            wanted = reference_projection(reward + discount * support, softmax(target_next[row, best]), support)
            errors.append(-np.sum(wanted * np.log(softmax(now[row, action]))))
            row_losses.append(errors[-1])

    with tf.GradientTape() as tape:
        learner = QLearner(online, target, head, Adam(online.variables), double=double)
        loss, got_errors, _ = learner.loss(batch, target(batch.observation_tn), SEED)
    assert float(loss) == pytest.approx(np.mean(batch.weight * row_losses), rel=1e-5)
    np.testing.assert_allclose(got_errors, errors, rtol=1e-4)
    assert all(gradient is None for gradient in tape.gradient(loss, target.variables).values())


def test_a_round_equals_its_updates_one_by_one():
    batches = random_batch(np.random.default_rng(0), (3, 16))
    head = Scalar()
    together, apart, target = network(head, 1), network(head, 1), network(head, 2)
    learner = QLearner(together, target, head, Adam(together.variables), double=True)
    learner.update(batches, learner.target_outputs(batches, SEED.numpy()), SEED.numpy(), 0.1)
    learner = QLearner(apart, target, head, Adam(apart.variables), double=True)
    for index in range(3):
        batch = tf.nest.map_structure(operator.itemgetter(index), batches)
        with tf.GradientTape() as tape:
            loss, _, _ = learner.loss(batch, target(batch.observation_tn), SEED)
        learner.optimizer.apply(tape.gradient(loss, apart.variables), 0.1)
    for name, variable in together.variables.items():
        np.testing.assert_allclose(variable, apart.variables[name], atol=1e-4)


def test_noisy_layer_perturbs_its_kernel_by_an_outer_product():
    rng = np.random.default_rng(0)
    layer = Dense(4, 3, rng, noise_scale=0.5)
    inputs, noise = rng.normal(size=(2, 4)).astype(np.float32), rng.normal(size=7).astype(np.float32)
    scaled = np.sign(noise) * np.sqrt(np.abs(noise))
    sigma = 0.5 / math.sqrt(4)
    kernel = layer.kernel.numpy() + sigma * np.outer(scaled[:4], scaled[4:])
    expected = inputs @ kernel + layer.bias.numpy() + sigma * scaled[4:]
    np.testing.assert_allclose(layer(inputs, tf.constant(noise)), expected, atol=1e-5)
    np.testing.assert_allclose(layer.perturbed(tf.constant(noise))(inputs), expected, atol=1e-5)


@pytest.mark.parametrize(("bfloat16", "tolerance"), [(False, 1e-6), (True, 2e-2)])
def test_a_batch_of_images_in_pieces_equals_its_rows(bfloat16, tolerance):
    rng = np.random.default_rng(0)
    torso = Torso(ArraySpec((9, 9, 2), "uint8"), rng, ((3, 4, 2), (2, 2, 1)), bfloat16=bfloat16)
    images = rng.integers(256, size=(50, 9, 9, 2), dtype=np.uint8)
    error = np.abs(torso(images) - np.concatenate([torso(image[None]) for image in images])).max()
    assert bfloat16 * 1e-5 <= error < tolerance


def test_noise_follows_the_seed():
    noisy, inputs = network(Scalar(), 0, noisy=True), np.ones((1, 2), np.float32)
    assert np.array_equal(noisy(inputs, SEED), noisy(inputs, SEED))
    assert not np.array_equal(noisy(inputs, SEED), noisy(inputs, SEED + 1))
    assert not np.array_equal(noisy(inputs, SEED), noisy(inputs))


def test_dueling_adds_centred_advantages_to_the_value():
    dueling = network(Categorical(4), 0, dueling=True, hidden=())
    weights = {name: variable.numpy() for name, variable in dueling.variables.items()}
    inputs = np.float32([[1, -2]])
    value = inputs @ weights["value.output.kernel"] + weights["value.output.bias"]
    advantage = (inputs @ weights["action.output.kernel"] + weights["action.output.bias"]).reshape(3, 4)
    np.testing.assert_allclose(dueling(inputs)[0], value + advantage - advantage.mean(axis=0), atol=1e-6)


def test_policy_explores_among_legal_actions_only():
    mask = tf.constant([[True, False, True]] * 400)
    observation = np.ones((400, 2), np.float32)
    random, greedy = (QPolicy(network(Scalar(), 0), Scalar(), e)(observation, mask, {}, SEED) for e in (1.0, 0.0))
    assert np.bincount(random.action) == pytest.approx([200, 0, 200], abs=40)
    assert set(greedy.action.numpy()) == {max((0, 2), key=greedy.diagnostics["q_values"][0].numpy().__getitem__)}


@pytest.mark.parametrize("kind", [Adam, RMSProp])
def test_optimizer_steps(kind):
    weight = tf.Variable([1.0, -2.0])
    optimizer = kind({"w": weight}, epsilon=0.01, max_gradient_norm=1.0)
    expected, mean, square = np.array([1.0, -2.0]), 0, 0
    for count, gradient in enumerate(np.float32([[0.1, 0.2], [3, -4], [-0.5, 0.01]]), start=1):
        optimizer.apply({"w": tf.constant(gradient)}, 0.1)
        gradient = gradient / max(1, np.linalg.norm(gradient))
        if kind is Adam:
            mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
            expected -= 0.1 * math.sqrt(1 - 0.999**count) / (1 - 0.9**count) * mean / (np.sqrt(square) + 0.01)
        else:
            mean, square = 0.95 * mean + 0.05 * gradient, 0.95 * square + 0.05 * gradient**2
            expected -= 0.1 * gradient / np.sqrt(square - mean**2 + 0.01)
        np.testing.assert_allclose(weight, expected, rtol=1e-4)


def test_learning_rate_schedule():
    optimizer = Adam({}, learning_rate=0.4, decay_steps=1000)
    assert [optimizer.learning_rate_at(step) for step in (0, 250, 1000)] == pytest.approx([0.4, 0.3, 0])
    optimizer.check_steps(1000)
    with pytest.raises(UsageError, match=r"Adam\.decay_steps"):
        optimizer.check_steps(1001)
