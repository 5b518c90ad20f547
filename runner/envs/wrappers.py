"""Gymnasium wrappers that come with the runner."""

from typing import Any

import gin
import gymnasium
import numpy as np
from gymnasium import spaces

from runner.envs.observations import channels_last
from runner.envs.settings import Environment
from runner.system.errors import require


@gin.configurable(module="runner", denylist=["env"])
class ShrinkImages(gymnasium.ObservationWrapper):
    """Averages each square of `factor` pixels a side, in an image or in the images of a dictionary."""

    def __init__(self, env: gymnasium.Env, factor: int = 2) -> None:
        super().__init__(env)
        require(factor > 0, f"ShrinkImages.factor must be above 0, not {factor}.")
        self._factor, self._settings = factor, Environment()
        self.observation_space = self._shrink_space(env.observation_space)

    def observation(self, observation: Any) -> Any:
        if isinstance(observation, dict):
            return {key: self.observation(value) for key, value in observation.items()}
        if not _is_image(observation):
            return observation
        if self._settings.revision > 1 and channels_last(observation.shape, self._settings.channels_first):
            return self._shrunk(observation.transpose(1, 2, 0)).transpose(2, 0, 1)
        return self._shrunk(observation)

    def _shrunk(self, image: np.ndarray) -> np.ndarray:
        height, width = (side - side % self._factor for side in image.shape[:2])
        offsets = np.ndindex(self._factor, self._factor)
        parts = [image[y : height : self._factor, x : width : self._factor] for y, x in offsets]
        return np.asarray(np.sum(parts, axis=0, dtype=np.uint32) // len(parts), np.uint8)

    def _shrink_space(self, space: Any) -> spaces.Space:
        if isinstance(space, spaces.Dict):
            return spaces.Dict({key: self._shrink_space(child) for key, child in space.items()})
        return spaces.Box(0, 255, self.observation(space.low).shape, np.uint8) if _is_image(space) else space


def _is_image(array_or_space: Any) -> bool:
    return getattr(array_or_space, "dtype", None) == np.uint8 and len(array_or_space.shape) in (2, 3)


class Doom(gymnasium.Wrapper):
    """Put around every ViZDoom environment, to name its actions and to tell its time limit from death.

    ViZDoom shows a blank screen at an episode's end, from which no value can be estimated. With `repeats_last_screen`,
    the time limit gets the screen before it.
    """

    def __init__(self, env: gymnasium.Env, *, repeats_last_screen: bool) -> None:
        super().__init__(env)
        self._repeats_last_screen = repeats_last_screen

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._last, info = self.env.reset(seed=seed, options=options)
        return self._last, info

    def get_action_meanings(self) -> list[str]:
        buttons = [button.name for button in self.get_wrapper_attr("game").get_available_buttons()]
        rows = getattr(self.unwrapped, "button_map", ())
        pressed = ([name for name, is_down in zip(buttons[-len(row) :], row, strict=True) if is_down] for row in rows)
        return ["+".join(names) or "NOOP" for names in pressed]

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if not (truncated and self._repeats_last_screen and self.get_wrapper_attr("game").is_episode_finished()):
            self._last = observation
        return self._last, reward, terminated and not truncated, truncated, info
