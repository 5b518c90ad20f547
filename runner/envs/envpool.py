"""Makes an EnvPool keep all of a VectorEnv's contract."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from runner.envs.streams import put
from runner.system import nest


class PoolAsVectorEnv(VectorEnv):
    """A pool has no spaces for the batch, takes its seed only as it is built, and resets return only their own rows.

    Attributes:
        raw_rewards, games_go_on: For an Atari, of the last step: before any clipping, and despite any lost life.
    """

    def __init__(self, pool: Any) -> None:
        self._pool, self.config, self.num_envs = pool, pool.config, pool.num_envs
        self.is_atari = (
            "episodic_life" in self.config and "reward_clip" in self.config and "use_fire_reset" in self.config
        )
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP, "render_modes": ["rgb_array"]}
        self.single_observation_space, self.single_action_space = pool.observation_space, pool.action_space
        self.observation_space = batch_space(pool.observation_space, self.num_envs)
        self.action_space = batch_space(pool.action_space, self.num_envs)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if not options:
            self._observation, info = self._pool.reset()
            return self._observation, info
        chosen = options["reset_mask"]
        # Only copies that have ended are chosen. Their next step is their reset, and after a lost life that goes on
        # with the game, where the pool's `reset` would begin a new one.
        observation, *_, info = self._pool.step(self._actions[chosen], chosen.nonzero()[0].astype(np.int32))
        put(self._observation, chosen, observation)
        return self._observation, nest.map_leaves(lambda leaf: self._spread(leaf, chosen), info)

    def step(self, actions: Any) -> Any:
        result = self._pool.step(actions)
        self._actions, self._observation, info = actions, result[0], result[-1]
        if self.is_atari:
            self.raw_rewards, self.games_go_on = info["reward"].astype(float), info["terminated"] == 0
        return result

    def render(self) -> Any:
        return self._pool.render()

    def close_extras(self, **_: Any) -> None:
        self._pool.close()
        del self._pool  # Only that ends its threads.

    def _spread(self, rows: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        every = np.zeros((self.num_envs, *rows.shape[1:]), rows.dtype)
        every[chosen] = rows
        return every
