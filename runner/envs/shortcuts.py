"""Lets a resume of many environments skip the start of each journal, where Gymnasium's own code alone plays them.

A shortcut is a recent state. It changes no episode and is no part of the digest, and the journal still has all actions
since its restore point.
"""

import json
from typing import NamedTuple, cast

import numpy as np

from runner.envs import stock
from runner.envs.gym_simulator import GymSimulator
from runner.envs.simulator import Simulator
from runner.interface.packing import Packed, pack, unpack
from runner.interface.restoring import restored
from runner.interface.state import State, snapshot

# Summed over the environments, so many steps are replayed in a moment.
_QUICK_STEPS = 2**14
# Taking a shortcut's state costs as much as five steps of CartPole.
_LEAST_STEPS_BETWEEN = 100
# A user's function may draw from the global generators, and a video may span episodes.
_WITH_OTHER_STATE = ("TransformAction", "TransformObservation", "TransformReward", "RecordVideo")
# All that a step changes in a classic control task, beside its generator.
_OF_CLASSIC_CONTROL = ("state", "steps_beyond_terminated", "last_u")


class Shortcuts(NamedTuple):
    """One is due after `every` so many steps. It is taken at the save if it can be `in_mid_episode`, or at a reset."""

    every: int
    in_mid_episode: bool

    @classmethod
    def for_group(cls, first: Simulator, count: int) -> "Shortcuts | None":
        if not isinstance(first, GymSimulator) or not stock.keeps_only_its_generator(base := first.layers.base):
            return None
        wrappers = first.layers.wrappers.values()
        if not all(
            stock.is_known(each) and stock.known_wrapper_name(each) not in _WITH_OTHER_STATE for each in wrappers
        ):
            return None
        in_mid_episode = ".classic_control." in type(base).__module__
        return cls(max(1 if in_mid_episode else _LEAST_STEPS_BETWEEN, _QUICK_STEPS // count), in_mid_episode)

    def state_of(self, simulator: Simulator) -> State:
        layers = cast(GymSimulator, simulator).layers
        names = [name for name in _OF_CLASSIC_CONTROL if self.in_mid_episode and name in vars(layers.base)]
        base = snapshot({name: getattr(layers.base, name) for name in names})
        return {"layers": layers.get_state(with_base=True), "base": base}

    def put_into(self, simulator: Simulator, state: State) -> bool:
        """Returns whether the state matched its layers."""
        layers = cast(GymSimulator, simulator).layers
        vars(layers.base).update(restored(snapshot(state["base"])))
        return layers.set_state(state["layers"])


class Shortcut(NamedTuple):
    """The journal's steps, cuts and checksum at some point, and the state there."""

    steps: int
    cuts: int
    checksum: int
    state: State

    def as_saved(self) -> State:
        """Its state is text, since the digest covers the file of arrays as a whole."""
        packed = pack(self.state)
        arrays = {name: (each.dtype.str, each.shape, each.tobytes().hex()) for name, each in packed.arrays.items()}
        return self._asdict() | {"state": json.dumps([packed.skeleton, arrays, packed.notes])}

    @classmethod
    def from_saved(cls, saved: State) -> "Shortcut":
        skeleton, texts, notes = json.loads(saved["state"])
        arrays = {
            name: np.frombuffer(bytearray.fromhex(digits), dtype).reshape(shape)
            for name, (dtype, shape, digits) in texts.items()
        }
        return cls(saved["steps"], saved["cuts"], saved["checksum"], unpack(Packed(skeleton, arrays, {}, notes)))
