"""Steps a Gymnasium VectorEnv. However that resets its copies, an episode has a first row and its true last one."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode

from runner.backends import lookup
from runner.envs import stock
from runner.envs.forms import best_actions, random_actions
from runner.envs.gym_simulator import Built, GymSimulator
from runner.envs.layers import IN_OBSERVATION, MASK_KEY
from runner.envs.readers import LAST_OBSERVATIONS, columns_in, describe, last_observations_in, take_column
from runner.envs.settings import Environment
from runner.envs.simulator import Family, Outcome, RestorePointKind, Row, SimulatorOptions
from runner.envs.streams import nobody, put
from runner.interface.state import State
from runner.system import nest
from runner.system.errors import BadReturnError, UsageError, require

_RESETTING, _IDLE = "resetting", "idle_actions"
_FINAL_INFO = "final_info"
_DECLARE_IT = 'Set its metadata["autoreset_mode"] to the gymnasium.vector.AutoresetMode that it follows.'
NOT_NEXT_STEP = (
    f"The batch declares no autoreset mode, and NEXT_STEP cannot be assumed. {_DECLARE_IT} That is NEXT_STEP if the "
    'step after an end resets the copy, SAME_STEP (with info["final_obs"]) if the step that ends it does, and '
    "DISABLED if only `reset` does."
)


class VectorSimulator(GymSimulator):
    """A copy that has ended is reset at once where the batch allows that. Otherwise its next step is its reset."""

    is_batch = True

    def __init__(
        self, build: Callable[..., Built], family: Family, settings: Environment, options: SimulatorOptions
    ) -> None:
        super().__init__(build, family, settings, options)
        self._family, self._count = family, int(self.env.num_envs)
        self.spec = dataclasses.replace(self.spec, envs=self._count)
        self._resetting = self._nobody = nobody(self._count)
        self._idle: np.ndarray | None = None
        self._last_masks: np.ndarray | None = None
        self._limit = 0 if stock.is_stock(self.layers.base) else family.facts["time_limit"]
        self._ages = np.zeros(self._count, int)
        try:
            self._mode = autoreset_mode(self.layers.base)
            require_synchronous(base := self.layers.base)
            require(
                not (isinstance(base, AsyncVectorEnv) and any(base.call("has_wrapper_attr", "obs_rms"))),
                "The copies of this AsyncVectorEnv normalize their observations, and evaluations cannot get at those "
                "statistics. Put gymnasium.wrappers.vector.NormalizeObservation around the batch instead.",
            )
        except UsageError:
            self.close()
            raise
        # EnvPool's Atari may clip rewards and end an episode with each life, and the score is that of whole games.
        self._has_games = stock.is_envpool(self.layers.base) and self.layers.base.is_atari
        self.shapes_rewards |= self._has_games and self.layers.base.config["reward_clip"]
        can_reset = self._mode != AutoresetMode.SAME_STEP and stock.resets_some_copies(self.layers.all())
        self._resets_by_mask = can_reset or self._mode == AutoresetMode.DISABLED
        if not can_reset and self._mode is None:
            self.resets_to_try = "assumed"
        elif not can_reset and self._mode == AutoresetMode.DISABLED:
            self.resets_to_try = "by mask"
        self._trial_rng = np.random.RandomState(1) if options.tries_resets else None

    def start(self, seed: int, carried: State | None = None) -> Row:
        row = super().start(seed, carried)
        if self._like and self._family.takes_tensors is None:
            self._family.takes_tensors = not self._takes_arrays(row)
            return self.start(seed, carried)
        return row

    def send(self, action: np.ndarray) -> None:
        if self._idle is not None and self._resetting is not self._nobody:
            action = action.copy()
            action[self._resetting] = self._idle
        self._action = self._actions.all_to_env(action)
        if self._family.takes_tensors and self._like:
            self._action = self._like(self._action)

    def reopen(self) -> Row | None:
        closed = self._closed
        if self._opened:
            return self._opened
        if self._resets_by_mask:
            options = None if self._trial_rng else {"reset_mask": closed.copy()}
            with self._surroundings:
                return _part(self._opening(*self.env.reset(options=options)), closed)
        self._idle = self._idle_actions(closed)
        if not closed.all():
            self._resetting = closed
            return None
        with self._surroundings:
            return _part(self._reset_by_step(), closed)  # There is no other copy to wait for.

    def info(self) -> dict[str, Any]:
        found = columns_in(self._info, self._count)
        if not self._opened:
            return found
        final = self._info.get(_FINAL_INFO, {})  # Without it, the info itself is that of the last step.
        return columns_in(final, self._count) if _FINAL_INFO in self._info and isinstance(final, dict) else found

    def get_state(self, kind: RestorePointKind) -> State | None:
        state = super().get_state(kind)
        own = {_RESETTING: self._resetting}
        if self._idle is not None and self._resetting.any():
            own[_IDLE] = self._idle
        return state | own if state and kind == "state" else state

    def set_state(self, state: State) -> bool:
        self._resetting, self._ages[:] = np.array(state[_RESETTING]), 0
        self._idle = state.get(_IDLE)
        return super().set_state({name: part for name, part in state.items() if name not in (_RESETTING, _IDLE)})

    def _step(self) -> Outcome:
        observation, reward, terminated, truncated, info = self.env.step(self._action)
        first, self._resetting, self._opened, self._info = self._resetting, self._nobody, None, info
        try:
            score, reward, terminated, truncated = self._columns(reward, terminated, truncated)
            goes_on = None
            if self._has_games:
                score, goes_on = self.layers.base.raw_rewards, self.layers.base.games_go_on & ~truncated
            if first is not self._nobody:
                self._require_only_resets(first, score, terminated, truncated)
                at = first.nonzero()[0]
                score[at] = reward[at] = terminated[at] = truncated[at] = 0
            self._closed = closed = terminated | truncated
            row = self._row(observation, info, reward, first, terminated, truncated)
            self._last_masks = row.mask
            is_same_step = self._mode == AutoresetMode.SAME_STEP or self._shows_same_step(info, closed)
            if self._limit:
                self._require_limit(closed)
            if closed.all() or ((is_same_step or self._resets_by_mask) and closed.any()):
                row = _with_own_observations(row)
                if is_same_step:
                    self._opened = _part(self._as_first(row), closed)
                    self._put_last_rows_into(row, info, closed)
        except BadReturnError as error:
            raise _with_start("step", error) from None
        return Outcome([row], score, closed if goes_on is None else closed & ~goes_on, reward)

    def _columns(self, reward: Any, terminated: Any, truncated: Any) -> tuple[np.ndarray, ...]:
        """The score, which is the reward before any wrapper has changed it, and then these three as arrays."""
        own = self._own_rewards.take_rewards() if self._own_rewards else None
        reward = take_column(reward, "reward", self._count, float)
        terminated = take_column(terminated, "terminated", self._count, bool)
        truncated = take_column(truncated, "truncated", self._count, bool) & ~terminated
        return reward if own is None else own, reward, terminated, truncated

    def _idle_actions(self, closed: np.ndarray) -> np.ndarray | None:
        """For the step that resets these copies, or None if any will do. A batch may check that they are legal."""
        if self._last_masks is not None:
            masks = self._actions.masks_to_agent(self._last_masks[closed].astype(bool))
        elif self._trial_rng:
            masks = np.ones((closed.sum(), *self.spec.mask.shape), bool)
        else:
            return None
        actions = self.spec.actions
        return random_actions(actions, masks, self._trial_rng) if self._trial_rng else best_actions(actions, masks)

    def _reset_by_step(self) -> Row:
        if self._idle is not None:
            self.send(self._idle)
        observation, reward, terminated, truncated, info = self.env.step(self._action)
        try:
            score, _, terminated, truncated = self._columns(reward, terminated, truncated)
            self._require_only_resets(self._closed, score, terminated, truncated)
        except BadReturnError as error:
            raise _with_start("step", error) from None
        return self._opening(observation, info)

    def _require_only_resets(self, resetting: np.ndarray, *results: np.ndarray) -> None:
        if self.resets_to_try == "assumed" and any(each[resetting].any() for each in results):
            raise BadReturnError(f"a reward or an end for a copy that had just ended. {NOT_NEXT_STEP}")

    def _shows_same_step(self, info: Mapping[str, Any], closed: np.ndarray) -> bool:
        shows = last_observations_in(info) is not None and bool(closed.any())
        if shows and self._mode == AutoresetMode.NEXT_STEP:
            raise BadReturnError(f"last observations in its info, as only a batch with SAME_STEP does. {_DECLARE_IT}")
        return shows and not self._mode

    def _require_limit(self, closed: np.ndarray) -> None:
        """A constructor may take any argument, and drop this one."""
        self._ages = np.where(closed, 0, self._ages + 1)
        if self._ages.max() > self._limit + 1:  # One step may be a reset.
            raise BadReturnError(
                f"no end of an episode, although the batch was given max_episode_steps={self._limit}. "
                "Let it truncate there, or leave the limit out."
            )

    def _first_row(self, result: tuple[Any, Mapping[str, Any]]) -> Row:
        self._ages[:] = 0
        return _with_own_observations(self._opening(*result))

    def _opening(self, observation: Any, info: Any) -> Row:
        if self._own_rewards:
            self._own_rewards.take_rewards()
        self._resetting, self._opened, self._like = self._nobody, None, maker_of_tensors(observation)
        try:
            return self._as_first(self._row(observation, info))
        except BadReturnError as error:
            raise _with_start("reset", error) from None

    def _row(self, observation: Any, info: Any, *more: np.ndarray) -> Row:
        if not isinstance(info, Mapping):
            raise BadReturnError(f"{describe(info)} as its info. It must be a dictionary of arrays.")
        observation, given = self._observations.take(observation, (self._count,)), self._given_mask(info, over=False)
        row = Row(observation, *more)
        return row if given is None else row._replace(mask=self._taken_masks(given, info))

    def _as_first(self, row: Row) -> Row:
        return Row(row.observation, np.zeros(self._count), ~self._nobody, self._nobody, self._nobody, row.mask)

    def _taken_masks(self, given: Any, info: Mapping[str, Any]) -> np.ndarray:
        has_mask = np.asarray(info.get(f"_{MASK_KEY}", True))
        if getattr(given, "dtype", None) == np.dtype(object) and given.ndim == 1:  # Each copy gave a list, or nothing.
            all_legal = np.ones(self._masks.size, bool)
            return np.array([all_legal if each is None else self._masks.take(each) for each in given])
        masks = self._masks.take(given, (self._count,))
        if not has_mask.all():
            masks[~has_mask] = True
        return masks

    def _put_last_rows_into(self, row: Row, info: Mapping[str, Any], closed: np.ndarray) -> None:
        given, final_info = last_observations_in(info), info.get(_FINAL_INFO)
        if given is None:
            raise BadReturnError(
                f'no info["{LAST_OBSERVATIONS[0]}"] as a copy ended. With SAME_STEP, put the last observations there.'
            )
        last = self._last_observations(given, closed)
        put(row.observation, closed, last)
        if row.mask is None:
            return
        if isinstance(final_info, dict) and MASK_KEY in final_info:
            row.mask[closed] = self._taken_masks(final_info[MASK_KEY], final_info)[closed]
        elif self._mask_source and self._mask_source.form == IN_OBSERVATION and isinstance(last, dict):
            row.mask[closed] = last.get(MASK_KEY, True)
        else:
            row.mask[closed] = True

    def _last_observations(self, given: Any, closed: np.ndarray) -> nest.Nest:
        try:
            if not isinstance(given, list) and getattr(given, "dtype", None) != np.dtype(object):
                return nest.map_leaves(lambda leaf: leaf[closed], self._observations.take(given, (self._count,)))
            if len(given) != self._count:
                raise BadReturnError(f"{describe(given)}.")
            taken = [self._observations.take(given[index]) for index in closed.nonzero()[0]]
            return nest.map_leaves(lambda *each: np.array(each), *taken)
        except BadReturnError as error:
            raise BadReturnError(
                f'in info["{LAST_OBSERVATIONS[0]}"], which needs an entry for every copy, ended or not: {error.message}'
            ) from None

    def _takes_arrays(self, row: Row) -> bool:
        """A simulator that gives tensors may need its actions as tensors too. The trial spoils this build."""
        mask = np.ones((self._count, 1)) if row.mask is None or self.spec.actions.shape else row.mask
        actions = np.zeros((self._count, *self.spec.actions.shape), self.spec.actions.dtype)
        self.send(actions if self.spec.actions.shape else mask.argmax(axis=1))
        with contextlib.suppress(Exception), self._surroundings:
            self.env.step(self._action)
            return True
        return False

    def _render(self) -> Any:
        pictures = self.env.render()
        return None if pictures is None else pictures[0]


def autoreset_mode(env: Any) -> AutoresetMode | None:
    """None if it declares none. Gymnasium then takes it for NEXT_STEP."""
    declared = getattr(env, "autoreset_mode", None) or (env.metadata or {}).get("autoreset_mode")
    try:
        return declared and AutoresetMode(declared)
    except ValueError:
        raise UsageError(f"{type(env).__name__} has the autoreset mode {declared!r}. {_DECLARE_IT}") from None


def require_synchronous(env: Any) -> None:
    """Of EnvPool and of ale-py's vector environment."""
    config = env.config if stock.is_envpool(env) else vars(env) if stock.is_of(env, "ale_py") else {}
    require(
        config.get("batch_size") in (None, 0, config.get("num_envs")),
        f"{'EnvPool' if stock.is_envpool(env) else 'ale-py'}'s asynchronous mode (batch_size below num_envs) returns "
        "whichever copies finish first, so no run can be repeated or resumed exactly. Leave batch_size out.",
    )


def _with_own_observations(rows: Row) -> Row:
    """For rows that a reset will follow before they are used up. The batch may reuse its buffers."""
    return rows._replace(observation=nest.map_leaves(np.array, rows.observation))


def _part(rows: Row, chosen: np.ndarray) -> Row:
    observation = nest.map_leaves(lambda leaf: leaf[chosen], rows.observation)
    return Row(observation, *(each if each is None else each[chosen] for each in rows[1:-1]))


def maker_of_tensors(observation: Any) -> Callable[[np.ndarray], Any] | None:
    """If it holds a framework's tensors: what makes one of an array, on the same device."""
    while isinstance(observation, Mapping | tuple) and observation:
        observation = next(iter(observation.values() if isinstance(observation, Mapping) else observation))
    backend = lookup.of_tensor(observation)
    return functools.partial(backend.to_tensor_beside, observation) if backend else None


def _with_start(call: str, error: BadReturnError) -> BadReturnError:
    started = BadReturnError(f"{call} returned {error.message}")
    started.row = error.row
    return started
