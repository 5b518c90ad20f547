"""What restores a simulator in mid-episode.

Few environments can be saved, but most can be replayed. The journal holds a restore point,
the actions taken since, and a checksum of their results. `RestorePoints` lists the kinds of restore point.
"""

from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import numpy as np

from runner.envs.action_log import ActionLogs, Checksums, saved_actions, saved_chunks
from runner.envs.simulator import RestorePointKind, RestorePoints, Row, ShortcutKind, Simulator
from runner.envs.streams import ALL, Streams
from runner.interface import seeds
from runner.interface.packing import as_text, from_text
from runner.interface.state import FOUND, State

# Summed over the environments, so many steps are replayed in a moment.
_QUICK_STEPS = 2**14
# Taking a shortcut's state costs as much as five steps of CartPole.
_LEAST_STEPS_BETWEEN_SHORTCUTS = 100


def first_seed(seed: int) -> int:
    """The seed with which a Journal that is given `seed` first starts its simulator."""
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


class Shared(NamedTuple):
    """What the journals of a group have in common. `open_episode` takes a simulator's index and its first row."""

    restore_points: RestorePoints
    streams: Streams
    actions: ActionLogs
    checksums: Checksums
    open_episode: Callable[[int, Row], None]


class Journal:
    """Begins the episodes of the group's simulator of that `index`. The group notes its steps."""

    _restore_point: State
    _shortcut: _Shortcut | None  # The last one that was taken at a reset.

    def __init__(self, simulator: Simulator, index: int, seed: int, shared: Shared) -> None:
        self._simulator, self._index, self._seed = simulator, index, seed
        self._restore_points, self._streams, self._actions, checksums, self._open_episode = shared
        self._checksums, self._place = checksums.values, ALL if simulator.is_batch else index
        self._shortcuts = simulator.shortcuts if self._restore_points.every else None
        least = 1 if self._shortcuts == "in_mid_episode" else _LEAST_STEPS_BETWEEN_SHORTCUTS
        self._steps_between_shortcuts = max(least, _QUICK_STEPS // len(self._checksums))
        self._seeds_used = self._start_seed = 0
        self._is_replaying = self._has_new_restore_point = False
        self._new_shortcut: _Shortcut | None = None
        self._set_restore_point("seed", {})

    @property
    def steps(self) -> int:
        """Since the restore point."""
        return self._actions.steps(self._index)

    def start(self, carried: State | None = None) -> None:
        """Starts a new journal from a new seed. `carried` is state that the wrappers begin with."""
        self._open(self._from_a_new_seed(carried))

    def next_episode(self) -> Row:
        """Once the last is over. Call `settle` when the checksum has its closing rows, and before it gets this one."""
        if row := self._from_a_restore_point_if_due():
            return row
        self._new_shortcut = self._shortcut_if_due("at_resets")
        return self._simulator.reset()

    def settle(self) -> None:
        if self._has_new_restore_point:
            self._checksums[self._index], self._has_new_restore_point = 0, False
        if self._new_shortcut:
            self._shortcut = self._new_shortcut._replace(checksum=self._checksums[self._index])
            self._new_shortcut = None

    def cut(self, *, reseed: bool = False) -> None:
        """Abandons the current episode, and begins the next."""
        row = None if reseed else self._from_a_restore_point_if_due()
        self._open(row or self._cut(self._next_seed() if reseed else None))

    def get_state(self) -> State:
        common = {"anchors": self._seeds_used, "seed": self._start_seed, **self._actions.get_state(self._index)}
        common |= {"copies": self._simulator.spec.envs} if self._simulator.is_batch else {}
        if self._restore_points.kind != "state":
            journal = {"anchor": self._restore_point, "cuts": self._cuts, "checksum": self._checksums[self._index]}
            shortcut = self._shortcut_if_due("in_mid_episode") or self._shortcut
            return common | journal | ({FOUND: shortcut.as_saved()} if shortcut else {})
        point = {"kind": "state", "layers": self._simulator.get_state("state"), **self._streams.get_place(self._place)}
        return common | {"anchor": point, "cuts": [], "checksum": 0}

    def rewind(self, state: State) -> None:
        """Goes back to the journal's restore point. Call `replay` next."""
        self._seeds_used, self._start_seed = state["anchors"], state["seed"]
        simulator, kind, layers = self._simulator, state["anchor"]["kind"], state["anchor"]["layers"]
        self._set_restore_point(kind, layers)
        self._restore_point = state["anchor"]
        simulator.set_replaying(True)
        row = simulator.start(self._start_seed, layers if kind == "seed" else None)
        self._has_all_layers = kind == "seed" or simulator.set_state(layers)
        if kind == "state":
            self.settle()
            self._streams.set_place(self._place, self._restore_point)
        else:
            self._open(simulator.reset() if kind == "reset" else row)

    def replay(self, state: State) -> Generator[np.ndarray, None, None]:
        """Yields the journal's actions. The group must take each before it asks for the next."""
        if FOUND in state and self._shortcuts:
            self._take_shortcut(_Shortcut.from_saved(state[FOUND]), state)
        skipped, cuts = self.steps, list(state["cuts"][len(self._cuts) :])

        def cut_at(step: int) -> None:
            while cuts and cuts[0][0] == step:
                self._open(self._cut(cuts.pop(0)[1]))

        # A replay must set no new restore point, even if the config now asks for them more often.
        self._is_replaying = True
        try:
            cut_at(skipped)
            for step, action in enumerate(saved_actions(state, skipped), start=skipped + 1):
                yield action
                cut_at(step)
        finally:
            self._is_replaying = False
        if skipped and not self.matches(state):  # The environment may keep more than is known.
            self.rewind(state)
            yield from self.replay({key: part for key, part in state.items() if key != FOUND})

    def matches(self, state: State) -> bool:
        """Whether the replay reproduced the saved state."""
        return self._has_all_layers and self._checksums[self._index] == state["checksum"]

    def _open(self, row: Row) -> None:
        self.settle()
        self._open_episode(self._index, row)

    def _next_seed(self) -> int:
        self._seeds_used += 1
        return seeds.derive(self._seed, self._seeds_used)

    def _from_a_new_seed(self, carried: State | None) -> Row:
        self._start_seed = self._next_seed()
        self._set_restore_point("seed", carried or {})
        return self._simulator.start(self._start_seed, carried)

    def _set_restore_point(self, kind: RestorePointKind, layers: State) -> None:
        self._restore_point, self._has_new_restore_point = {"kind": kind, "layers": layers}, True
        self._actions.clear(self._index)
        self._cuts: list[list[int | None]] = []  # The step, and the seed if the reset had one.
        self._shortcut = None

    def _shortcut_if_due(self, kind: ShortcutKind) -> _Shortcut | None:
        if kind != self._shortcuts:
            return None
        if self.steps < (self._shortcut.steps if self._shortcut else 0) + self._steps_between_shortcuts:
            return None
        # A cut with a seed also seeds the global generators, which the next such restore point will hold.
        if self._restore_points.kind == "reset" and any(seed is not None for _, seed in self._cuts):
            return None
        place = self._streams.get_place(self._place) if kind == "in_mid_episode" else {}
        state = self._simulator.get_shortcut() | place
        return _Shortcut(self.steps, len(self._cuts), self._checksums[self._index], state)

    def _take_shortcut(self, shortcut: _Shortcut, state: State) -> None:
        self._has_all_layers &= self._simulator.set_shortcut(shortcut.state)
        self._checksums[self._index] = shortcut.checksum
        self._actions.extend(self._index, np.concatenate(saved_chunks(state))[: shortcut.steps])
        self._cuts = list(map(list[Any], state["cuts"][: shortcut.cuts]))
        if "waiting" in shortcut.state:
            self._streams.set_place(self._place, shortcut.state)
        else:
            self._shortcut = shortcut
            self._open(self._simulator.reset())

    def _from_a_restore_point_if_due(self) -> Row | None:
        """Sets a new one and begins the next episode, if one is due."""
        kind, every = self._restore_points
        if every is None or self.steps < every or self._is_replaying:
            return None
        layers = self._simulator.get_state(kind)
        if layers is None:
            return None
        if kind == "seed":
            return self._from_a_new_seed(layers)
        self._set_restore_point(kind, layers)
        return self._simulator.reset()

    def _cut(self, seed: int | None) -> Row:
        self._cuts.append([self.steps, seed])
        return self._simulator.reset(seed)
