"""Reads a saved replay episode by episode, without the agent that filled it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, overload

import numpy as np

from runner.experience import row_log
from runner.interface.specs import ArraySpec
from runner.interface.state import State
from runner.system import nest

_STATE_KEYS = {"rows", "open_ends", "sampler"}


class ReplayEpisode(NamedTuple):
    """In its T steps, `action[t]` was taken at `observation[t]` and earned `reward[t]`.

    It also has `terminated` and `truncated`. `observation`, `mask` and each of `fields` have T + 1 rows, and frames
    are not stacked. `is_whole` is False if its start or end is missing.
    """

    observation: nest.Nest
    action: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    mask: np.ndarray
    fields: dict[str, np.ndarray]
    is_whole: bool


def replays_in(tree: Any, name: str = "agent") -> Iterator[tuple[str, State]]:
    """The states that `Replay.get_state` gave, by dotted name."""
    if isinstance(tree, dict) and tree.keys() == _STATE_KEYS:
        yield name, tree
    elif isinstance(tree, dict | list):
        for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from replays_in(child, f"{name}.{key}")


class ReplayEpisodes(Sequence[ReplayEpisode]):
    """Oldest first. Each is unpacked when it is asked for, as a million Atari frames would take 7 GB.

    `observation` has the spec of each of the observation's arrays, by dotted name.
    """

    def __init__(self, state: State, observation: Mapping[str, ArraySpec]) -> None:
        self._observation = observation
        self._rows = rows = row_log.RowLog.of_saved(
            state["rows"], {name: each.frame for name, each in observation.items()}
        )
        self._episodes: list[np.ndarray] = []
        if rows.end:
            ids = np.arange(rows.oldest, rows.end)
            earlier = ids - rows.read("rows_back", ids)
            first = np.where(earlier >= rows.oldest, earlier, ids) - rows.oldest
            while (first[first] != first).any():  # Each pass doubles how far back a row points.
                first = first[first]
            order = np.argsort(first, kind="stable")
            episodes = np.split(ids[order], np.flatnonzero(np.diff(first[order])) + 1)
            self._episodes = [each for each in episodes if len(each) > 1]

    def __len__(self) -> int:
        return len(self._episodes)

    @overload
    def __getitem__(self, index: int) -> ReplayEpisode: ...

    @overload
    def __getitem__(self, index: slice) -> list[ReplayEpisode]: ...

    def __getitem__(self, index: int | slice) -> ReplayEpisode | list[ReplayEpisode]:
        chosen = self._episodes[index]
        return list(map(self._read, chosen)) if isinstance(chosen, list) else self._read(chosen)

    def _read(self, ids: np.ndarray) -> ReplayEpisode:
        columns = {name: self._rows.read(name, ids) for name in self._rows.names}
        nested: dict[str, Any] = {}
        for name in self._observation:
            *outer, last = name.split(".")
            inner = nested
            for key in outer:
                inner = inner.setdefault(key, {})
            inner[last] = columns[name]
        return ReplayEpisode(
            nested["observation"],
            columns["action"][1:],
            columns["reward"][1:],
            columns["terminated"][1:],
            columns["truncated"][1:],
            columns["mask"].view(bool),
            {name.removeprefix("field."): each for name, each in columns.items() if name.startswith("field.")},
            bool(not columns["rows_back"][0] and (columns["terminated"][-1] or columns["truncated"][-1])),
        )
