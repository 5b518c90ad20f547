"""The frameworks' modules, optimizers, schedules and gradients come back without being handed over."""

import collections
import copy
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.harness import needing
from tests.support.walking import assert_goes_on_alike, resumed


@needing("torch")
@pytest.mark.parametrize("steps", [1, 5])
def test_pytorch(steps):
    import torch

    def build():
        torch.manual_seed(0)
        network = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
        log_alpha = torch.zeros((), requires_grad=True)
        optimizer = torch.optim.Adam([*network.parameters(), log_alpha], 0.1)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        root = SimpleNamespace(network=network, log_alpha=log_alpha, optimizer=optimizer, schedule=schedule, steps=0)
        root.memory, root.generator = collections.deque(maxlen=4), torch.Generator().manual_seed(1)
        root.scripted, root.target, root.lstm = torch.jit.script(torch.nn.Linear(1, 1)), None, torch.nn.LSTM(1, 1)
        return root

    def step(root):
        root.steps += 1
        root.memory.append(torch.rand(4, 2, generator=root.generator).to(torch.bfloat16))
        inputs = torch.cat(list(root.memory)).float()
        (root.network(inputs).pow(3).sum() * root.log_alpha.exp()).backward()
        root.scripted.bias.data += 1
        if root.steps % 3 == 0:
            root.optimizer.step()
            root.optimizer.zero_grad()
            root.schedule.step()
            root.target, root.lstm = copy.deepcopy(root.network).eval(), copy.deepcopy(root.lstm)
        grad = root.log_alpha.grad
        return root.target and root.target(inputs).tolist(), grad, root.scripted.bias, root.lstm(inputs[:, :1])[0]

    assert_goes_on_alike(build, step, steps)


@needing("torch")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["scripted", "traced", "spectral_norm", "weight_norm"])
def test_pytorch_modules_that_hide_their_state(kind):
    import torch

    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.sizes = 0, [0]
            self.register_buffer("offset", torch.zeros(2), persistent=False)

        def forward(self, x):
            self.calls, self.offset = self.calls + 1, self.offset + 1
            self.sizes.append(len(x))
            return x * self.calls + self.offset + len(self.sizes)

    def build():
        torch.manual_seed(0)
        layers = [torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)]
        if kind == "scripted":
            network = torch.jit.script(torch.nn.Sequential(*layers, Counting()))
        elif kind == "traced":
            network = torch.jit.trace(torch.nn.Sequential(*layers), torch.ones(3, 2))
        else:
            network = getattr(torch.nn.utils, kind)(layers[0])
        return SimpleNamespace(network=network, optimizer=torch.optim.SGD(network.parameters(), 1e-4), steps=0)

    def step(root):
        root.steps += 1
        outputs = root.network(torch.arange(6.0).reshape(3, 2))
        outputs.pow(2).sum().backward()
        if root.steps % 3 == 0:
            root.optimizer.step()
            root.optimizer.zero_grad()
            root.network.eval()
        return outputs.tolist()

    assert_goes_on_alike(build, step)


@needing("torch")
def test_a_module_that_was_still_lazy_when_built_is_named():
    import torch

    def step(root):
        root.critic(torch.ones(2)).sum().backward()

    assert "critic" in resumed(lambda: SimpleNamespace(critic=torch.nn.LazyLinear(1)), step)[2].lost


@needing("torch")
def test_weights_that_never_changed_come_back_although_another_device_draws_others():
    import torch

    old, new, _ = resumed(lambda: SimpleNamespace(frozen=torch.nn.Linear(2, 2)), lambda root: None)
    assert new.frozen.weight.equal(old.frozen.weight)


@needing("torch")
def test_a_graph_of_gradients_is_a_suspect():
    import torch

    def step(root):
        root.log_probabilities.append(root.network(torch.ones(1)))

    losses = resumed(lambda: SimpleNamespace(network=torch.nn.Linear(1, 1), log_probabilities=[]), step)[2]
    assert losses.suspects == {"log_probabilities": "a tensor with a graph of gradients"}


@needing("jax", "optax")
def test_jax():
    import jax
    import optax

    optimizer = optax.inject_hyperparams(optax.adam)(0.1)

    @jax.jit
    def descend(params, state, key):
        updates, state = optimizer.update({"w": params["w"] * jax.random.normal(key)}, state)
        return optax.apply_updates(params, updates), state

    def build():
        params = {"w": jax.numpy.ones(2)}
        return SimpleNamespace(params=params, state=optimizer.init(params), key=jax.random.key(0), descend=descend)

    def step(root):
        root.key, key = jax.random.split(root.key)
        root.params, root.state = root.descend(root.params, root.state, key)
        return root.params

    assert_goes_on_alike(build, step)


def test_tensorflow():
    import tensorflow as tf

    class Network(tf.Module):
        def __init__(self):
            self.weights, self.seen, self.scale = [tf.Variable(1.0)], {"calls": 0}, None
            self.generator = tf.random.Generator.from_seed(0)

    def build():
        network = Network()
        return SimpleNamespace(network=network, last=None, add=tf.function(network.weights[0].assign_add))

    def step(root):
        network = root.network
        network.scale = tf.Variable(2.0) if network.scale is None else network.scale
        network.seen["calls"] += 1
        last, root.last = root.last, root.add(network.generator.normal(()) * network.scale.assign_add(1))
        return last, dict(network.seen)

    assert_goes_on_alike(build, step)


def test_keras_layers_and_optimizers_that_are_built_at_their_first_call():
    import keras
    import tensorflow as tf

    class Critic(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.epsilon = keras.layers.Dense(2, kernel_initializer="ones"), 1.0
            self.dropout = keras.layers.Dropout(0.5, seed=0)

        def call(self, x):
            return self.dropout(self.dense(x), training=True)

    def build():
        model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, kernel_initializer="ones")])
        model.compile(keras.optimizers.Adam(0.1), "mse", metrics=["mae"], jit_compile=False)
        return SimpleNamespace(optimizer=keras.optimizers.Adam(0.1), critic=Critic(), model=model)

    def step(root):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(root.critic(np.ones((4, 1), np.float32)) ** 2) * root.critic.epsilon
        variables = root.critic.trainable_variables
        root.optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        root.critic.epsilon /= 2
        return float(loss), float(root.model.train_on_batch(np.ones((1, 1)), np.zeros((1, 1)))[0])

    assert_goes_on_alike(build, step, 3)
