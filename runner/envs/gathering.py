"""Steps separate environments or a batch, and gives what either returns in the same arrays."""

import abc
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from runner.envs.layers import MASK_KEY
from runner.envs.readers import numbers_in
from runner.envs.simulator import Row, Simulator
from runner.envs.streams import ALL, Copies, as_columns, nobody
from runner.system import nest

_NONE = np.zeros(0, int)


class Stepped(NamedTuple):
    """What one step gave. Each `Row` holds arrays, with one row for each of the copies beside it.

    Attributes:
        rows: In their order. Only the first has all the copies that were stepped, as `score` and `shaped` do.
        may_close: False if no row is terminated or truncated.
        over: The copies whose game has ended, and `info` is theirs.
        opened: The first rows of new episodes.
    """

    rows: list[tuple[Copies, Row]]
    score: np.ndarray
    shaped: np.ndarray
    may_close: bool = False
    over: np.ndarray = _NONE
    info: Mapping[str, np.ndarray] = {}
    opened: tuple[Copies, Row] | None = None


class Gatherer(abc.ABC):
    """`next_episode` begins one in the simulator of that index.

    Attributes:
        calling: The index of the simulator that it called last.
    """

    def __init__(self, simulators: Sequence[Simulator], next_episode: Callable[[int], Row]) -> None:
        self.calling = 0
        self._simulators, self._next_episode = simulators, next_episode

    @abc.abstractmethod
    def step(self, actions: np.ndarray, chosen: Sequence[int] | None) -> Stepped:
        """`actions` has a row for each copy. Only the `chosen` simulators step, or all."""

    @abc.abstractmethod
    def of_one(self, index: int, row: Row) -> tuple[Copies, Row]:
        """For the row that this simulator has given at a reset."""

    @abc.abstractmethod
    def info(self, copies: np.ndarray) -> dict[str, np.ndarray]:
        """Of their last step."""


class OfSeparate(Gatherer):
    def step(self, actions: np.ndarray, chosen: Sequence[int] | None) -> Stepped:
        simulators, indices = self._simulators, range(len(actions)) if chosen is None else chosen
        rows, scores, shapeds, index = [], [], [], 0
        later: list[dict[int, Row]] = []  # The second row of each simulator that has one, then the third, and so on.
        infos, opened = [], {}
        try:
            for index in indices:
                simulators[index].send(actions[index])
            for index in indices:
                given, score, is_over, shaped = simulators[index].receive()
                rows.append(given[0])
                scores.append(score)
                shapeds.append(shaped)
                if len(given) > 1:
                    later += [{} for _ in given[len(later) + 1 :]]
                    for place, row in zip(later, given[1:], strict=False):
                        place[index] = row
                if is_over:  # Before the next one steps, since the copies may share state.
                    infos.append(simulators[index].info())
                    opened[index] = self._next_episode(index)
        finally:
            self.calling = index
        in_order = [(ALL if chosen is None else np.array(chosen), _stacked(rows))]
        in_order += map(_with_copies, later)
        stepped = Stepped(in_order, np.array(scores), np.array(shapeds), bool(later or opened))
        if not opened:
            return stepped
        over, first_rows = _with_copies(opened)
        return Stepped(*stepped[:4], over, as_columns(infos), (over, first_rows))

    def of_one(self, index: int, row: Row) -> tuple[Copies, Row]:
        return _with_copies({index: row})

    def info(self, copies: np.ndarray) -> dict[str, np.ndarray]:
        return as_columns([self._simulators[index].info() for index in copies])


class OfStock(OfSeparate):
    """For simulators that have a `bare_step`. They share no state, so all can step before any is reset."""

    def __init__(self, simulators: Sequence[Simulator], next_episode: Callable[[int], Row]) -> None:
        super().__init__(simulators, next_episode)
        self._steps: list[Any] = [each.bare_step for each in simulators]
        self._to_env = simulators[0].bare_actions

    def step(self, actions: np.ndarray, chosen: Sequence[int] | None) -> Stepped:
        self._chosen = indices = range(len(actions)) if chosen is None else chosen
        copies: Copies = ALL if chosen is None else np.array(chosen)
        steps = self._steps if chosen is None else [self._steps[index] for index in chosen]
        results: list[Any] = []
        try:
            results += map(operator.call, steps, self._to_env(actions if chosen is None else actions[copies]))
        except Exception:
            self.calling = indices[len(results)]
            raise
        observations, rewards, terminations, truncations, self._infos = zip(*results, strict=False)
        observation, reward, no = np.array(observations), np.array(rewards, float), nobody(len(results))
        mask = np.array([each[MASK_KEY] for each in self._infos]) if MASK_KEY in self._infos[0] else None
        if not (any(terminations) or any(truncations)):
            return Stepped([(copies, Row(observation, reward, no, no, no, mask))], reward, reward)
        terminated, closed = np.array(terminations, bool), np.array(truncations, bool)
        closed |= terminated
        places = closed.nonzero()[0]
        over, first_rows = places if chosen is None else np.array(chosen)[places], []
        for self.calling in over.tolist():
            first_rows.append(self._next_episode(self.calling))
            self._steps[self.calling] = self._simulators[self.calling].bare_step  # It may be built anew.
        rows = Row(observation, reward, no, terminated, closed ^ terminated, mask)
        return Stepped(
            [(copies, rows)], reward, reward, True, over, self._info_at(places), (over, _stacked(first_rows))
        )

    def of_one(self, index: int, row: Row) -> tuple[Copies, Row]:
        self._steps[index] = self._simulators[index].bare_step
        return super().of_one(index, row)

    def info(self, copies: np.ndarray) -> dict[str, np.ndarray]:
        return self._info_at(np.searchsorted(self._chosen, copies))

    def _info_at(self, places: np.ndarray) -> dict[str, np.ndarray]:
        infos = [self._infos[place] for place in places.tolist()]
        return as_columns(list(map(numbers_in, infos))) if any(infos) else {}


class OfABatch(Gatherer):
    def step(self, actions: np.ndarray, chosen: Sequence[int] | None) -> Stepped:
        (batch,) = self._simulators
        batch.send(actions)
        (rows,), score, is_over, shaped = batch.receive()
        closed = (rows.terminated | rows.truncated).nonzero()[0]
        if not len(closed):
            return Stepped([(ALL, rows)], score, shaped)
        info, opened = self.info(over := is_over.nonzero()[0]), batch.reopen()
        return Stepped([(ALL, rows)], score, shaped, True, over, info, opened and (closed, opened))

    def of_one(self, index: int, row: Row) -> tuple[Copies, Row]:
        return ALL, row

    def info(self, copies: np.ndarray) -> dict[str, np.ndarray]:
        return {key: column[copies] for key, column in self._simulators[0].info().items()}


def gatherer_for(simulators: Sequence[Simulator], next_episode: Callable[[int], Row]) -> Gatherer:
    kind = OfABatch if simulators[0].is_batch else OfStock if all(each.bare_step for each in simulators) else OfSeparate
    return kind(simulators, next_episode)


def _with_copies(rows: Mapping[int, Row]) -> tuple[np.ndarray, Row]:
    return np.array(list(rows)), _stacked(list(rows.values()))


def _stacked(rows: list[Row]) -> Row:
    observations, rewards, first, terminated, truncated, masks, seats = zip(*rows, strict=False)
    observation = nest.map_leaves(_as_array, *observations) if type(observations[0]) is dict else np.array(observations)
    no = nobody(len(rows))
    flags = [np.array(each) if True in each else no for each in (first, terminated, truncated)]
    mask = None
    if given := [each for each in masks if each is not None]:
        all_legal = np.ones_like(given[0])
        mask = np.array([all_legal if each is None else each for each in masks])
    return Row(observation, np.array(rewards), flags[0], flags[1], flags[2], mask, seats)


def _as_array(*leaves: np.ndarray) -> np.ndarray:
    return np.array(leaves)
