"""Writes small run folders in Dopamine's layout, and computes what Dopamine's networks would."""

import gzip
import io
import itertools
import pickle
import sys
import types
from unittest import mock

import numpy as np
import tensorflow as tf

STRIDES = (4, 2, 1)
HANABI_COLUMNS = ("observations", "actions", "rewards", "terminals", "legal_actions")


def network(dense, convolutions=(), seed=0):
    """Random layers by Dopamine's names. `dense` lists the widths from input to output."""
    rng = np.random.default_rng(seed)
    layers = {}
    for kind, shapes in (("Conv", convolutions), ("fully_connected", itertools.pairwise(dense))):
        for index, shape in enumerate(shapes):
            kernel = rng.normal(0, 2 / np.sqrt(np.prod(shape[:-1])), shape)
            layers[f"{kind}_{index}" if index else kind] = (
                np.float32(kernel),
                np.float32(rng.normal(0, 0.1, shape[-1])),
            )
    return layers


def q_values(layers, inputs, actions, v_max=None):
    """`inputs` are scaled already."""
    x, strides = np.float32(inputs), iter(STRIDES)
    for name, (kernel, bias) in layers.items():
        if name.startswith("Conv"):
            outputs = tf.nn.conv2d(x, kernel, next(strides), "SAME").numpy() + bias
        else:
            outputs = x.reshape(len(x), -1) @ kernel + bias
        x = np.maximum(outputs, 0)
    if v_max is None:
        return outputs
    weights = np.exp(outputs.reshape(len(x), actions, -1))
    return weights @ np.linspace(-v_max, v_max, weights.shape[-1]) / weights.sum(axis=-1)


def write_variables(folder, number, layers, *, keras=False, slots=("Adam", "Adam_1"), **others):
    """The target network is the online one plus 1, and the optimizer's nth slot is full of n."""
    variables = dict(others)
    scopes = ("Online/net/", "Target/net_1/") if keras else ("Online/", "Target/")
    for layer, arrays in layers.items():
        for name, array in zip(("kernel", "bias") if keras else ("weights", "biases"), arrays, strict=True):
            online, target = (f"{scope}{layer}/{name}" for scope in scopes)
            variables |= {online: array, target: array + 1}
            variables |= {f"{online}/{slot}": np.full_like(array, place) for place, slot in enumerate(slots, 1)}
    folder.mkdir(parents=True, exist_ok=True)
    tf.raw_ops.SaveV2(
        prefix=str(folder / f"tf_ckpt-{number}"),
        tensor_names=list(variables),
        shape_and_slices=[""] * len(variables),
        tensors=list(map(tf.constant, variables.values())),
    )


class _Python2Pickler(pickle._Pickler):
    """Python 2 wrote bytes as strings, which Python 3 by default fails to decode."""

    def save(self, value, *arguments):
        if type(value) is bytes:
            self.write(pickle.STRING + repr(value)[1:].encode() + b"\n")
        else:
            super().save(value, *arguments)


def dumps(value, protocol=3):
    """Protocol 0 is written as Python 2 and NumPy 1 did."""
    if protocol:
        return pickle.dumps(value, protocol)
    file = io.BytesIO()
    _Python2Pickler(file, 0).dump(value)
    return file.getvalue().replace(b"numpy._core", b"numpy.core")


def write_counters(folder, number, steps, protocol=3):
    counters = {"state": np.full((1, 4, 1, 1), -0.3), "training_steps": steps, "current_iteration": number, "logs": {}}
    (folder / f"ckpt.{number}").write_bytes(dumps(counters, protocol))
    (folder / f"sentinel_checkpoint_complete.{number}").write_text("done")


def write_packed(folder, number, name, value, protocol=3):
    with gzip.open(folder / f"{name}_ckpt.{number}.gz", "wb") as file:
        if isinstance(value, np.ndarray):
            np.save(file, value)
        else:
            file.write(dumps(value, protocol))


def write_replay(folder, number, rows, capacity, names=None):
    """Adds `rows` of (observation, action, reward, terminal, ...) to a ring whose unwritten slots hold garbage."""
    names = names or [f"$store$_{name}" for name in ("observation", "action", "reward", "terminal")]
    dtypes = (np.asarray(rows[0][0]).dtype, np.int32, np.float32, np.uint8, np.float32)
    for name, dtype, values in zip(names, dtypes, zip(*rows, strict=True), strict=False):
        ring = np.full((capacity, *np.shape(values[0])), 77, dtype)
        for index, value in enumerate(values):
            ring[index % capacity] = value
        write_packed(folder, number, name, ring)
    write_packed(folder, number, "add_count", np.array(len(rows)))


def write_sum_tree(folder, number, leaves, protocol=3):
    module = types.ModuleType("dopamine.replay_memory.sum_tree")
    module.SumTree = type("SumTree", (), {"__module__": module.__name__})
    tree = module.SumTree()
    tree.nodes = [np.array([leaves.sum()]), leaves]
    tree.max_recorded_priority = np.float32(leaves.max())
    with mock.patch.dict(sys.modules, {"dopamine": module, module.__name__: module}):
        write_packed(folder, number, "sum_tree", tree, protocol)
