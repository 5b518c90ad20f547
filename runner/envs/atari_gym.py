"""An Atari game through Gymnasium, for what the vector environment cannot do: wrappers, RAM, modes, a random skip."""

from typing import Any

import ale_py
import gymnasium
import numpy as np
from gymnasium import spaces

from runner.envs.atari_rules import FRAMES_PER_SECOND, LivesAndFire, Protocol
from runner.envs.gym_simulator import GymSimulator


class GymAtari(LivesAndFire, GymSimulator):
    def __init__(self, protocol: Protocol, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._protocol = protocol

    def _lives(self) -> int:
        return self.layers.base.ale.lives()


class AtariFrames(gymnasium.Wrapper):
    """Applies the protocol's no-op starts, frame skip and max-pooling to an environment that steps single frames.

    With `shrinks`, it also resizes screens to match those of the vector environment.
    """

    def __init__(self, env: gymnasium.Env, protocol: Protocol, *, shrinks: bool) -> None:
        super().__init__(env)
        self._skip, self._noop_max = protocol.frame_skip, protocol.settings.noop_max
        self._revision = protocol.revision
        space: Any = env.observation_space
        self._is_screen = isinstance(space, spaces.Box) and len(space.shape) > 1
        self._weights = None
        if shrinks:
            size = protocol.settings.screen_size
            self._weights = [_overlaps(side, size) for side in space.shape]
            self.observation_space = spaces.Box(0, 255, (size, size), np.uint8)
        mean_skip = self._skip if isinstance(self._skip, int) else (sum(self._skip) - 1) / 2
        self.metadata = env.metadata | {"render_fps": FRAMES_PER_SECOND / mean_skip}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        for _ in range(self.np_random.integers(1, self._noop_max + 1) if self._noop_max else 0):
            observation, _, terminated, truncated, info = self._step_with_noop()
            if terminated or truncated:
                observation, info = self.env.reset(options=options)
        return self._shrunk(observation), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        frames, total = [], 0.0
        for _ in range(self._skip if isinstance(self._skip, int) else self.np_random.integers(*self._skip)):
            frame, reward, terminated, truncated, info = self.env.step(action)
            frames.append(frame)
            total += float(reward)
            if terminated or truncated:
                break
        # Games draw some of their sprites only in every other frame.
        observation = np.maximum(frames[-1], frames[-2:][0]) if self._is_screen else frames[-1]
        return self._shrunk(observation), total, terminated, truncated, info

    def _step_with_noop(self) -> tuple[Any, ...]:
        game: Any = self.env.unwrapped
        actions = game._action_set
        if self._revision > 2:  # The first action of Backgammon and VideoCheckers is FIRE.
            game._action_set = [ale_py.Action.NOOP]
        try:
            return self.env.step(np.zeros(self.action_space.shape, np.float32) if self.action_space.shape else 0)
        finally:
            game._action_set = actions

    def _shrunk(self, screen: Any) -> Any:
        if self._weights is None:
            return screen
        rows, columns = self._weights
        # Every sum is a whole number below 2**24, so float32 is exact on any processor.
        return np.rint(rows @ screen.astype(np.float32) @ columns.T / screen.size).astype(np.uint8)


def _overlaps(old: int, new: int) -> np.ndarray:
    """[new, old]: how much of each old pixel lies in each new one, along a side of length old * new."""
    new_edges, old_edges = np.arange(new + 1)[:, None] * old, np.arange(old + 1) * new
    overlap = np.minimum(new_edges[1:], old_edges[1:]) - np.maximum(new_edges[:-1], old_edges[:-1])
    return overlap.clip(0).astype(np.float32)
