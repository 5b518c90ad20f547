"""Dopamine's network: its variables under our names, and the bindings that make our Q-network the same."""

import contextlib
import dataclasses
import itertools
import math
import re
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from runner.commands.dopamine.files import damaged
from runner.config import registry
from runner.config.binding import split_key
from runner.config.effective import comparable
from runner.config.values import Binding, Config
from runner.envs.simulator import Family
from runner.fingerprint.verdict import Difference
from runner.interface.specs import ArraySpec, DiscreteActions, EnvSpec
from runner.system import nest
from runner.system.errors import RefusedError

_Arrays: TypeAlias = dict[str, np.ndarray]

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

FROM_CHECKPOINT = "the Dopamine checkpoint"
_DOPAMINES_DEFAULT = "Dopamine's default"
_V_MIN_KEY, _V_MAX_KEY = "Categorical.v_min", "Categorical.v_max"

# These are in Dopamine's code, and not in its files.
_STRIDE_BY_SIZE = {8: 4, 4: 2, 5: 5}
_INPUT_RANGES = {
    "CartPole": ((-2.4, -5.0, -math.pi / 12, -2 * math.pi), (2.4, 5.0, math.pi / 12, 2 * math.pi)),
    "Acrobot": ((-1.0, -1.0, -1.0, -1.0, -5.0, -5.0), (1.0, 1.0, 1.0, 1.0, 5.0, 5.0)),
    "MountainCar": ((-1.2, -0.07), (0.6, 0.07)),
    "LunarLander": None,
}
_ATOMS, _CARTPOLE_ATOMS = 51, 201
_V_MAX, _CARTPOLE_V_MAX, _HANABI_V_MAX = 10.0, 100.0, 25.0
_EPSILON = 0.01
_MAX_ACTIONS = 48  # Hanabi for five.


@dataclasses.dataclass(frozen=True)
class Weights:
    """`convolutions` and `dense` are the shapes of the kernels, from the input to the output."""

    online: _Arrays
    target: _Arrays
    optimizer: _Arrays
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

    copies: dict[str, _Arrays] = {"Online": {}, "Target": {}}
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


def _read_variables(prefix: Path) -> _Arrays:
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


def _adam_updates(saved: _Arrays) -> int:
    """Adam needs this only for its bias correction, which is long over when the saved power has run down to 0."""
    power = max(float(saved.get("beta2_power", _ADAM_BETA2)), float(np.finfo(np.float32).tiny))
    return max(0, round(math.log(power, _ADAM_BETA2)) - 1)


def _other_network(prefix: Path, why: str) -> RefusedError:
    return RefusedError(
        f"Cannot import {prefix}: {why}.\nOnly Dopamine's DQN, C51, QR-DQN and Rainbow can be imported."
    )


class Network:
    """Dopamine's network, as it would be in one environment. `spec` is that of a single frame."""

    def __init__(self, weights: Weights, has_sum_tree: bool, config: Config, family: Family, spec: EnvSpec) -> None:
        self._weights, self._config, self._family, self._spec = weights, config, family, spec
        self._is_hanabi = spec.seats > 1
        self._atoms = self._count_atoms(has_sum_tree)

    def misfits(self) -> list[Difference]:
        """How the environment differs from the one that the network was made for."""
        found = []
        actions = self._weights.dense[-1][1] // self._atoms
        here = list(self._spec.actions.meanings) if isinstance(self._spec.actions, DiscreteActions) else None
        if here is None or actions != len(here):
            found.append(Difference("env.actions", actions, here or "continuous", "fatal"))
        if self._input() is None:
            inputs = self._weights.dense[0][0]
            saved = f"an image that convolves to {inputs}" if self._weights.convolutions else f"a vector of {inputs}"
            leaves = nest.leaves(self._spec.observation, "").values()
            found.append(Difference("env.observation", saved, " and ".join(map(str, leaves)), "fatal"))
        return found

    def config(self, agent: str) -> Config:
        """Overrules the gin files, but not --gin_bindings, which can thus correct a guess."""
        wanted = {
            f"{agent}.distributional": self._atoms > 1,
            f"{agent}.dueling": False,
            f"{agent}.noisy": False,
            "Torso.hidden": (),
            "QNetwork.hidden": tuple(outputs for _, outputs in self._weights.dense[:-1]),
            **(self._input() or {}),
        }
        if self._value(f"{agent}.noisy") and not self._value(f"{agent}.epsilon_start"):
            # Noisy layers were all its exploring. A decay from 1 would make a trained agent play at random.
            wanted |= {f"{agent}.epsilon_start": _EPSILON, f"{agent}.epsilon_end": _EPSILON}
        head = self._value(f"{agent}.head")
        has_quantiles = "QuantileRegression" in str(head) and self._atoms == self._value("QuantileRegression.quantiles")
        if not has_quantiles:
            wanted[f"{agent}.head"] = None
        given = self._config.bindings
        if self._atoms > 1 and not has_quantiles:
            wanted["Categorical.atoms"] = self._atoms
            given = given | self._support()
        else:
            given = {key: each for key, each in given.items() if split_key(key)[1] != "Categorical"}
        changes = {
            key: Binding(value, FROM_CHECKPOINT)
            for key, value in wanted.items()
            if value != self._value(key) and not self._is_from_flag(key)
        }
        return Config(self._config.imports, given | changes)

    def _value(self, key: str) -> Any:
        if key in self._config.bindings:
            return self._config.bindings[key].value
        _, name, parameter = split_key(key)
        return registry.matching(name)[0].defaults()[parameter]

    def _is_from_flag(self, key: str) -> bool:
        return key in self._config.bindings and self._config.bindings[key].origin.startswith("--")

    def _count_atoms(self, has_sum_tree: bool) -> int:
        """The last layer gives only actions times atoms. It must not be split so that a wrong game seems to fit."""
        outputs, actions = self._weights.dense[-1][1], self._spec.mask.shape[0]
        if outputs in (actions, actions * self._value("Categorical.atoms")):
            return outputs // actions
        for usual in (_ATOMS, _CARTPOLE_ATOMS):
            if outputs % usual == 0:
                return usual
        is_distributional = has_sum_tree or outputs > _MAX_ACTIONS
        return outputs // actions if is_distributional and actions and outputs % actions == 0 else 1

    def _support(self) -> dict[str, Binding]:
        """Dopamine's is symmetric, so a v_max on the command line also overrules a gin file's v_min."""
        given = self._config.bindings
        usual = _HANABI_V_MAX if self._is_hanabi else _CARTPOLE_V_MAX if self._atoms == _CARTPOLE_ATOMS else _V_MAX
        v_max = given.get(_V_MAX_KEY, Binding(usual, _DOPAMINES_DEFAULT))
        v_min = Binding(-comparable(v_max.value), _DOPAMINES_DEFAULT)
        if self._is_from_flag(_V_MIN_KEY) or not self._is_from_flag(_V_MAX_KEY):
            v_min = given.get(_V_MIN_KEY, v_min)
        return {_V_MIN_KEY: v_min, _V_MAX_KEY: v_max}

    def _input(self) -> dict[str, Any] | None:
        """The bindings that lead from the observation to the first dense layer, or None if none do."""
        frame = self._spec.observation
        if not isinstance(frame, ArraySpec) or frame.categories or frame.is_image != bool(self._weights.convolutions):
            return None
        found = self._image_input(frame) if frame.is_image else self._vector_input(frame)
        if found and found["Environment.frame_stack"] == self._family.frame_stack:
            del found["Environment.frame_stack"]
        return found

    def _image_input(self, frame: ArraySpec) -> dict[str, Any] | None:
        kernels = self._weights.convolutions
        layers = tuple((filters, size, _STRIDE_BY_SIZE.get(size, 1)) for size, _, _, filters in kernels)
        frames, rest = divmod(kernels[0][2], frame.shape[-1])
        for padding in ("SAME", "VALID"):
            sides = frame.shape[:2]
            for _, size, stride in layers:
                sides = tuple(math.ceil((side - size + 1 if padding == "VALID" else side) / stride) for side in sides)
            if not rest and math.prod(sides) * layers[-1][0] == self._weights.dense[0][0]:
                return {"Environment.frame_stack": frames, "Torso.convolutions": layers, "Torso.padding": padding}
        return None

    def _vector_input(self, frame: ArraySpec) -> dict[str, Any] | None:
        frames, rest = divmod(self._weights.dense[0][0], math.prod(frame.shape))
        # Only the Hanabi fork joins a history of vectors in our order.
        if rest or (frames > 1 and not self._is_hanabi):
            return None
        task = self._family.facts["id"].rpartition("-v")[0]
        scaling = {"Torso.input_range": _INPUT_RANGES[task]} if task in _INPUT_RANGES else {}
        return {"Environment.frame_stack": frames, **scaling}
