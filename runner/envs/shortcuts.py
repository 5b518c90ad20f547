"""Lets a resume of many environments skip the start of each journal, where Gymnasium's own code alone plays them.

A shortcut is the state before a recent reset. It changes no episode and is no part of the digest, and the journal still
has all actions since its restore point.
"""

import json
from typing import NamedTuple

import numpy as np

from runner.envs import stock
from runner.envs.gym_simulator import GymSimulator
from runner.envs.simulator import Simulator
from runner.interface.packing import Packed, pack, unpack
from runner.interface.state import State

# Summed over the environments, so many steps are replayed in a moment.
_QUICK_STEPS = 2**14
# Taking a shortcut's state costs as much as five steps of CartPole.
_LEAST_STEPS_BETWEEN = 100
# A user's function may draw from the global generators, and a video may span episodes.
_WITH_OTHER_STATE = ("TransformAction", "TransformObservation", "TransformReward", "RecordVideo")


class Shortcut(NamedTuple):
    """The journal's steps and checksum at the end of an episode, and the state of the layers."""

    steps: int
    checksum: int
    layers: State

    def get_state(self) -> State:
        """The layers are text, since the digest covers the file of arrays as a whole."""
        packed = pack(self.layers)
        arrays = {name: (each.dtype.str, each.shape, each.tobytes().hex()) for name, each in packed.arrays.items()}
        return self._asdict() | {"layers": json.dumps([packed.skeleton, arrays, packed.notes])}

    @classmethod
    def from_state(cls, state: State) -> "Shortcut":
        skeleton, saved, notes = json.loads(state["layers"])
        arrays = {
            name: np.frombuffer(bytes.fromhex(digits), dtype).reshape(shape)
            for name, (dtype, shape, digits) in saved.items()
        }
        return cls(state["steps"], state["checksum"], unpack(Packed(skeleton, arrays, {}, notes)))


def steps_between_shortcuts(simulator: Simulator, count: int) -> int | None:
    """For a group of `count` such simulators. None if they can have none."""
    if not isinstance(simulator, GymSimulator) or not stock.keeps_only_its_generator(simulator.layers.base):
        return None
    wrappers = simulator.layers.wrappers.values()
    if all(stock.is_known(each) and stock.known_wrapper_name(each) not in _WITH_OTHER_STATE for each in wrappers):
        return max(_LEAST_STEPS_BETWEEN, _QUICK_STEPS // count)
    return None
