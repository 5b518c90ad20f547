"""Environments for bench_stepping.py, written as a user would: one with images, and one with a Dict and masks."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

SIDE, CELL = 16, 4
_MOVES = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])
_FLOOR = np.random.default_rng(0).integers(200, size=(SIDE, CELL, SIDE, CELL, 3), dtype=np.uint8)
_IMAGE = spaces.Box(0, 255, (SIDE * CELL, SIDE * CELL, 3), np.uint8)
_PARTS = spaces.Dict(place=spaces.Box(0, 1, (2,)), near=spaces.Box(0, 1, (25,)), cell=spaces.Discrete(SIDE**2))


class Rooms(VectorEnv):
    """Each copy walks a grid for up to 200 steps, and looks for a corner."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(self, num_envs: int, *, is_drawn: bool) -> None:
        self.num_envs, self.is_drawn = num_envs, is_drawn
        self.single_observation_space, self.single_action_space = _IMAGE if is_drawn else _PARTS, spaces.Discrete(4)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.place = self.np_random.integers(1, SIDE, size=(self.num_envs, 2))
        self.age, self.ended = np.zeros(self.num_envs, int), np.zeros(self.num_envs, bool)
        return self._seen()

    def step(self, actions: np.ndarray) -> Any:
        self.place, self.age = np.clip(self.place + _MOVES[actions], 0, SIDE - 1), self.age + 1
        self.place[self.ended] = self.np_random.integers(1, SIDE, size=(self.ended.sum(), 2))
        self.age[self.ended] = 0
        found, late = ~self.place.any(axis=1), self.age >= 200
        self.ended = found | late
        observation, info = self._seen()
        return observation, found.astype(float), found, late, info

    def _seen(self) -> Any:
        if self.is_drawn:
            cells = np.repeat(_FLOOR[None], self.num_envs, axis=0)
            cells[np.arange(self.num_envs), self.place[:, 0], :, self.place[:, 1]] = 255
            return cells.reshape(self.num_envs, *_IMAGE.shape), {}
        place, near = (self.place / SIDE).astype(np.float32), self.np_random.random((self.num_envs, 25), np.float32)
        parts = {"place": place, "near": near, "cell": self.place @ (SIDE, 1)}
        return parts, {"action_mask": np.ones((self.num_envs, 4), bool)}


class Room(gymnasium.Env):
    """One such walk."""

    def __init__(self, *, is_drawn: bool) -> None:
        self.is_drawn = is_drawn
        self.observation_space, self.action_space = _IMAGE if is_drawn else _PARTS, spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.place, self.age = self.np_random.integers(1, SIDE, size=2), 0
        return self._seen()

    def step(self, action: int) -> Any:
        self.place, self.age = np.clip(self.place + _MOVES[action], 0, SIDE - 1), self.age + 1
        found, (observation, info) = not self.place.any(), self._seen()
        return observation, float(found), found, self.age >= 200, info

    def _seen(self) -> Any:
        if self.is_drawn:
            cells = _FLOOR.copy()
            cells[self.place[0], :, self.place[1]] = 255
            return cells.reshape(_IMAGE.shape), {}
        place, near = (self.place / SIDE).astype(np.float32), self.np_random.random(25, np.float32)
        return {"place": place, "near": near, "cell": int(self.place @ (SIDE, 1))}, {"action_mask": np.ones(4, bool)}


for name, is_drawn in (("Images", True), ("Dict", False)):
    gymnasium.register(f"{name}-v0", Room, vector_entry_point=Rooms, kwargs={"is_drawn": is_drawn})  # type: ignore[arg-type]
