"""An environment that can be put back in mid-episode.

Emulators cannot be saved reliably, but they can be replayed. An anchor is a newly seeded environment at the
start of an episode. The journal holds the anchor's seed, the actions since, and a checksum of what they gave.
"""

import struct
import zlib
from typing import NamedTuple

import numpy as np

from runner import nest, seeds
from runner.envs.simulator import Row, Screen, Simulator
from runner.specs import ArraySpec, EnvSpec
from runner.state import State, raw_bytes


class Episode(NamedTuple):
    """A whole game, with its raw score."""

    score: float
    length: int


class JournaledEnv:
    """Steps a simulator from episode to episode and stacks its frames.

    Attributes:
        waiting: The row that needs an action.
        episode: The open episode so far.
    """

    waiting: Row
    episode: Episode

    def __init__(self, simulator: Simulator, spec: EnvSpec, seed: int, reseed_after_steps: int) -> None:
        self._simulator = simulator
        self._spec = spec
        self._seed = seed
        self._reseed_after_steps = reseed_after_steps
        self._no_action = np.zeros(spec.actions.shape, spec.actions.dtype)
        self._all_legal = np.ones(spec.mask.shape, bool)
        self._anchors = 0
        self._anchor_seed = 0
        self._actions = bytearray()
        self._checksum = 0
        self._last_action: dict[int, np.ndarray] = {}
        self._last_observation: dict[int, nest.Nest] = {}

    def anchor(self) -> None:
        """Starts a new episode and a new journal."""
        self._anchors += 1
        self._start(seeds.derive(self._seed, self._anchors))

    def send(self, action: np.ndarray) -> None:
        self._actions += action.tobytes()
        self._last_action[self.waiting.seat] = action
        self._simulator.send(action)

    def receive(self, *, may_anchor: bool = True) -> tuple[list[Row], Episode | None]:
        """Returns the rows that closed, and the episode if it is over. Then the next one has begun.

        A replay may not anchor: its journal has one anchor, even if `reseed_after_steps` has been lowered since.
        """
        outcome = self._simulator.receive()
        rows = [self._take(row) for row in outcome.rows]
        self.episode = episode = Episode(self.episode.score + outcome.score, self.episode.length + 1)
        if not outcome.over:
            self.waiting = rows.pop()
            return rows, None
        if may_anchor and len(self._actions) >= self._reseed_after_steps * self._no_action.nbytes:
            self.anchor()
        else:
            self._open_episode(self._simulator.reset())
        return rows, episode

    def get_state(self) -> State:
        actions = np.frombuffer(bytes(self._actions), self._no_action.dtype)
        return {
            "anchors": self._anchors,
            "seed": self._anchor_seed,
            "actions": actions.reshape(-1, *self._no_action.shape),
            "checksum": self._checksum,
        }

    def rewind(self, state: State) -> None:
        """Goes back to the journal's anchor. The caller then sends its actions again."""
        self._anchors = state["anchors"]
        self._start(state["seed"])

    def matches(self, state: State) -> bool:
        return self._checksum == state["checksum"]

    def screen(self) -> Screen | None:
        return self._simulator.screen()

    def close(self) -> None:
        self._simulator.close()

    def _start(self, seed: int) -> None:
        self._anchor_seed, self._actions, self._checksum = seed, bytearray(), 0
        self._open_episode(self._simulator.start(seed))

    def _open_episode(self, row: Row) -> None:
        self.waiting, self.episode = self._take(row), Episode(0.0, 0)

    def _take(self, row: Row) -> Row:
        """Adds a row to the checksum, and completes it with its mask, action and earlier frames."""
        mask = self._all_legal if row.mask is None else row.mask
        self._checksum = zlib.crc32(struct.pack("<d??", row.reward, row.terminated, row.truncated), self._checksum)
        for array in (*nest.leaves(row.observation, "").values(), mask):
            self._checksum = zlib.crc32(raw_bytes(array), self._checksum)

        earlier = () if row.first else (self._last_observation[row.seat],)
        observation = nest.map_leaves(_push_frame, self._spec.observation, row.observation, *earlier)
        self._last_observation[row.seat] = observation
        action = self._no_action if row.first else self._last_action[row.seat]
        return row._replace(observation=observation, mask=mask, action=action)


def _push_frame(spec: ArraySpec, frame: np.ndarray, stack: np.ndarray | None = None) -> np.ndarray:
    if spec.frames == 1:
        return frame
    depth = frame.shape[-1]
    pushed = np.zeros(spec.shape, spec.dtype)
    if stack is not None:
        # One flat shift moves every pixel's frames down; what spills into the newest slot is replaced next.
        pushed.reshape(-1)[:-depth] = stack.reshape(-1)[depth:]
    pushed[..., -depth:] = frame
    return pushed
