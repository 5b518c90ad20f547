"""An environment that can be restored in mid-episode.

Few environments can be saved, but most can be replayed. The journal holds a restore point,
the actions taken since, and a checksum of their results. `RestorePoints` lists the kinds of restore point.
"""

import struct
import zlib
from collections.abc import Generator, Mapping
from typing import Any, NamedTuple

import numpy as np

from runner.envs.simulator import RestorePointKind, RestorePoints, Row, ShortcutKind, Simulator
from runner.interface import seeds
from runner.interface.packing import as_text, from_text
from runner.interface.specs import Actions, ArraySpec, EnvSpec
from runner.interface.state import FOUND, Blob, State
from runner.system import nest

_PACK_OUTCOME = struct.Struct("<d??").pack
_CHUNK_BYTES = 2**17
# Summed over the environments, so many steps are replayed in a moment.
_QUICK_STEPS = 2**14
# Taking a shortcut's state costs as much as five steps of CartPole.
_LEAST_STEPS_BETWEEN_SHORTCUTS = 100


class Episode(NamedTuple):
    """A whole game. `score` sums the environment's raw rewards, and `shaped` the rewards after its wrappers.

    `info` has the numbers in the info of its last step, once it is over.
    """

    score: float
    length: int
    shaped: float = 0.0
    info: Mapping[str, float] = {}


def first_seed(seed: int) -> int:
    """The seed with which a JournaledEnv that is given `seed` first starts its simulator."""
    return seeds.derive(seed, 1)


class _Shortcut(NamedTuple):
    """A recent state of the simulator, with the journal's steps, cuts and checksum there.

    It lets a resume of many environments skip the start of each journal. It changes no episode and is no part of the
    digest, and the journal still has all actions since its restore point.
    """

    steps: int
    cuts: int
    checksum: int
    state: State

    def as_saved(self) -> State:
        """Its state is text, since the digest covers the file of arrays as a whole."""
        return self._asdict() | {"state": as_text(self.state)}

    @classmethod
    def from_saved(cls, saved: State) -> "_Shortcut":
        return cls(saved["steps"], saved["cuts"], saved["checksum"], from_text(saved["state"]))


class JournaledEnv:
    """Steps a simulator from episode to episode and stacks its frames.

    Attributes:
        waiting: The row that needs an action.
        episode: The current episode so far.
    """

    waiting: Row
    episode: Episode
    _restore_point: State
    _shortcut: _Shortcut | None  # The last one that was taken at a reset.

    def __init__(self, simulator: Simulator, spec: EnvSpec, seed: int, restore_points: RestorePoints) -> None:
        self.simulator = simulator
        self.restore_points = restore_points
        self._shortcuts = simulator.shortcuts if restore_points.every else None
        least = 1 if self._shortcuts == "in_mid_episode" else _LEAST_STEPS_BETWEEN_SHORTCUTS
        self._steps_between_shortcuts = max(least, _QUICK_STEPS // spec.envs)
        self._spec = spec
        self._seed = seed
        self._is_stacked = any(leaf.frames > 1 for leaf in nest.leaves(spec.observation, "").values())
        self._no_action = np.zeros(spec.actions.shape, spec.actions.dtype)
        self._all_legal = np.ones(spec.mask.shape, bool)
        self._seeds_used = 0
        self._start_seed = 0
        self._is_replaying = False
        self._last_action: dict[int, np.ndarray] = {}
        self._last_observation: dict[int, nest.Nest] = {}
        self._set_restore_point("seed", {})

    def start(self, carried: State | None = None) -> None:
        """Starts a new journal from a new seed. `carried` is state that the wrappers begin with."""
        self._start_seed = self._next_seed()
        self._set_restore_point("seed", carried or {})
        self._open_episode(self.simulator.start(self._start_seed, carried))

    def send(self, action: np.ndarray) -> None:
        if self.restore_points.kind != "state":
            self._actions.append(action)
        self._last_action[self.waiting.seat] = action
        self.simulator.send(action)

    def receive(self) -> tuple[list[Row], Episode | None]:
        """Returns the closing rows, and the episode if it is over, in which case the next one has already begun."""
        outcome, (score, length, shaped, _) = self.simulator.receive(), self.episode
        rows = [self._take(row) for row in outcome.rows]
        self.episode = Episode(score + outcome.score, length + 1, shaped + outcome.shaped)
        if not outcome.over:
            self.waiting = rows.pop()
            return rows, None
        episode = self.episode_with_info()
        if not self._set_restore_point_if_due():
            self._shortcut = self._shortcut_if_due("at_resets") or self._shortcut
            self._open_episode(self.simulator.reset())
        return rows, episode

    def episode_with_info(self) -> Episode:
        return self.episode._replace(info=self.simulator.info())

    def cut(self, *, reseed: bool = False) -> None:
        """Abandons the current episode, and begins the next."""
        if reseed or not self._set_restore_point_if_due():
            self._cut(self._next_seed() if reseed else None)

    def get_state(self) -> State:
        common = {"anchors": self._seeds_used, "seed": self._start_seed}
        if self.restore_points.kind != "state":
            journal = {"anchor": self._restore_point, "cuts": self._cuts, "checksum": self._checksum}
            shortcut = self._shortcut_if_due("in_mid_episode") or self._shortcut
            return common | journal | self._actions.get_state() | ({FOUND: shortcut.as_saved()} if shortcut else {})
        point = {"kind": "state", "layers": self.simulator.get_state("state"), **self._place_in_episode()}
        return common | {"anchor": point, "cuts": [], "checksum": 0} | _ActionLog(self._spec.actions).get_state()

    def rewind(self, state: State) -> None:
        """Goes back to the journal's restore point. Call `replay` next."""
        self._seeds_used, self._start_seed = state["anchors"], state["seed"]
        kind, layers = state["anchor"]["kind"], state["anchor"]["layers"]
        self._set_restore_point(kind, layers)
        self._restore_point = state["anchor"]
        self.simulator.set_replaying(True)
        row = self.simulator.start(self._start_seed, layers if kind == "seed" else None)
        self._has_all_layers = kind == "seed" or self.simulator.set_state(layers)
        if kind == "state":
            self._go_to_place(self._restore_point)
        else:
            self._open_episode(self.simulator.reset() if kind == "reset" else row)

    def replay(self, state: State) -> Generator[None, None, None]:
        """Plays the journal's actions. Yields after sending each one, so that several simulators can step at once."""
        actions = saved_actions(state)
        if FOUND in state and self._shortcuts:
            self._take_shortcut(_Shortcut.from_saved(state[FOUND]), actions, state["cuts"])
        skipped, cuts = self._actions.steps, list(state["cuts"][len(self._cuts) :])

        def cut_at(step: int) -> None:
            while cuts and cuts[0][0] == step:
                self._cut(cuts.pop(0)[1])

        # A replay must set no new restore point, even if the config now asks for them more often.
        self._is_replaying = True
        try:
            cut_at(skipped)
            for step, action in enumerate(actions[skipped:], start=skipped + 1):
                self.send(action)
                yield
                self.receive()
                cut_at(step)
        finally:
            self._is_replaying = False
        if skipped and not self.matches(state):  # The environment may keep more than is known.
            self.rewind(state)
            yield from self.replay({key: part for key, part in state.items() if key != FOUND})

    def matches(self, state: State) -> bool:
        """Whether the replay reproduced the saved state."""
        return self._has_all_layers and self._checksum == state["checksum"]

    @property
    def steps_to_replay(self) -> int:
        return self._actions.steps

    def _next_seed(self) -> int:
        self._seeds_used += 1
        return seeds.derive(self._seed, self._seeds_used)

    def _set_restore_point(self, kind: RestorePointKind, layers: State) -> None:
        self._restore_point = {"kind": kind, "layers": layers}
        self._actions, self._checksum = _ActionLog(self._spec.actions), 0
        self._cuts: list[list[int | None]] = []  # The step, and the seed if the reset had one.
        self._shortcut = None

    def _place_in_episode(self) -> State:
        so_far = {name: value for name, value in self.episode._asdict().items() if name != "info"}
        return {"waiting": self.waiting._asdict(), "episode": so_far}

    def _go_to_place(self, place: State) -> None:
        self.waiting, self.episode = Row(**place["waiting"]), Episode(**place["episode"])
        self._last_observation[self.waiting.seat] = self.waiting.observation

    def _shortcut_if_due(self, kind: ShortcutKind) -> _Shortcut | None:
        steps, last = self._actions.steps, self._shortcut.steps if self._shortcut else 0
        if kind != self._shortcuts or steps < last + self._steps_between_shortcuts:
            return None
        # A cut with a seed also seeds the global generators, which the next such restore point will hold.
        if self.restore_points.kind == "reset" and any(seed is not None for _, seed in self._cuts):
            return None
        state = self.simulator.get_shortcut() | (self._place_in_episode() if kind == "in_mid_episode" else {})
        return _Shortcut(steps, len(self._cuts), self._checksum, state)

    def _take_shortcut(self, shortcut: _Shortcut, actions: np.ndarray, cuts: list[list[Any]]) -> None:
        self._has_all_layers &= self.simulator.set_shortcut(shortcut.state)
        self._checksum = shortcut.checksum
        self._actions.append(actions[: shortcut.steps], shortcut.steps)
        self._cuts = list(map(list, cuts[: shortcut.cuts]))
        if "waiting" in shortcut.state:
            self._go_to_place(shortcut.state)
        else:
            self._shortcut = shortcut
            self._open_episode(self.simulator.reset())

    def _set_restore_point_if_due(self) -> bool:
        """Sets a new restore point and begins the next episode, if one is due. Returns whether it did."""
        kind, every = self.restore_points
        if every is None or self._actions.steps < every or self._is_replaying:
            return False
        layers = self.simulator.get_state(kind)
        if layers is None:
            return False
        if kind == "seed":
            self.start(layers)
        else:
            self._set_restore_point(kind, layers)
            self._open_episode(self.simulator.reset())
        return True

    def _cut(self, seed: int | None) -> None:
        self._cuts.append([self._actions.steps, seed])
        self._open_episode(self.simulator.reset(seed))

    def _open_episode(self, row: Row) -> None:
        self.waiting, self.episode = self._take(row), Episode(0.0, 0)

    def _take(self, row: Row) -> Row:
        """Adds a row to the checksum, and completes it with its mask, action and earlier frames."""
        observation, reward, first, terminated, truncated, mask, seat, _ = row
        mask = self._all_legal if mask is None else mask
        checksum = zlib.crc32(_PACK_OUTCOME(reward, terminated, truncated), self._checksum)
        for array in (*nest.leaves(observation, "").values(), mask):
            checksum = zlib.crc32(array.tobytes(), checksum)
        self._checksum = checksum

        if self._is_stacked:
            earlier = () if first else (self._last_observation[seat],)
            observation = nest.map_leaves(push_frame, self._spec.observation, observation, *earlier)
            self._last_observation[seat] = observation
        action = self._no_action if first else self._last_action[seat]
        return Row(observation, reward, first, terminated, truncated, mask, seat, action)


class _ActionLog:
    """The actions since a restore point. Full chunks are stored as blobs, so a save writes only what is new."""

    def __init__(self, spec: Actions) -> None:
        self.steps = 0
        self._spec = spec
        self._full: list[Blob] = []
        self._open = bytearray()

    def append(self, actions: np.ndarray, steps: int = 1) -> None:
        """One action, or those of several `steps`."""
        self.steps += steps
        self._open += actions.tobytes()
        while len(self._open) >= _CHUNK_BYTES:
            size = _CHUNK_BYTES + -_CHUNK_BYTES % (actions.nbytes // steps)  # Whole actions.
            self._full.append(Blob({"actions": self._as_actions(self._open[:size])}))
            del self._open[:size]

    def get_state(self) -> State:
        return {"earlier_actions": list(self._full), "actions": self._as_actions(self._open)}

    def _as_actions(self, data: bytearray) -> np.ndarray:
        return np.frombuffer(bytes(data), self._spec.dtype).reshape(-1, *self._spec.shape)


def _chunks(state: State) -> list[np.ndarray]:
    return [*(blob.arrays["actions"] for blob in state["earlier_actions"]), state["actions"]]


def saved_actions(state: State) -> np.ndarray:
    return np.concatenate(_chunks(state))


def saved_steps(state: State) -> int:
    """Those that a resume replays: without the ones before the journal's shortcut."""
    return sum(map(len, _chunks(state))) - (int(state[FOUND]["steps"]) if FOUND in state else 0)


def push_frame(spec: ArraySpec, frame: np.ndarray, stack: np.ndarray | None = None) -> np.ndarray:
    if spec.frames == 1:
        return frame
    depth = frame.shape[-1]
    pushed = np.zeros(spec.shape, spec.dtype)
    if stack is not None:
        # One flat shift moves every pixel's frames down; what spills into the newest slot is replaced next.
        pushed.reshape(-1)[:-depth] = stack.reshape(-1)[depth:]
    pushed[..., -depth:] = frame
    return pushed
