"""Dopamine's variables, under the names that our Q-network gives them."""

import contextlib
import dataclasses
import itertools
import math
import re
from pathlib import Path
from typing import TypeAlias

import numpy as np

from runner.commands.dopamine.files import damaged
from runner.system.errors import RefusedError

Arrays: TypeAlias = dict[str, np.ndarray]

# Slim says weights and biases, Keras kernel and bias, and Keras may add scopes.
_VARIABLE = re.compile(
    r"(?P<copy>Online|Target)/(?:.+/)?(?P<kind>Conv|fully_connected)(?:_(?P<index>\d+))?"
    r"/(?:(?P<kernel>weights|kernel)|biases|bias)(?:/(?P<slot>\w+))?"
)
_SLOTS = {
    "Adam": "mean",
    "Adam_1": "mean_square",
    "RMSProp": "square",
    "RMSProp_1": "centre",
    "RMSProp_2": "velocity",
}
_ADAM_BETA2 = 0.999
# This layer chains with the others, so that its network would pass for a DQN of another game.
_QUANTILE_EMBEDDING = (64, 7744)


@dataclasses.dataclass(frozen=True)
class Weights:
    """`convolutions` and `dense` are the shapes of the kernels, from the input to the output."""

    online: Arrays
    target: Arrays
    optimizer: Arrays
    convolutions: list[tuple[int, ...]]
    dense: list[tuple[int, ...]]


def read_weights(prefix: Path) -> Weights:
    saved = _read_variables(prefix)
    matches = {name: _VARIABLE.fullmatch(name) for name in saved if name.startswith(("Online/", "Target/"))}
    if unknown := sorted(name for name, match in matches.items() if not match):
        raise _other_network(prefix, f"it has the variable {unknown[0]}")
    variables = [match for match in matches.values() if match]
    convolutions, dense = (
        sorted({int(each["index"] or 0) for each in variables if each["kind"] == kind and each["copy"] == "Online"})
        for kind in ("Conv", "fully_connected")
    )
    if not dense:
        raise _other_network(prefix, "it has no variable like Online/fully_connected/weights")
    layers = {("Conv", index): f"torso.observation.conv{place}" for place, index in enumerate(convolutions)}
    layers |= {("fully_connected", index): f"action.dense{place}" for place, index in enumerate(dense)}
    layers["fully_connected", dense[-1]] = "action.output"

    copies: dict[str, Arrays] = {"Online": {}, "Target": {}}
    optimizer = {"updates": np.array(_adam_updates(saved), np.int64)}
    for each in variables:
        name = f"{layers.get((each['kind'], int(each['index'] or 0)))}.{'kernel' if each['kernel'] else 'bias'}"
        if not each["slot"]:
            copies[each["copy"]][name] = saved[each.string]
        elif each["slot"] in _SLOTS:
            optimizer[f"{_SLOTS[each['slot']]}.{name}"] = saved[each.string]

    shapes = [np.shape(copies["Online"].get(f"{layer}.kernel", 0)) for layer in layers.values()]
    kernels = shapes[: len(convolutions)], shapes[len(convolutions) :]
    if _QUANTILE_EMBEDDING in shapes:
        raise _other_network(prefix, "it is an implicit quantile network")
    if not (_is_chain(kernels[0], 4) and _is_chain(kernels[1], 2)):
        raise _other_network(prefix, f"its kernels {', '.join(str(list(each)) for each in shapes)} form no chain")
    return Weights(copies["Online"], copies["Target"], optimizer, *kernels)


def _read_variables(prefix: Path) -> Arrays:
    import tensorflow as tf

    # TensorFlow would take brackets and stars in the folder's name for a pattern.
    with contextlib.chdir(prefix.parent):
        try:
            reader = tf.train.load_checkpoint(f"./{prefix.name}")
            saved = {name: np.asarray(reader.get_tensor(name)) for name in reader.get_variable_to_shape_map()}
        except (tf.errors.OpError, ValueError, IndexError, RuntimeError) as error:
            detail = str(error).partition("\n")[0]
            why = f"its .index or .data file is missing, cut short or damaged ({detail})"
            raise damaged(prefix, why, way_out="") from None
    for name, array in saved.items():
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise damaged(prefix, f"{name} is not finite, so training had diverged", way_out="")
    return saved


def _is_chain(kernels: list[tuple[int, ...]], rank: int) -> bool:
    """Whether each layer takes what the one before it gives."""
    return all(len(shape) == rank and min(shape) > 0 for shape in kernels) and all(
        before[-1] == after[-2] for before, after in itertools.pairwise(kernels)
    )


def _adam_updates(saved: Arrays) -> int:
    """Adam needs this only for its bias correction, which is long over when the saved power has run down to 0."""
    power = max(float(saved.get("beta2_power", _ADAM_BETA2)), float(np.finfo(np.float32).tiny))
    return max(0, round(math.log(power, _ADAM_BETA2)) - 1)


def _other_network(prefix: Path, why: str) -> RefusedError:
    return RefusedError(
        f"Cannot import {prefix}: {why}.\nOnly Dopamine's DQN, C51, QR-DQN and Rainbow can be imported."
    )
